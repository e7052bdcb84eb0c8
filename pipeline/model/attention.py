"""Attention over packed rows and over the KV cache, plugged in through transformers' attention interface.

The stock layers still compute queries, keys and values. Each gets an `attend` that says which tokens see which.
All tensors here are [batch, heads, tokens, width] on the way in, and [batch, tokens, heads, width] on the way out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "onecard"


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


def _visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """[..., queries], [..., keys] -> [..., queries, keys]"""
    distance = query_positions[..., None] - key_positions[..., None, :]
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _positions(lines: Tensor) -> Tensor:
    return torch.arange(lines.shape[2], device=lines.device)


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor
    """[rows, kv heads, positions, width]"""
    values: Tensor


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
        return self.over(query, LayerCache(self.lines(key), self.lines(value)), scale, window)

    def over(self, query: Tensor, seen: LayerCache, scale: float | None, window: int | None) -> Tensor:
        mask = None
        if window and window < self.grid.shape[1]:
            mask = _visible(_positions(seen.keys), _positions(seen.keys), window)
        out = scaled_dot_product_attention(
            self.lines(query), seen.keys, seen.values, mask, is_causal=mask is None, scale=scale
        )
        return out.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)[None]


class Prefilled(Exception):
    """Ends a prefill at the last layer's keys and values: nothing reads the rest of that layer."""


@dataclass(frozen=True)
class Prefill:
    """Packed prompts, of which only the keys and values are wanted."""

    packed: Packed
    store: Callable[[LayerCache], None]
    last: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.store(seen := LayerCache(self.packed.lines(key), self.packed.lines(value)))
        if self.last:
            raise Prefilled
        if query.shape[1] == key.shape[1]:
            return self.packed.over(query, seen, scale, window)
        del seen  # Grouped heads are gathered again, expanded.
        return self.packed(query, key, value, scale, window)


@dataclass(frozen=True)
class Continue:
    """A line of tokens after each prefilled prompt. Unlike `Decode` it changes no cache, so gradients reach them."""

    prompts: LayerCache
    positions: Tensor
    """[rows, tokens]"""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = torch.cat([self.prompts.keys, key], 2), torch.cat([self.prompts.values, value], 2)
        # What a cache holds from a line's first position on is not the prompt's, and is put out of its sight.
        earlier = _positions(self.prompts.keys)
        earlier = earlier.where(earlier < self.positions[:, :1], keys.shape[2])
        mask = _visible(self.positions, torch.cat([earlier, self.positions], 1), window)[:, None]
        return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2)


@dataclass(frozen=True)
class Decode:
    """One new token in every slot. No shape depends on a value, so a CUDA graph can replay it."""

    cache: LayerCache
    positions: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = self.cache.keys, self.cache.values
        slots, kv_heads, _, width = keys.shape
        every_slot = torch.arange(slots, device=keys.device)
        keys[every_slot, :, self.positions] = key[:, :, 0]
        values[every_slot, :, self.positions] = value[:, :, 0]
        # The heads that share a key pose as several queries of one head, so the cache is never expanded.
        grouped = query.reshape(slots, kv_heads, -1, width)
        mask = _visible(self.positions, _positions(keys), window)[:, None, None]
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(slots, 1, -1, width)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, attend: Attend, **stock: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value, stock.get("scaling"), stock.get("sliding_window")), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
