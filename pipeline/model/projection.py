"""A frozen linear map, plus the low-rank update of whichever role is passing through.

These stand in for peft's LoRA layers, whose files they share. peft's copy the input to fp32 and the output twice, and
switch adapters by a walk over the whole model. Here a role is just an attribute.
"""

from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn.modules import Linear4bit
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.memory.device import Device
from onecard.pipeline.model.roles import LowRank


class Projection(nn.Module):
    """The plain form, which the padded path uses."""

    update: LowRank
    scale: float
    decoding: bool
    streamed_to: Device | None
    """Set if the frozen matrix waits on the host."""

    def __init__(self, frozen: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.frozen = frozen

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x.flatten(0, -2)).view(*x.shape[:-1], -1)

    def project(self, x: Tensor) -> Tensor:
        down, up = (weight.to(x.dtype) for weight in self.update)
        return torch.addmm(self.frozen(x), x @ down.T, up.T, alpha=self.scale)


class FusedProjection(Projection):
    """The same sum, with each addition done inside a matmul, and one autograd node in place of a dozen."""

    decode_kernel: Callable[[Tensor, Any, LowRank, float], Tensor] | None = None

    def project(self, x: Tensor) -> Tensor:
        if self.decoding and not self.streamed_to:
            kernel = self.decode_kernel
            return kernel(x, self.frozen, self.update, self.scale) if kernel else super().project(x)
        out: Tensor = _Update.apply(x, *self.update, self)  # type: ignore[no-untyped-call]
        # Added outside autograd, and last. Recomputation stops at the last tensor that a layer saves, so it skips the
        # frozen matmul of the layer's last projection.
        with torch.no_grad():
            out.addmm_(x, self.matrix().T)
            if self.frozen.bias is not None:
                out += self.frozen.bias
        return out

    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        weight: Any = self.frozen.weight
        stored = self.streamed_to.upload([weight.data])[0] if self.streamed_to else weight.data
        if isinstance(self.frozen, Linear4bit):
            return dequantize_4bit(stored, weight.quant_state)
        return stored.T if isinstance(self.frozen, Conv1D) else stored


class _Update(torch.autograd.Function):
    """Computes only the low-rank part, but has the gradient of the whole sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, projection: FusedProjection) -> Tensor:
        ctx.projection, ctx.scale = projection, projection.scale
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = (x @ down.T).mul_(ctx.scale)
        ctx.save_for_backward(x, down, up, narrow)
        return narrow @ up.T

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        x, down, up, narrow = ctx.saved_tensors
        by_narrow = (by_out @ up).mul_(ctx.scale)
        by_x = (by_narrow @ down).addmm_(by_out, ctx.projection.matrix()) if ctx.needs_input_grad[0] else None
        return by_x, by_narrow.T @ x, by_out.T @ narrow, None
