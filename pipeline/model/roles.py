"""Policy, reference, reward and critic: each is a few small tensors, laid over the one frozen backbone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


class LowRank(NamedTuple):
    down: Tensor
    """[rank, inputs], peft's `lora_A`."""
    up: Tensor
    """[outputs, rank], peft's `lora_B`."""


class EndRow(NamedTuple):
    """A trained stand-in for the end token's row of the output embeddings, where the base never trained its own."""

    token: int
    weight: Tensor
    """[1, hidden]"""


@dataclass(frozen=True, eq=False)
class Role:
    """A LoRA adapter."""

    updates: dict[str, LowRank]
    """By the name of the linear map that each adapts."""
    scale: float
    end_row: EndRow | None = None

    def tensors(self) -> list[Tensor]:
        pairs = [tensor for update in self.updates.values() for tensor in update]
        return [*pairs, self.end_row.weight] if self.end_row else pairs

    def trainable(self, place: torch.device) -> "Role":
        """An fp32 copy: in 16 bits, an update of 1e-5 would round away."""
        return self._map(lambda tensor: tensor.detach().to(place, torch.float32, copy=True).requires_grad_())

    def frozen(self, place: torch.device, dtype: torch.dtype) -> "Role":
        """A copy in the matmuls' own type, which gives the same numbers from half the memory."""
        return self._map(lambda tensor: tensor.detach().to(place, dtype, copy=True))

    def _map(self, convert: Callable[[Tensor], Tensor]) -> "Role":
        updates = {name: LowRank(convert(down), convert(up)) for name, (down, up) in self.updates.items()}
        end_row = EndRow(self.end_row.token, convert(self.end_row.weight)) if self.end_row else None
        return Role(updates, self.scale, end_row)


@dataclass(frozen=True, eq=False)
class Head:
    """Reads one fp32 number from a hidden state: a score, or a value."""

    weight: Tensor
    """[1, hidden]"""
    offset: Tensor
    """[1]"""

    @classmethod
    def random(cls, hidden: int, generator: torch.Generator) -> Self:
        return cls(torch.randn(1, hidden, generator=generator) / (hidden + 1) ** 0.5, torch.zeros(1))

    @classmethod
    def zero(cls, hidden: int) -> Self:
        return cls(torch.zeros(1, hidden), torch.zeros(1))

    def __call__(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight[0] + self.offset

    def tensors(self) -> list[Tensor]:
        return [self.weight, self.offset]

    def frozen(self, place: torch.device) -> "Head":
        return Head(self.weight.detach().to(place, copy=True), self.offset.detach().to(place, copy=True))

    def trainable(self, place: torch.device) -> "Head":
        return Head(*(tensor.requires_grad_() for tensor in self.frozen(place).tensors()))
