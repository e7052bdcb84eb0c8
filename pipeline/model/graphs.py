"""CUDA graphs, which replay a decode step's thousands of kernels from one launch."""

from collections.abc import Callable

import torch

Step = Callable[[], None]
Recorder = Callable[[Step], Step]
"""Runs a step once, and returns a way to repeat it for as long as every tensor that it reads stays where it is."""


def run_eagerly(step: Step) -> Step:
    step()
    return step


class CudaRecorder:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
            graph.capture_begin(self._last.pool() if self._last else None)
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._last = graph
        return graph.replay
