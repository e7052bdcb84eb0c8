"""What jobs may have of a card beside people's reservations, and whether the running stage keeps to that."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import Card
from onecard.store.card import CardReading, Holder
from onecard.store.reservations import RESERVED, Reservations
from onecard.store.tables import JobRow, ReservationRow
from onecard.worker.admission import NOISE, Reserved, Start, Wait, admit, runs_alike
from onecard.worker.launcher import StageRun

WORTH_GROWING = GIB // 4


@dataclass(frozen=True)
class Occupant:
    """The stage that has the card."""

    job: JobRow
    start: Start
    run: StageRun
    before: CardReading

    def gone(self, reading: CardReading) -> CardReading:
        """The card as it will be once the stage has left."""
        stage = self.run.holder()
        host = reading.host_free_bytes + (stage.bytes or 0)
        held = next((process.bytes for process in reading.processes if process.pid == stage.pid), None)
        # In a container the driver's pids are not ours.
        free = max(reading.free_bytes, self.before.free_bytes) if held is None else reading.free_bytes + held
        others = tuple(process for process in reading.processes if process.pid != stage.pid)
        free = host if reading.device == "cpu" else min(free, reading.total_bytes)
        return reading.model_copy(update={"free_bytes": free, "host_free_bytes": host, "processes": others})


class Room:
    """Each `reading` is of the card with no stage on it."""

    def __init__(self, reservations: Reservations, host_holders: Callable[[], list[Holder]]) -> None:
        self._reservations, self._host_holders = reservations, host_holders
        self._too_little: dict[str, int] = {}

    def admit(self, job: JobRow, reading: CardReading) -> Start | Wait:
        assert job.current_stage
        reserved = _reserved(self._active(reading), reading)
        if reserved and reserved.leaves <= self._too_little.get(job.id, -GIB) + NOISE:
            return Wait(f"{RESERVED}: {job.current_stage.name} ran out of memory in what is left. {reserved.words}")
        return admit(job.spec, job.current_stage.index, job.facts, reading, self._host_holders, reserved)

    def was_too_little(self, job: JobRow, given: Card) -> None:
        """The planner was wrong, so the job waits until reservations leave more than this."""
        self._too_little[job.id] = given.budget_bytes

    def settle(self, reading: CardReading) -> None:
        """While no stage is in the way: tell people that their memory is free, unless other programs hold it."""
        self._announce(self._active(reading), reading)

    def objection(self, occupant: Occupant, reading: CardReading) -> str | None:
        """Why the running stage should start again, with less memory or with more."""
        job, rows, start = occupant.job, self._active(reading), occupant.start
        assert job.current_stage
        stage = job.spec, job.current_stage.index, job.facts
        reserved = _reserved(rows, reading)
        left = reserved.leaves if reserved else reading.budget_bytes
        if reserved and left + NOISE < start.card.budget_bytes and not runs_alike(*stage, start.card, left):
            return f"to free memory. {reserved.words}"
        self._announce(rows, reading)
        # A CPU keeps a checkpoint's plan, for the sake of an exact resume.
        if (
            start.beside_reservations
            and reading.device == "cuda"
            and isinstance(now := self.admit(job, reading), Start)
        ):
            budget = now.card.budget_bytes
            if budget > start.card.budget_bytes + WORTH_GROWING and not runs_alike(*stage, start.card, budget):
                return "to take up memory that is no longer reserved"
        return None

    def _active(self, reading: CardReading) -> list[ReservationRow]:
        rows = [row for row in self._reservations.active() if row.card == reading.id]
        for row in rows:
            if row.spare_bytes is None or (reading.device == "cuda" and reading.spare_bytes > row.spare_bytes + NOISE):
                row.spare_bytes = reading.spare_bytes
                self._reservations.observe(row.id, spare_bytes=row.spare_bytes)
        return rows

    def _announce(self, rows: list[ReservationRow], reading: CardReading) -> None:
        for count, row in enumerate(rows, 1):
            if not row.ready and sum(each.bytes for each in rows[:count]) <= _pool(rows, reading) + NOISE:
                self._reservations.observe(row.id, ready=True)


def _pool(rows: list[ReservationRow], reading: CardReading) -> int:
    """What reservations and jobs divide. Whatever other programs have taken since then counts as the reserved part."""
    return reading.budget_bytes if reading.device == "cpu" else max(row.spare_bytes or 0 for row in rows)


def _reserved(rows: list[ReservationRow], reading: CardReading) -> Reserved | None:
    if not rows:
        return None
    words = ", and ".join(map(_in_words, rows))
    leaves = max(0, _pool(rows, reading) - sum(row.bytes for row in rows))
    return Reserved(leaves, words) if leaves < reading.budget_bytes else None


def _in_words(row: ReservationRow) -> str:
    until = time.strftime("%a %H:%M %Z", time.localtime(row.ends_at))
    return f"{row.owner} has reserved {row.bytes / GIB:.1f} GiB until {until}"
