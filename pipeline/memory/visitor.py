"""A frozen model that waits in host memory, and visits the device for its phase."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from onecard.pipeline.memory.device import Device


class Visitor:
    """The host copy is made once. Frozen weights are only ever uploaded: leaving just drops the device's copy."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        self._device = device
        self._homes = [(tensor, self._host_copy(tensor)) for tensor in _tensors(model)]
        self._leave()

    @contextmanager
    def visit(self) -> Iterator[None]:
        try:
            with self._device.phase("upload"):
                for tensor, home in self._homes:
                    tensor.data = home.to(self._device.place, non_blocking=True)
            self._device.count("upload_bytes", sum(home.nbytes for _, home in self._homes))
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        for tensor, home in self._homes:
            tensor.data = home

    def _host_copy(self, tensor: Tensor) -> Tensor:
        host = tensor.data.cpu()
        try:
            return host.pin_memory() if self._device.is_gpu else host
        except torch.AcceleratorError:  # WSL2 allows little pinned memory.
            return host


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.buffers()
    for parameter in model.parameters():
        yield parameter
        # bitsandbytes keeps the scales, and their own scales, outside the module's parameters.
        state = getattr(parameter, "quant_state", None)
        while state is not None:
            yield from (value for value in vars(state).values() if isinstance(value, Tensor))
            state = state.state2
