"""A driver that comes and goes. Each new process imports a stand-in for NVML, which obeys a file."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pynvml
import pytest

from onecard.pipeline.protocol import StageFolder
from onecard.store.card import Limits
from onecard.worker.launcher import CardLost
from onecard.worker.local import LocalLauncher
from onecard.worker.ray.exchange import Desk, GaugeOrder, GaugeReport, read
from onecard.worker.ray.on_node import watch_cards
from tests.service.harness import Server, wait_for
from tests.service.seven_b import queue

NVML = f"""
import ctypes, time
from pathlib import Path
from types import SimpleNamespace as Answer

exec(Path({pynvml.__file__!r}).read_text())
driver = Path(__file__).with_name("driver").read_text
ctypes.CDLL = lambda _: Answer(cuInit=lambda _: 999 * (driver() == "suspended"))

def nvmlInit():
    if code := {{"late": NVML_ERROR_DRIVER_NOT_LOADED, "updated": NVML_ERROR_LIB_RM_VERSION_MISMATCH}}.get(driver()):
        raise NVMLError(code)

def nvmlDeviceGetMemoryInfo(*_):
    time.sleep(600 * (driver() == "hung"))
    if driver() == "fallen":
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return Answer(total=11 * 2**30, reserved=0, free=2**20)

nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = nvmlDeviceGetHandleByUUID = nvmlDeviceGetDisplayActive = lambda _: 0
nvmlDeviceGetUUID, nvmlDeviceGetName = lambda _: "GPU-of-this-test", lambda _: "2080 Ti"
nvmlDeviceGetCudaComputeCapability = lambda _: (7, 5)
nvmlDeviceGetComputeRunningProcesses = nvmlDeviceGetGraphicsRunningProcesses = lambda _: []
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Call it with the driver's new state."""
    (folder := tmp_path / "nvml").mkdir()
    (folder / "pynvml.py").write_text(NVML)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (folder / "driver").write_text("well")
    return (folder / "driver").write_text


def test_each_kind_of_fault_is_named_and_the_card_is_found_again(driver, tmp_path, monkeypatch):
    launcher = LocalLauncher(Limits())
    assert launcher.probe().name == "2080 Ti"

    # After an update, only a new process can see that anything is wrong.
    driver("updated")
    assert launcher.probe()
    run = launcher.start(StageFolder(tmp_path))
    run.kill()
    for state, words in {"updated": "mismatch", "fallen": "GPU is lost", "suspended": "CUDA cannot start"}.items():
        driver(state)
        with pytest.raises(CardLost, match=words):
            launcher.probe()

    driver("well")
    assert launcher.probe().uuid == "GPU-of-this-test"
    driver("hung")
    monkeypatch.setattr("onecard.worker.gauge.ANSWER_SECONDS", 0.2)
    with pytest.raises(CardLost, match="no answer"):
        launcher.probe()


def test_a_server_that_had_a_gpu_waits_for_a_driver_that_is_late_at_boot(driver, store, tmp_path):
    server = Server(tmp_path)
    server.environment["CUDA_VISIBLE_DEVICES"] = "0"
    with server:
        assert server.client.gpu()["lost"] is None

    driver("late")
    job = queue(store)
    with server:
        card = server.client.gpu()
        assert (card["device"], "has had a GPU" in card["lost"]) == ("cuda", True)
        assert "The card is lost" in server.log.read_text()
        wait_for(lambda: "delete gpu.json" in server.client.job(job.id)["waiting_for"])
        driver("well")
        wait_for(lambda: "lost" not in server.client.job(job.id)["waiting_for"])
        assert (server.client.gpu()["lost"], server.client.job(job.id)["started_at"]) == (None, None)


def test_a_nodes_gauge_reads_the_gpus_that_ray_gave_it_until_its_desk_goes(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    desk = Desk(tmp_path / "desk")
    desk.open(GaugeOrder(release=version("onecard"), limits=Limits(), cards=2, on_gpus=True, witness=tmp_path))
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch_cards, desk)
        try:
            present, absent = wait_for(lambda: read(desk.report, GaugeReport)).cards
        finally:
            desk.order.unlink()
        watching.result()
    assert (present.uuid, "names '1', which is not here" in absent) == ("GPU-of-this-test", True)
