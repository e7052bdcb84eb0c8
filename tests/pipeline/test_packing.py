import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onecard.pipeline.data.packing import pack, split
from onecard.pipeline.data.splits import epoch_batch, full_batch
from onecard.pipeline.data.tokens import Tokens

# So few distinct tokens that rows often share a prefix, or are equal.
ROW = st.lists(st.integers(0, 2), min_size=2, max_size=12).map(lambda ids: Tokens.predicting(np.int32(ids), 1))


@given(st.lists(ROW, min_size=1, max_size=8))
def test_each_line_of_the_grid_is_its_own_row_and_nothing_else(rows):
    layout = pack(rows)
    for line, row in zip(layout.grid, rows, strict=True):
        assert layout.ids[line[: len(row.inputs)]].tolist() == row.inputs.tolist()
        assert layout.positions[line[: len(row.inputs)]].tolist() == list(range(len(row.inputs)))
    assert layout.grid.flatten()[layout.cells].tolist() == list(range(len(layout.ids)))
    assert layout.ids[layout.read].tolist() == [token for row in rows for token in row.ids[row.read]]


def test_a_pairs_prompt_is_computed_once():
    sides = [Tokens.read_at_end(np.int32([*range(10), *reply])) for reply in ([20, 21], [30, 31, 32])]
    assert len(pack(sides).ids) == 10 + 2 + 3


@given(st.lists(st.lists(ROW, min_size=1, max_size=2), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 80))
def test_a_split_keeps_every_group_once_and_within_the_limits(groups, max_tokens, max_cells):
    passes = split(groups, max_tokens, max_cells)
    assert sorted(index for indices in passes for index in indices) == list(range(len(groups)))
    for indices in passes:
        layout = pack([row for index in indices for row in groups[index]])
        assert len(indices) == 1 or (len(layout.ids) <= max_tokens and layout.grid.size <= max_cells)


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 9))
def test_an_epoch_sees_every_item_once(count, size, seed):
    items, steps = list(range(count)), range(1, -(-count // size) + 1)
    assert sorted(item for step in steps for item in epoch_batch(items, size, seed, step)) == items
    batches = [full_batch(items, size, seed, step) for step in steps]
    assert {len(batch) for batch in batches} == {size}
    assert sorted([item for batch in batches for item in batch][:count]) == items
