"""Reading a card, against NVML's answers as the test sets them, and what the doctor makes of it."""

import json
import os
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import GIB, MIB
from onecard.store.card import Limits
from onecard.worker.devices import find_device, host_holders
from onecard.worker.doctor import examine, try_libraries

USABLE = 24 * GIB - 300 * MIB


@pytest.fixture
def nvml(monkeypatch):
    """A 24 GiB Turing card with a display. Calling this changes its answers."""

    def answer(**answers):
        for name, value in answers.items():

            def query(*_, value=value):
                if isinstance(value, Exception):
                    raise value
                return value

            monkeypatch.setattr(pynvml, f"nvml{name}", query)

    this = SimpleNamespace(pid=os.getpid(), usedGpuMemory=2 * GIB)
    answer(
        Init=None,
        SystemGetDriverVersion="580.65",
        SystemGetCudaDriverVersion=13_000,
        DeviceGetCount=1,
        DeviceGetHandleByIndex=0,
        DeviceGetHandleByUUID=0,
        DeviceGetUUID="GPU-of-this-test",
        DeviceGetName="Titan RTX",
        DeviceGetCudaComputeCapability=(7, 5),
        DeviceGetMemoryInfo=SimpleNamespace(total=24 * GIB, reserved=300 * MIB, free=20 * GIB),
        DeviceGetDisplayActive=1,
        DeviceGetComputeRunningProcesses=[this],
        DeviceGetGraphicsRunningProcesses=[this, SimpleNamespace(pid=2**31 - 1, usedGpuMemory=None)],
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return answer


def budget(**limits):
    return find_device().read(Limits(**limits)).budget_bytes


def test_headroom_comes_off_the_card_and_not_off_the_cap(nvml):
    assert [budget(), budget(headroom=0), budget(headroom=3 * GIB)] == [USABLE - GIB, USABLE, USABLE - 3 * GIB]
    assert [budget(memory=11 * GIB), budget(memory=80 * GIB)] == [11 * GIB, USABLE - GIB]
    with pytest.raises(JobError, match="--headroom"):
        budget(headroom=24 * GIB)
    for no_display in (0, pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)):
        nvml(DeviceGetDisplayActive=no_display)
        assert budget() == USABLE


def test_each_process_on_the_card_is_named_once(nvml):
    assert list(map(str, find_device().read(Limits()).processes)) == [
        f"{psutil.Process().name()} (pid {os.getpid()}, 2.0 GiB)",
        f"a process (pid {2**31 - 1})",
    ]
    assert os.getpid() in [holder.pid for holder in host_holders()]


def test_the_doctor_names_the_path_and_finds_that_torch_cannot_use_the_card(nvml, tmp_path):
    found = {finding.subject: finding for finding in examine(tmp_path / "not" / "yet")}
    assert found["driver"].message == "580.65, for CUDA 13.0."
    assert "fp16 with loss scaling" in found["number types"].message
    assert (found["card"].level, found["torch"].level) == ("ok", "problem")
    assert "build of torch" in found["torch"].remedy
    assert list(tmp_path.iterdir()) == []


def test_the_doctor_carries_on_after_a_driver_that_does_not_answer(nvml, tmp_path):
    nvml(Init=pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    (tmp_path / "file").touch()
    found = {finding.subject: finding.level for finding in examine(tmp_path / "file" / "home")}
    assert (list(found), found["driver"], found["disk"]) == (["driver", "host memory", "disk"], "problem", "problem")


@pytest.mark.parametrize(("ending", "words"), [("exit('no library')", "no library"), ("time.sleep(60)", "within 1 s")])
def test_a_trial_that_crashes_or_hangs_is_a_problem_and_keeps_what_it_found(ending, words):
    line = json.dumps({"subject": "torch", "message": "fine"})
    command = [sys.executable, "-uc", f"import time; print('noise'); print({line!r}); {ending}"]
    first, last = try_libraries(command, "", seconds=1)
    assert (first.level, last.level) == ("ok", "problem")
    assert words in last.message


def test_the_doctor_passes_a_cpu_with_a_warning(server):
    done = server.cli("doctor", "--json")
    found = {finding["subject"]: finding["level"] for finding in json.loads(done.stdout)}
    assert (done.returncode, found["driver"], found["torch"], found["bitsandbytes"]) == (0, "warning", "ok", "ok")
