"""A stage's current plan, and what happens when memory runs out all the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from onecard.pipeline.errors import OutOfMemory, is_out_of_memory
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner
from onecard.pipeline.protocol import Noted, StageFolder

T = TypeVar("T")


@dataclass
class Fitting:
    planner: Planner
    plan: Plan
    device: Device
    folder: StageFolder

    def __post_init__(self) -> None:
        # A stage holds what it said that it would, and leaves the rest of the budget to others.
        self.device.cap(self.planner.footprint(self.plan).peak)
        self._has_whole_budget = False

    def attempt(self, what: str, work: Callable[[], T], start_over: Callable[[], None] = lambda: None) -> T:
        """Does the work, under ever smaller plans if it must."""
        again = False
        while True:
            try:
                if again:
                    start_over()
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                print(error)
            # Out here, the traceback no longer holds the failed attempt's tensors.
            smaller = self.planner.shrink(self.plan)
            if smaller is None and self._has_whole_budget:
                raise OutOfMemory(
                    f"{what} ran out of memory, even with the smallest plan. Lower max_length, "
                    "or check whether another program is using the card, and resume the job."
                )
            self.plan, self._has_whole_budget = smaller or self.plan, True
            again = True
            self.device.release()
            self.device.cap(self.planner.card.budget_bytes)
            size = self.planner.footprint(self.plan).peak / GIB
            how = f"under a smaller plan, of {size:.1f} GiB" if smaller else "with the whole budget"
            message = f"{what} ran out of memory, and starts again {how}."
            self.folder.append_event(Noted(level="warning", message=message))
