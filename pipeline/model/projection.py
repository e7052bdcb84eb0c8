"""A frozen linear map, plus the low-rank update of whichever role is passing through.

This stands in for peft's LoRA layers, whose files it shares. peft's copy the input to fp32 and the output twice, and
switch adapters by a walk over the whole model. Here a role is just an attribute, each addition is done inside a matmul,
and there is one autograd node in place of a dozen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.memory.device import Device
from onecard.pipeline.model.anatomy import Linear, features
from onecard.pipeline.model.products import add_product, product
from onecard.pipeline.model.quantizing import is_quantized, matrix_of
from onecard.pipeline.model.roles import LowRank


class Dropout(NamedTuple):
    """The mask follows from the seed, so it is never kept, and a recomputed layer gets the same."""

    rate: float
    seed: int

    def mask(self, x: Tensor) -> Tensor:
        generator = torch.Generator(x.device).manual_seed(self.seed)
        return x.new_empty(x.shape).bernoulli_(1 - self.rate, generator=generator).div_(1 - self.rate)


class Use(NamedTuple):
    """How the call at hand uses a projection."""

    update: LowRank | None
    scale: float
    dropout: Dropout | None
    decoding: bool
    may_fold: bool
    streamed_to: Device | None
    """Set if the frozen matrix waits on the host."""


class Projection(nn.Module):
    use: Use
    decode_kernel: Callable[[Tensor, Any, LowRank, float], Tensor] | None = None

    def __init__(self, frozen: Linear) -> None:
        super().__init__()
        self.frozen = frozen

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x.flatten(0, -2)).view(*x.shape[:-1], -1)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]"""
        device = self.use.streamed_to
        stored = device.upload([self.frozen.weight.data])[0] if device else None
        return matrix_of(self.frozen, dtype, stored)

    def folded(self, update: LowRank, scale: float) -> Tensor:
        """[outputs, inputs], laid out as the frozen matrix is. Only for fp32: fewer bits would lose a small update."""
        stored = self.frozen.weight.data
        if isinstance(self.frozen, Conv1D):
            return torch.addmm(stored, update.down.T, update.up.T, alpha=scale).T
        return torch.addmm(stored, update.up, update.down, alpha=scale)

    def _project(self, x: Tensor) -> Tensor:
        use = self.use
        if not use.streamed_to and (use.decoding or not (use.update or is_quantized(self.frozen))):
            return self._plain(x)
        inputs, outputs = features(self.frozen)
        update = use.update or LowRank(x.new_empty(0, inputs), x.new_empty(outputs, 0))
        # With more rows than the matrix has columns, it is cheaper to add the update to the matrix than to the rows.
        folds = use.may_fold and len(x) > inputs
        if folds and not torch.is_grad_enabled():
            return product(x, self.folded(update, use.scale), self.frozen.bias)
        out: Tensor = _Update.apply(x, *update, self, folds)  # type: ignore[no-untyped-call]
        if folds:
            return out
        # Added outside autograd, and last. Recomputation stops at the last tensor that a layer saves, so it skips the
        # frozen matmul of the layer's last projection.
        with torch.no_grad():
            add_product(out, x, self.matrix(x.dtype))
            if self.frozen.bias is not None:
                out += self.frozen.bias
        return out

    def _plain(self, x: Tensor) -> Tensor:
        update, scale = self.use.update, self.use.scale
        if update is None:
            return self._without_update(x)
        if self.decode_kernel:
            return self.decode_kernel(x, self.frozen, update, scale)
        down, up = (weight.to(x.dtype) for weight in update)
        return torch.addmm(self._without_update(x), x @ down.T, up.T, alpha=scale)

    def _without_update(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or is_quantized(self.frozen):
            return self.frozen(x)  # type: ignore[no-any-return]
        return product(x, self.matrix(x.dtype), self.frozen.bias)


class _Update(torch.autograd.Function):
    """Has the gradient of the whole sum, but computes only the low-rank part, unless that is folded in."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, projection: Projection, folds: bool) -> Tensor:
        ctx.folds = folds
        ctx.projection, ctx.scale, ctx.dropout = projection, projection.use.scale, projection.use.dropout
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = ((ctx.dropout.mask(x).mul_(x) if ctx.dropout else x) @ down.T).mul_(ctx.scale)
        ctx.save_for_backward(x, down, up, narrow)
        if folds:
            return product(x, projection.folded(LowRank(down, up), ctx.scale), projection.frozen.bias)
        return narrow @ up.T

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None, None]:
        x, down, up, narrow = ctx.saved_tensors
        by_narrow, by_x = (by_out @ up).mul_(ctx.scale), None
        mask = ctx.dropout.mask(x) if ctx.dropout else None
        if ctx.needs_input_grad[0] and ctx.folds:
            by_x = product(by_out, ctx.projection.folded(LowRank(down, up), ctx.scale).T)
        elif ctx.needs_input_grad[0]:
            by_x = by_narrow @ down if mask is None else (by_narrow @ down).mul_(mask)
            add_product(by_x, by_out, ctx.projection.matrix(x.dtype).T)
        return by_x, by_narrow.T @ (x if mask is None else mask.mul_(x)), by_out.T @ narrow, None, None
