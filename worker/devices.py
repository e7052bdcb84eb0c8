"""Finds the card and reads its memory through NVML, which unlike torch sees every process and takes no memory."""

import os
from dataclasses import dataclass

import psutil
import pynvml

from onecard.pipeline.errors import JobError
from onecard.store.card import CardReading, Holder


@dataclass(frozen=True)
class Cpu:
    cuda_visible_devices: str = ""

    def read(self, cap: int | None) -> CardReading:
        memory = psutil.virtual_memory()
        return CardReading(
            device="cpu",
            name="CPU",
            budget_bytes=cap or memory.total,
            total_bytes=memory.total,
            free_bytes=memory.available,
        )


@dataclass(frozen=True)
class Gpu:
    cuda_visible_devices: str
    """The card's UUID. CUDA and NVML number cards differently, so an index could name another one."""

    def read(self, cap: int | None) -> CardReading:
        handle = pynvml.nvmlDeviceGetHandleByUUID(self.cuda_visible_devices)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return CardReading(
            device="cuda",
            name=pynvml.nvmlDeviceGetName(handle),
            budget_bytes=min(memory.total, cap or memory.total),
            capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
            total_bytes=memory.total,
            free_bytes=memory.free,
            processes=tuple(Holder(pid=process.pid, bytes=process.usedGpuMemory) for process in processes),
        )


def find_device() -> Cpu | Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES allows, or else the CPU."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    uuids = [] if wanted in ("", "-1") else _gpu_uuids()
    return Gpu(choose(wanted, uuids)) if uuids else Cpu()


def choose(wanted: str, uuids: list[str]) -> str:
    for index, uuid in enumerate(uuids):
        if wanted == str(index) or uuid.startswith(wanted):
            return uuid
    raise JobError(f"CUDA_VISIBLE_DEVICES names {wanted!r}, which is not here. `nvidia-smi -L` lists the GPUs.")


def _gpu_uuids() -> list[str]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise JobError(
            f"The NVIDIA driver does not answer: {error}. Mend it, or set CUDA_VISIBLE_DEVICES='' to use the CPU."
        ) from error
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
