"""Runs a job's stages as the worker does, one process each, and watches their memory from outside."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml
import torch

from onecard.pipeline.preflight import check_job
from onecard.pipeline.protocol import Card, CheckJob, DataFile, Inputs, Metrics, Order, StageFolder
from onecard.pipeline.spec import parse_job

GIB = 2**30


@dataclass(frozen=True)
class Measured:
    steps: list[Metrics]
    result: Metrics
    start_up_seconds: float
    """From the process's start to the end of its first step."""
    device_bytes: int
    """The peak that NVML saw, the CUDA context included."""
    host_bytes: int
    """The peak that is not mapped from a file."""


def this_card(gib: float) -> Card:
    if not torch.cuda.is_available():
        return Card(device="cpu", name="CPU", budget_bytes=int(gib * GIB))
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    name, capability = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(device="cuda", name=name, budget_bytes=int(gib * GIB), capability=capability)


def orders(job: dict, folder: Path, card: Card) -> list[StageFolder]:
    """Each stage's `data` is its rows."""
    folder.mkdir(parents=True)
    datasets, stages = {}, []
    for index, stage in enumerate(job["stages"]):
        if "data" in stage:
            file = folder / f"rows-{index}.jsonl"
            file.write_text("\n".join(map(json.dumps, stage["data"])))
            datasets[file.name] = DataFile(path=file, name=file.name)
            stage = stage | {"data": file.name}
        stages.append(stage)
    parsed = parse_job(job | {"stages": stages})
    inputs = Inputs(datasets=datasets, models={name: name for name in parsed.model_names()})
    settled = check_job(CheckJob(job=parsed, inputs=inputs, card=card)).job
    folders = [StageFolder(folder / settled.stage_name(index)) for index in range(len(stages))]
    for index, stage_folder in enumerate(folders):
        stage_folder.write_order(Order(job=settled, index=index, inputs=inputs, card=card))
    return folders


def _device_bytes(card: Card) -> int:
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used if card.device == "cuda" else 0


def measure(folder: StageFolder) -> Measured:
    card, started = folder.read_order().card, time.time()
    idle, device_peak, host_peak = _device_bytes(card), 0, 0
    with folder.log.open("w") as log:
        command = [sys.executable, "-m", "onecard.pipeline.run_stage", str(folder.path)]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            host = process.memory_info()
            device_peak, host_peak = (
                max(device_peak, _device_bytes(card) - idle),
                max(host_peak, host.rss - host.shared),
            )
            time.sleep(0.02)
    result = folder.read_result()
    if result is None:
        raise SystemExit(folder.log.read_text())
    events, _ = folder.read_events()
    steps = [event for event in events if event.type == "step"]
    for event in events:
        if event.type == "note" and "memory" in event.message:
            print(event.message)
    start_up = steps[0].time - started if steps else 0
    return Measured([event.metrics for event in steps], result.metrics, start_up, device_peak, host_peak)
