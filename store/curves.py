"""A stage's metrics over its steps, thinned for a chart. Each point keeps its extremes, so no spike is lost."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from pydantic import BaseModel

MOST_POINTS = 512

Row = Sequence[float | None]
"""A step, and then its value of each metric."""


class Curve(BaseModel):
    """A point stands for the steps since the one before, up to its own."""

    steps: list[int] = []
    mean: list[float] = []
    low: list[float] = []
    high: list[float] = []


def width_for(steps: int) -> int:
    """Steps a point. It is a power of two, so that it seldom changes while a stage runs."""
    return 1 << (max(steps - 1, 0) // MOST_POINTS).bit_length()


def thin(rows: Iterable[Row], names: Sequence[str], width: int) -> dict[str, Curve]:
    """Points end at multiples of `width` wherever the rows begin, so a later part joins an earlier one."""
    curves = {name: Curve() for name in names}
    for _, group in groupby(rows, key=lambda row: ((row[0] or 0) - 1) // width):
        steps, *columns = zip(*group, strict=True)
        for curve, column in zip(curves.values(), columns, strict=True):
            if values := [value for value in column if value is not None]:
                curve.steps.append(next(steps[at] for at in reversed(range(len(steps))) if column[at] is not None))
                curve.mean.append(sum(values) / len(values))
                curve.low.append(min(values))
                curve.high.append(max(values))
    return {name: curve for name, curve in curves.items() if curve.steps}
