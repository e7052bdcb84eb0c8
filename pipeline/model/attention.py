"""Attention over packed rows and over the KV cache, plugged in through transformers' attention interface.

The stock layers still compute queries, keys and values. Each gets an `attend` that says which tokens see which.
All tensors here are [batch, heads, tokens, width] on the way in, and [batch, tokens, heads, width] on the way out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "onecard"


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


def _visible(query_positions: Tensor, length: int, window: int | None) -> Tensor:
    distance = query_positions[..., None] - torch.arange(length, device=query_positions.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


@dataclass(frozen=True)
class Packed:
    """One stream of tokens, laid out as a `Pack` says."""

    grid: Tensor
    cells: Tensor

    def lines(self, stream: Tensor) -> Tensor:
        gathered = stream[0].transpose(0, 1).index_select(0, self.grid.flatten())
        return gathered.view(*self.grid.shape, *gathered.shape[1:]).transpose(1, 2)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        # With grouped heads, SDPA on a card without flash attention takes its memory-hungry math kernel.
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        longest, mask = self.grid.shape[1], None
        if window and window < longest:
            mask = _visible(torch.arange(longest, device=query.device), longest, window)
        out = scaled_dot_product_attention(
            self.lines(query), self.lines(key), self.lines(value), mask, is_causal=mask is None, scale=scale
        )
        return out.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)[None]


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor
    """[rows, kv heads, positions, width]"""
    values: Tensor


class Prefilled(Exception):
    """Ends a prefill at the last layer's keys and values: nothing reads the rest of that layer."""


@dataclass(frozen=True)
class Prefill:
    """Packed prompts, of which only the keys and values are wanted."""

    packed: Packed
    store: Callable[[LayerCache], None]
    last: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.store(LayerCache(self.packed.lines(key), self.packed.lines(value)))
        if self.last:
            raise Prefilled
        return self.packed(query, key, value, scale, window)


@dataclass(frozen=True)
class Continue:
    """A line of tokens after each prefilled prompt. Unlike `Decode` it changes no cache, so gradients reach them."""

    prompts: LayerCache
    positions: Tensor
    """[rows, tokens]"""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        def after(earlier: Tensor, new: Tensor) -> Tensor:
            return pad(earlier, (0, 0, 0, new.shape[2])).scatter_(
                2, self.positions[:, None, :, None].expand_as(new), new
            )

        keys, values = after(self.prompts.keys, key), after(self.prompts.values, value)
        mask = _visible(self.positions, keys.shape[2], window)[:, None]
        return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2)


@dataclass(frozen=True)
class Decode:
    """One new token in every slot. No shape depends on a value, so a CUDA graph can replay it."""

    cache: LayerCache
    positions: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = self.cache.keys, self.cache.values
        slots, kv_heads, length, width = keys.shape
        every_slot = torch.arange(slots, device=keys.device)
        keys[every_slot, :, self.positions] = key[:, :, 0]
        values[every_slot, :, self.positions] = value[:, :, 0]
        # The heads that share a key pose as several queries of one head, so the cache is never expanded.
        grouped = query.reshape(slots, kv_heads, -1, width)
        mask = _visible(self.positions, length, window)[:, None, None]
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(slots, 1, -1, width)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, attend: Attend, **stock: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value, stock.get("scaling"), stock.get("sliding_window")), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
