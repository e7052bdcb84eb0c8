"""A frozen linear map, plus the low-rank update of whichever role is passing through."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.model.roles import LowRank


class Projection(nn.Module):
    """Stands in for peft's LoRA layer, whose files it shares.

    peft's layer copies the input to fp32 and the output twice, and switches adapters by a walk over the whole model.
    This one adds into the frozen map's output, and a role is just an attribute.
    """

    update: LowRank
    scale: float
    decoding: bool

    def __init__(self, frozen: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.frozen = frozen
        self.decode_kernel: Callable[[Tensor, Any, LowRank, float], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        if self.decoding and self.decode_kernel:
            return self.decode_kernel(flat, self.frozen, self.update, self.scale).view(*x.shape[:-1], -1)
        down, up = (weight.to(x.dtype) for weight in self.update)
        out: Tensor = self.frozen(flat)
        return out.addmm_(flat @ down.T, up.T, alpha=self.scale).view(*x.shape[:-1], -1)
