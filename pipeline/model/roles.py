"""Policy, reference, reward and critic: each is a few small tensors, laid over the one frozen backbone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor


class LowRank(NamedTuple):
    down: Tensor
    """[rank, inputs], peft's `lora_A`."""
    up: Tensor
    """[outputs, rank], peft's `lora_B`."""


class TokenRows(NamedTuple):
    """Trained stand-ins for some rows of the embeddings or of the output layer."""

    tokens: Tensor
    """[rows], rising."""
    weight: Tensor
    """[rows, hidden]"""

    @classmethod
    def of(cls, rows: Mapping[int, Tensor]) -> Self:
        return cls(torch.tensor(sorted(rows)), torch.stack([rows[token] for token in sorted(rows)]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Role:
    """A LoRA adapter, or a full fine-tune. With no tensors, it is the bare backbone."""

    updates: dict[str, LowRank] = field(default_factory=dict)
    """By the name of the linear map that each adapts."""
    scale: float = 1.0
    dropout: float = 0.0
    rows: dict[str, TokenRows] = field(default_factory=dict)
    """By `vocabulary_names`."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """A full fine-tune's, by the names of those that they replace."""

    def tensors(self) -> list[Tensor]:
        pairs = [tensor for update in self.updates.values() for tensor in update]
        return [*pairs, *(self.rows[name].weight for name in sorted(self.rows)), *self.weights.values()]

    def checksums(self) -> Tensor:
        """Of each tensor's bits, for a role in fp32."""
        return torch.stack([tensor.detach().view(torch.int32).sum(dtype=torch.int32) for tensor in self.tensors()])

    def trainable(self, place: torch.device) -> "Role":
        """An fp32 copy: in 16 bits, an update of 1e-5 would round away."""
        return self._map(place, lambda tensor: tensor.to(place, torch.float32, copy=True).requires_grad_())

    def frozen(self, place: torch.device, dtype: torch.dtype) -> "Role":
        """A copy in the matmuls' own type, which gives the same numbers from half the memory."""
        return self._map(place, lambda tensor: tensor.to(place, dtype, copy=True))

    def _map(self, place: torch.device, convert: Callable[[Tensor], Tensor]) -> "Role":
        return replace(
            self,
            updates={name: LowRank(*(convert(half.detach()) for half in both)) for name, both in self.updates.items()},
            rows={name: TokenRows(ids.to(place), convert(rows.detach())) for name, (ids, rows) in self.rows.items()},
            weights={name: convert(weight.detach()) for name, weight in self.weights.items()},
        )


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
