"""A rollout in shifts of like lengths, so that the cache that holds a few long rows holds many short ones."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.memory.plan import Plan

LEAST_GAIN = 1.25
"""In slots. A new shift records its own graph, and waits for the last one's slowest reply."""


class Shift(NamedTuple):
    slots: int
    episodes: list[int]
    """Longest prompt first. Equal prompts are side by side, where they are prefilled once."""


def shifts(prompts: Sequence[Ids], new_tokens: int, plan: Plan) -> list[Shift]:
    order = sorted(range(len(prompts)), key=lambda episode: (-len(prompts[episode]), prompts[episode].tobytes()))
    made: list[Shift] = []
    for _, run in groupby(order, lambda episode: prompts[episode].tobytes()):
        equal = list(run)
        slots = max(1, min(plan.rollout_rows, plan.cache_tokens // (len(prompts[equal[0]]) + new_tokens)))
        last = made[-1] if made else None
        fills_a_wave = last and len(equal) <= -len(last.episodes) % last.slots
        if last and (fills_a_wave or slots < LEAST_GAIN * last.slots):
            last.episodes.extend(equal)
        else:
            made.append(Shift(slots, equal))
    return [Shift(min(slots, len(episodes)), episodes) for slots, episodes in made]
