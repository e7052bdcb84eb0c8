"""The card as a stage uses it: capped at its budget, and handed from phase to phase."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from numpy.typing import ArrayLike

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.planner import CUDA_CONTEXT
from onecard.pipeline.protocol import Card, Metrics

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Device:
    def __init__(self, card: Card, precision: str) -> None:
        self.card = card
        self.dtype = DTYPES[precision]
        self.is_gpu = card.device == "cuda"
        self.place = torch.device("cuda:0" if self.is_gpu else "cpu")
        self._counts: defaultdict[str, float] = defaultdict(float)
        if self.is_gpu:
            if not torch.cuda.is_available():
                raise JobError(f"torch {torch.__version__} cannot use {card.name}. Check the driver and torch's build.")
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, (card.budget_bytes - CUDA_CONTEXT) / total))
            # cuDNN's attention builds a plan for each new shape, and no two passes have the same.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def indices(self, values: ArrayLike) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64).to(self.place, non_blocking=True)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Whatever a phase allocates is gone when it ends, so the next one uses the same bytes."""
        start = self.clock()
        yield
        self.count(f"{name}_seconds", self.clock() - start)

    def clock(self) -> float:
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def count(self, name: str, amount: float) -> None:
        self._counts[name] += amount

    def take_counts(self) -> Metrics:
        """Everything counted since the last call."""
        counts: Metrics = dict(self._counts)
        self._counts.clear()
        if self.is_gpu:
            counts["peak_bytes"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        return counts

    def release(self) -> None:
        """Free what only reference cycles still hold."""
        gc.collect()
        torch.cuda.empty_cache()
