"""What each part imports."""

import subprocess
import sys

import pytest

SERVER_EXTRA = ["fastapi", "sqlalchemy", "filelock", "psutil", "torch", "transformers"]


def run_without(packages, program, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    return subprocess.run([sys.executable, "-c", f"{hide}; {program}", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("onecard.server.__main__, onecard.server.supervisor", ["torch", "transformers", "ray", "onecard.worker"]),
        ("onecard.worker.__main__, onecard.worker.standalone", ["torch", "transformers", "ray", "onecard.server"]),
        ("onecard.client.cli, onecard.client.api", [*SERVER_EXTRA, "pydantic", "onecard.pipeline", "onecard.store"]),
        ("onecard.client.cli", ["httpx"]),
        ("onecard.client.launch.doctor, onecard.client.launch.plan", ["torch", "sqlalchemy", "alembic", "fastapi"]),
    ],
)
def test_each_part_imports_without_the_others(modules, absent):
    assert run_without(absent, f"import {modules}").stderr == ""


@pytest.mark.parametrize("arguments", [["serve"], ["doctor"], ["run", __file__]], ids=["serve", "doctor", "run"])
def test_the_base_install_says_what_a_command_lacks(arguments):
    done = run_without(SERVER_EXTRA, "from onecard.client.cli import main; main()", *arguments)
    assert done.returncode == 1
    assert done.stderr.endswith('pip install ".[server]"\n')
