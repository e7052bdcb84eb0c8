"""Whether a stage can start beside what else is running now, and with how much memory."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from onecard.pipeline.memory.facts import Facts
from onecard.pipeline.memory.footprint import GIB, MIB
from onecard.pipeline.memory.forecast import least_card
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner, shortfall
from onecard.pipeline.memory.workload import workload_of
from onecard.pipeline.protocol import Card, Failed, Noted
from onecard.pipeline.spec import Job, Reading
from onecard.store.card import LOCAL, CardReading, Holder, held_by
from onecard.store.fit import Fit
from onecard.store.reservations import RESERVED

NOISE = 64 * MIB
"""Even an idle card shows a little memory in use."""


@dataclass(frozen=True)
class Start:
    card: Card
    note: Noted | None = None
    beside_reservations: bool = False


@dataclass(frozen=True)
class Wait:
    reason: str
    """Follows the words "waiting for"."""


@dataclass(frozen=True)
class Reserved:
    leaves: int
    """Of the budget."""
    words: str


def admit(
    job: Job,
    index: int,
    facts: Facts,
    reading: CardReading,
    host_holders: Callable[[], list[Holder]],
    reserved: Reserved | None = None,
) -> Start | Wait:
    return _Admission(job, index, facts, reading, host_holders, reserved).decide()


def runs_alike(job: Job, index: int, facts: Facts, card: Card, budget: int) -> bool:
    """Whether a stage that was started for this card would do just the same under another budget."""
    other = card.model_copy(update={"budget_bytes": budget})
    if not isinstance(job.stages[index], Reading):
        return not shortfall(*least_card(job, index, facts, other), other)
    work = workload_of(job, index, facts)
    return Planner(work, card).fastest() == Planner(work, other).fastest()


def lost_card(cause: str, card_id: str = LOCAL) -> str:
    """Follows the words "waiting for"."""
    what = "the card, which" if card_id == LOCAL else f"a card that it fits. {card_id}"
    return f"{what} is lost. {cause.removesuffix('.')}"


def crowded_out(failure: Failed, given: Card, reading: CardReading) -> str | None:
    """A note, if a stage that has just ended failed for want of memory that was free when it started."""
    if failure.out_of_memory and _as_it_is(reading).budget_bytes < given.budget_bytes - NOISE:
        return f"Another program took the stage's memory, so it is queued again. {held_by(reading.processes)}."
    return None


def _as_it_is(reading: CardReading) -> Card:
    """A CPU's budget stays as it was set, since an exact resume needs the same plan."""
    if reading.device == "cpu":
        return reading
    budget = reading.budget_bytes if reading.spare_bytes + NOISE >= reading.budget_bytes else reading.spare_bytes
    return reading.model_copy(update={"budget_bytes": budget, "host_bytes": reading.host_free_bytes})


@dataclass(frozen=True)
class _Admission:
    job: Job
    index: int
    facts: Facts
    reading: CardReading
    """As a `Card`, it is the machine when nothing else runs."""
    host_holders: Callable[[], list[Holder]]
    reserved: Reserved | None

    def decide(self) -> Start | Wait:
        reading, now = self.reading, _as_it_is(self.reading)
        if not self._will_do(reading):
            # The budget was lowered after the job was accepted. Waiting cannot help, and the stage will say why.
            return Start(reading)
        if self.reserved and self.reserved.leaves <= now.budget_bytes + NOISE:
            now = now.model_copy(update={"budget_bytes": min(now.budget_bytes, self.reserved.leaves)})
            return self._beside(self.reserved, now)
        return self._as_things_are(now)

    def _beside(self, reserved: Reserved, now: Card) -> Start | Wait:
        if not self._will_do(now.model_copy(update={"host_bytes": self.reading.host_bytes})):
            need = self._least(self.reading, "budget_bytes", self.reading.budget_bytes)
            return Wait(f"{RESERVED}: {self._needs(need, now.budget_bytes)}. {reserved.words}")
        if isinstance(answer := self._as_things_are(now), Wait):
            return answer
        note = Noted(message=f"{reserved.words}, so this stage takes a smaller plan.")
        return Start(now, note if self._plan(now) != self._usual_plan else None, beside_reservations=True)

    def _as_things_are(self, now: Card) -> Start | Wait:
        reading = self.reading
        if reading.device == "cpu":
            need, _ = least_card(self.job, self.index, self.facts, reading)
            short = need > reading.spare_bytes
            return self._wait("host", need, reading.spare_bytes, self.host_holders()) if short else Start(now)
        if self._will_do(now):
            return Start(now, self._note(now))
        if not self._will_do(now.model_copy(update={"host_bytes": reading.host_bytes})):
            need = self._least(reading, "budget_bytes", reading.budget_bytes)
            return self._wait("GPU", need, now.budget_bytes, reading.processes)
        need = self._least(now, "host_bytes", reading.host_bytes or 0)
        return self._wait("host", need, reading.host_free_bytes, self.host_holders())

    def _will_do(self, card: Card) -> bool:
        # A stage keeps its plan to the end, so it waits for memory sooner than it streams.
        return self._fit.fits(card, streaming=self._always_streams)

    def _plan(self, card: Card) -> Plan | None:
        return Planner(self._fit.work, card).fastest() if self._fit.work else None

    @cached_property
    def _fit(self) -> Fit:
        return Fit(self.job, self.index, self.facts)

    @cached_property
    def _always_streams(self) -> bool:
        return not self._fit.fits(self.reading, streaming=False)

    @cached_property
    def _usual_plan(self) -> Plan | None:
        return self._plan(self.reading)

    def _least(self, card: Card, field: str, enough: int) -> int:
        """Of one of the card's limits, to a tenth of a GiB."""
        sizes = [*range(0, enough, GIB // 10), enough]
        return sizes[bisect_left(sizes, True, key=lambda size: self._will_do(card.model_copy(update={field: size})))]

    def _wait(self, memory: str, need: int, free: int, holders: Iterable[Holder]) -> Wait:
        return Wait(f"{memory} memory: {self._needs(need, free)}. {held_by(holders)}")

    def _needs(self, need: int, free: int) -> str:
        return f"{self.job.stage_name(self.index)} needs {need / GIB:.1f} GiB, and can have {free / GIB:.1f}"

    def _note(self, now: Card) -> Noted | None:
        if self._plan(now) == self._usual_plan:
            return None
        if self._plan(now.model_copy(update={"host_bytes": self.reading.host_bytes})) == self._usual_plan:
            left, holders = f"{self.reading.host_free_bytes / GIB:.1f} GiB of host memory", self.host_holders()
        else:
            left, holders = f"{now.budget_bytes / GIB:.1f} GiB of the GPU", list(self.reading.processes)
        return Noted(message=f"Other programs leave {left}, so this stage takes a smaller plan. {held_by(holders)}.")
