"""How a stage's process is ended and its end explained on any machine, with one-line programs as the stages."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import EXIT_STOPPED, Failed, StageFolder
from onecard.store.card import Limits
from onecard.worker.devices import choose
from onecard.worker.launcher import Stopped
from onecard.worker.local import LocalLauncher, StageProcess
from tests.service.harness import is_gone, wait_for

UUIDS = ["GPU-aaaa-1111", "GPU-bbbb-2222"]


@pytest.fixture
def folder(tmp_path):
    return StageFolder(tmp_path)


@pytest.fixture
def counters(tmp_path, monkeypatch):
    """The kernel's, as the test sets them."""
    file = tmp_path / "vmstat"
    file.write_text("pgfault 7\noom_kill 3\n")
    monkeypatch.setattr("onecard.worker.local.KERNEL_COUNTERS", file)
    return file


def start(folder, program):
    return StageProcess([sys.executable, "-uc", f"import os, signal, subprocess, time; {program}"], folder, os.environ)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("pass", "status 0 and left no result"),
        ("print('last words'); exit(3)", "status 3 and left no result.\nIts log ends:\nlast words"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "Something sent the stage SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGHUP)", "signal 1"),
        (f"exit({EXIT_STOPPED})", "Something sent the stage SIGTERM"),
    ],
)
def test_an_exit_without_a_result_is_a_crash_with_a_cause(folder, counters, program, words):
    folder.append_event(Failed(message="from an earlier attempt"))
    folder.log.write_text("earlier words")
    failure = wait_for(start(folder, program).poll)
    assert (words in failure.message, "earlier" in failure.message, failure.crashed) == (True, False, True)


def test_the_kernel_takes_the_stage_first_when_memory_runs_out_and_the_error_says_so(folder, counters):
    run = start(folder, "print(os.getpid()); time.sleep(60)")
    pid = int(wait_for(folder.log.read_text))
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
    counters.write_text("pgfault 9\noom_kill 4\n")
    os.kill(pid, signal.SIGKILL)
    assert "The machine ran out of memory" in wait_for(run.poll).message


def test_a_stage_stopped_before_it_handles_signals_has_not_failed(folder):
    run = start(folder, "time.sleep(60)")
    run.stop()
    assert wait_for(run.poll) == Stopped()


@pytest.mark.parametrize("ending", [StageProcess.kill, StageProcess.stop])
@pytest.mark.parametrize("disguise", ["env={'PATH': os.defpath}", "start_new_session=True"])
def test_grandchildren_go_with_the_stage(folder, ending, disguise):
    run = start(folder, f"print(subprocess.Popen(['sleep', '60'], {disguise}).pid); time.sleep(60)")
    grandchild = psutil.Process(int(wait_for(folder.log.read_text)))
    ending(run)
    assert wait_for(run.poll) == Stopped()
    assert wait_for(lambda: is_gone(grandchild), seconds=5)


def test_without_a_gpu_the_budget_is_the_cap_or_the_hosts_memory(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    capped, whole = LocalLauncher(Limits(memory=2**30)).probe(), LocalLauncher(Limits()).probe()
    assert (capped.device, capped.budget_bytes, whole.budget_bytes) == ("cpu", 2**30, psutil.virtual_memory().total)


def test_a_gpu_is_chosen_by_index_or_by_the_start_of_its_uuid():
    assert [choose(wanted, UUIDS) for wanted in ("0", "1", "GPU-bb")] == [UUIDS[0], UUIDS[1], UUIDS[1]]
    with pytest.raises(JobError, match="nvidia-smi"):
        choose("2", UUIDS)
