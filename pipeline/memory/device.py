"""The card as a stage uses it: capped, handed from phase to phase, and with every move to and from it counted."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import CUDA_CONTEXT
from onecard.pipeline.protocol import Card, Metrics

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Device:
    def __init__(self, card: Card, precision: str) -> None:
        self.card = card
        self.dtype = DTYPES[precision]
        self.is_gpu = card.device == "cuda"
        self.place = torch.device("cuda:0" if self.is_gpu else "cpu")
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._moves: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []
        if self.is_gpu:
            if not torch.cuda.is_available():
                raise JobError(f"torch {torch.__version__} cannot use {card.name}. `onecard doctor` says why.")
            # cuDNN's attention builds a plan for each new shape, and no two passes have the same.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # fp16 is the path of cards that have no flash attention, and must be the same path on those that do.
            torch.backends.cuda.enable_flash_sdp(precision != "fp16")
        self.cap(card.budget_bytes)

    def cap(self, limit: int) -> None:
        """Left alone, torch's allocator would go on to cache whatever is free."""
        if self.is_gpu:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, limit - CUDA_CONTEXT) / total))

    def indices(self, values: ArrayLike) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64).to(self.place, non_blocking=True)

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self.moving("upload", tensors):
            return [tensor.to(self.place, non_blocking=True) for tensor in tensors]

    @contextmanager
    def moving(self, direction: Literal["upload", "download"], tensors: Sequence[Tensor]) -> Iterator[None]:
        """Counts a move. On a GPU it is timed by events, so that nothing waits for it."""
        self.count(f"{direction}_bytes", sum(tensor.nbytes for tensor in tensors))
        if self.is_gpu:
            start = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            yield
            end = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            self._moves.append((f"{direction}_seconds", start, end))
        else:
            with self.phase(direction):
                yield

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Whatever a phase allocates is gone when it ends, so the next one uses the same bytes."""
        start = self.clock()
        yield
        self.count(f"{name}_seconds", self.clock() - start)
        if self.is_gpu:
            self._counts[f"{name}_peak_bytes"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()

    def clock(self) -> float:
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def count(self, name: str, amount: float) -> None:
        self._counts[name] += amount

    def take_counts(self) -> Metrics:
        """Everything counted since the last call."""
        self.clock()
        for name, start, end in self._moves:
            self.count(name, start.elapsed_time(end) / 1000)
        counts = dict(self._counts)
        self._counts.clear()
        self._moves.clear()
        return counts

    def release(self) -> None:
        """Free what only reference cycles still hold."""
        gc.collect()
        torch.cuda.empty_cache()
