"""Rows to passes with no padding, in which a prefix that neighbouring rows share is computed once.

Everything but attention works token by token, so it runs on one flat stream of distinct tokens. For attention alone,
the stream is gathered into a grid with one line per row. Plain causal attention then keeps the rows apart, on any
device, and autograd adds up a shared token's gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onecard.pipeline.data.tokens import Ids, Tokens, shared_prefix

Group = Sequence[Tokens]
"""Rows that one term of a loss needs together, such as a pair's two sides."""

_NO_TOKENS: Ids = np.empty(0, np.int32)


@dataclass(frozen=True)
class Pack:
    ids: NDArray[np.int64]
    """[tokens]"""
    positions: NDArray[np.int64]
    """[tokens] Each token's place in its row."""
    grid: NDArray[np.int64]
    """[rows, longest] The token in each cell. Cells past a row's end hold any token: no real one attends to them."""
    cells: NDArray[np.int64]
    """[tokens] A cell of the flattened grid that holds each token."""
    read: NDArray[np.int64]
    """The tokens that the rows read, row after row."""


def pack(rows: Sequence[Tokens]) -> Pack:
    longest = max(len(row.inputs) for row in rows)
    grid = np.full((len(rows), longest), -1)
    ids, positions, cells = [], [], []
    previous, count = _NO_TOKENS, 0
    for line, row in enumerate(rows):
        shared = shared_prefix(previous, row.inputs)
        fresh = np.arange(shared, len(row.inputs))
        grid[line, :shared] = grid[line - 1, :shared]
        grid[line, fresh] = count + fresh - shared
        ids.append(row.inputs[shared:])
        positions.append(fresh)
        cells.append(line * longest + fresh)
        previous, count = row.inputs, count + len(fresh)
    # Spread over the stream, so that the backward pass does not queue all its additions on one token.
    grid[grid < 0] = np.arange((grid < 0).sum()) % count
    read = np.concatenate([grid[line, row.read] for line, row in enumerate(rows)])
    return Pack(np.concatenate(ids, dtype=np.int64), np.concatenate(positions), grid, np.concatenate(cells), read)


def split(groups: Sequence[Group], max_tokens: int, max_cells: int) -> list[list[int]]:
    """The groups' indices, pass by pass. A group that is over a limit by itself gets a pass of its own."""
    passes: list[list[int]] = []
    tokens = lines = longest = 0
    previous = _NO_TOKENS
    # Sorting brings rows with the same prefix together.
    for index in sorted(range(len(groups)), key=lambda index: groups[index][0].inputs.tobytes()):
        group = groups[index]
        length = max(len(row.inputs) for row in group)
        tokens, lines, longest = tokens + fresh_tokens(group, previous), lines + len(group), max(longest, length)
        if not passes or tokens > max_tokens or lines * longest > max_cells:
            passes.append([])
            tokens, lines, longest = fresh_tokens(group), len(group), length
        passes[-1].append(index)
        previous = group[-1].inputs
    return passes


def fresh_tokens(rows: Group, previous: Ids = _NO_TOKENS) -> int:
    """How many tokens the rows add to a pack that ends with `previous`."""
    inputs = [row.inputs for row in rows]
    return sum(len(ids) - shared_prefix(before, ids) for before, ids in zip([previous, *inputs], inputs, strict=False))
