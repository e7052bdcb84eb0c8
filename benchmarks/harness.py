"""Runs a job's stages as the worker does, one process each, and watches their memory from outside."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pynvml
import torch

from onecard.pipeline.checks import CheckJob
from onecard.pipeline.inputs import DataFile, Inputs
from onecard.pipeline.memory.forecast import Forecast, forecast
from onecard.pipeline.preflight import check_job
from onecard.pipeline.protocol import Card, Metrics, Order, StageFolder
from onecard.pipeline.record import Record
from onecard.pipeline.spec import parse_job

GIB = 2**30
STAGE = ("onecard.pipeline.run_stage",)


class StageFailed(Exception):
    @property
    def out_of_memory(self) -> bool:
        return "out of memory" in str(self)


class Measured(Record):
    steps: list[Metrics]
    result: Metrics
    seconds: float
    """Of the whole process."""
    start_up_seconds: float
    """From the process's start to the end of its first step."""
    device_bytes: int
    """The peak that NVML saw, the CUDA context included."""
    host_bytes: int
    """The peak that is not mapped from a file. Pinned memory counts."""
    redone: int
    """How often it ran out of memory."""

    def step_seconds(self, first: int | None = None) -> float:
        return sum(step["seconds"] for step in self.steps[:first])


def this_card(gib: float) -> Card:
    if not torch.cuda.is_available():
        return Card(device="cpu", name="CPU", budget_bytes=int(gib * GIB))
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    name, capability = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(device="cuda", name=name, budget_bytes=int(gib * GIB), capability=capability)


def orders(
    job: dict, folder: Path, card: Card, bases: dict[str, str] | None = None
) -> tuple[list[StageFolder], Forecast]:
    """Each stage's `data` and `eval_data` are rows, or a file."""
    folder.mkdir(parents=True, exist_ok=True)
    datasets, stages = {}, [dict(stage) for stage in job["stages"]]
    for index, stage in enumerate(stages):
        for key in stage.keys() & {"data", "eval_data"}:
            if not isinstance(file := stage[key], Path):
                file = folder / f"{key}-{index}.jsonl"
                file.write_text("\n".join(map(json.dumps, stage[key])))
            datasets[file.name], stage[key] = DataFile(path=file, name=file.name), file.name
    parsed = parse_job(job | {"stages": stages})
    names = parsed.model_names() | set((bases or {}).values())
    inputs = Inputs(datasets=datasets, models={name: name for name in names}, bases=bases or {})
    report = check_job(CheckJob(job=parsed, inputs=inputs, card=card, submitting=False))
    settled = report.job
    folders = [StageFolder(folder / settled.stage_name(index)) for index in range(len(stages))]
    for index, stage_folder in enumerate(folders):
        if not stage_folder.read_result():
            stage_folder.write_order(Order(job=settled, index=index, inputs=inputs, card=card))
    return folders, forecast(settled, report.facts, card)


def share_stages(done: Sequence[StageFolder], folders: Sequence[StageFolder]) -> None:
    """Another job's first stages stand in for this one's."""
    for source, folder in zip(done, folders, strict=False):
        if not folder.path.is_symlink():
            shutil.rmtree(folder.path)
            folder.path.symlink_to(source.path.resolve())


def _device_bytes(card: Card, pid: int) -> int:
    if card.device != "cuda":
        return 0
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory for process in processes if process.pid == pid)


def _host_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def measure(folder: StageFolder, module: Sequence[str] = STAGE, environment: Mapping | None = None) -> Measured:
    """A stage that has been measured in this folder is not run again."""
    if (kept := folder.path / "measured.json").exists():
        return Measured.model_validate_json(kept.read_bytes())
    folder.events.unlink(missing_ok=True)
    card, started = folder.read_order().card, time.time()
    device_peak = host_peak = 0
    with folder.log.open("w") as log:
        command = [sys.executable, "-m", *module, str(folder.path)]
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        while process.poll() is None:
            device_peak = max(device_peak, _device_bytes(card, process.pid))
            host_peak = max(host_peak, _host_bytes(process.pid))
            time.sleep(0.05)
    result = folder.read_result()
    if result is None:
        raise StageFailed(folder.log.read_text()[-2000:])
    events, _ = folder.read_events()
    steps = [event for event in events if event.type == "step"]
    measured = Measured(
        seconds=time.time() - started,
        steps=[event.metrics for event in steps],
        result=result.metrics,
        start_up_seconds=steps[0].time - started if steps else 0,
        device_bytes=device_peak,
        host_bytes=host_peak,
        redone=sum(event.type == "note" and "ran out of memory" in event.message for event in events),
    )
    folder.write(kept.name, measured)
    return measured
