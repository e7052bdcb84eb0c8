"""A decode step's attention in one kernel: it stores the new key and value, and reads only the positions in use."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from onecard.pipeline.model.attention import Decode

POSITIONS = tl.constexpr(32)
"""How many cached positions a program reads at a time."""


@triton.jit
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor,
    out: tl.tensor, scale: tl.tensor, length: tl.tensor, window: tl.tensor, GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program serves one slot's key head, and the group of query heads that share it."""
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + tl.program_id(0)).to(tl.int32)
    lane, member = tl.arange(0, WIDTH)[None, :], tl.arange(0, GROUP_TILE)[:, None]
    cache = head.to(tl.int64) * length * WIDTH + lane
    new_key, new_value = tl.load(key + head * WIDTH + lane), tl.load(value + head * WIDTH + lane)
    tl.store(keys + cache + position * WIDTH, new_key)
    tl.store(values + cache + position * WIDTH, new_value)

    # A running softmax, which starts from the new token's attention to itself.
    own = (head * GROUP + member) * WIDTH + lane
    queries = tl.load(query + own, member < GROUP, 0.0)
    top = scale * tl.sum(queries.to(tl.float32) * new_key, 1)[:, None]
    weight = tl.full((GROUP_TILE, 1), 1.0, tl.float32)
    total = weight * new_value
    for start in range(tl.maximum(position - window + 1, 0), position, POSITIONS):
        earlier = start + tl.arange(0, POSITIONS)
        cells, used = cache + earlier[:, None] * WIDTH, earlier[:, None] < position
        scores = scale * tl.dot(queries, tl.trans(tl.load(keys + cells, used, 0.0)))
        scores = tl.where(earlier[None, :] < position, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
        shares, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = fade * total + tl.dot(shares.to(queries.dtype), tl.load(values + cells, used, 0.0))
        weight, top = fade * weight + tl.sum(shares, 1)[:, None], new_top
    tl.store(out + own, total / weight, member < GROUP)


@dataclass(frozen=True)
class KernelDecode(Decode):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        slots, kv_heads, length, width = self.cache.keys.shape
        if width not in (16, 32, 64, 128, 256):
            return super().__call__(query, key, value, scale, window)
        group, out = query.shape[1] // kv_heads, query.new_empty(slots, 1, query.shape[1], width)
        new = query.contiguous(), key.contiguous(), value.contiguous()
        where = self.cache.keys, self.cache.values, self.positions, out
        sizes = group, max(16, triton.next_power_of_2(group)), width
        _attend[slots, kv_heads](*new, *where, scale or width**-0.5, length, window or length, *sizes)
        return out
