"""A tokenised row, as every stage hands it to the backbone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """Token ids, and the positions whose hidden states a loss reads.

    Positions stand in for masks, which are never made by comparing with the pad id: many tokenizers pad with EOS.
    """

    ids: Ids
    read: NDArray[np.int64]

    @classmethod
    def predicting(cls, ids: Ids, start: int) -> Self:
        """Read to predict every token from `start` on."""
        return cls(ids, np.arange(max(start, 1) - 1, len(ids) - 1))

    @classmethod
    def read_at_end(cls, ids: Ids) -> Self:
        return cls(ids, np.array([len(ids) - 1]))

    @property
    def inputs(self) -> Ids:
        """Nothing after the last position that is read needs computing."""
        return self.ids[: self.read[-1] + 1]

    @property
    def targets(self) -> Ids:
        return self.ids[self.read + 1]


def shared_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))
