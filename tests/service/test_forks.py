"""Processes that are forked from one that has done their imports."""

import os
import signal
from contextlib import contextmanager
from tempfile import TemporaryFile

import psutil
import pytest

from onecard.server.forks import Forks
from tests.service.harness import is_gone, wait_for

MODULE = """
import os, signal, sys, time
parent, seen = os.getpid(), []
def main():
    exec(sys.stdin.read())
"""


@pytest.fixture
def forks(tmp_path):
    (tmp_path / "program.py").write_text(MODULE)
    return Forks(["program"], os.environ | {"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}"})


@pytest.fixture
def start(forks, tmp_path):
    @contextmanager
    def start(program):
        with TemporaryFile() as stdin, (tmp_path / "said").open("wb") as said:
            os.pwrite(stdin.fileno(), program.encode(), 0)
            with forks.run(str(tmp_path), stdin, said, said) as fork:
                yield fork

    return start


@pytest.fixture
def run(start, tmp_path):
    def run(program):
        with start(program) as fork:
            (status,) = wait_for(lambda: (status := fork.wait(1)) is not None and [status])
        return status, (tmp_path / "said").read_text().strip()

    return run


def test_runs_share_their_imports_and_nothing_else(run, tmp_path):
    first, second = (run("seen.append(1); print(parent, seen, os.getcwd())") for _ in range(2))
    assert first == second
    assert first[1].endswith(f"[1] {tmp_path}")


def test_a_crash_has_its_status_and_its_words(run):
    assert run("os.kill(os.getpid(), signal.SIGPROF)") == (-signal.SIGPROF, "")
    status, said = run("1 / 0")
    assert (status, said.splitlines()[-1]) == (1, "ZeroDivisionError: division by zero")


def test_a_run_that_nobody_waits_for_is_killed(start):
    with start("time.sleep(60)") as fork:
        process = psutil.Process(wait_for(lambda: fork.wait(0.05) or fork.pid))
    assert wait_for(lambda: is_gone(process), seconds=10)


def test_a_parent_that_has_died_is_replaced(run):
    parent = psutil.Process(int(run("print(parent)")[1]))
    parent.kill()
    wait_for(lambda: is_gone(parent))
    assert int(run("print(parent)")[1]) != parent.pid


def test_a_parent_forks_what_it_was_asked_for_and_then_rests_until_the_last_rest_ends(forks, start, run, tmp_path):
    others = set(psutil.Process().children())
    with start("print(parent)") as fork, forks.resting():
        with forks.resting():
            assert wait_for(lambda: fork.wait(1) == 0)
        assert wait_for(lambda: set(psutil.Process().children()) <= others)
    (woken,) = set(psutil.Process().children()) - others
    assert run("print(parent)") == (0, str(woken.pid))


def test_a_parent_that_nobody_waits_for_does_not_finish_its_imports_to_rest(forks, tmp_path):
    (tmp_path / "program.py").write_text("import time; time.sleep(100)")
    others = set(psutil.Process().children())
    forks.wake()
    with forks.resting():
        assert wait_for(lambda: set(psutil.Process().children()) <= others, seconds=30)
        (tmp_path / "program.py").write_text(MODULE)
