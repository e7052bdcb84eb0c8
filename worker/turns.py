"""Puts the policy to work: which job gets each free card, what the others wait for, and which ones give way."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from onecard.pipeline.errors import JobError
from onecard.store.card import CardReading
from onecard.store.errors import Conflict, NotFound, Unavailable
from onecard.store.store import Store
from onecard.store.tables import JobRow
from onecard.worker.admission import Wait
from onecard.worker.card_watch import RackWatch
from onecard.worker.obstacles import Obstacles
from onecard.worker.search import Candidate, OutOfTime, Search
from onecard.worker.seat import Seat, Tenancy

REVIEW_SECONDS = 2

log = logging.getLogger(__name__)


class Turns:
    """A job waits in the queue, where pausing and cancelling it need nothing of the worker. Any thread may call."""

    def __init__(self, store: Store, rack: RackWatch, disk_floor: int) -> None:
        self._store, self._rack = store, rack
        self._obstacles = Obstacles(store.disk, disk_floor)
        self._seats: dict[str, Seat] = {}
        self._waiting: list[JobRow] = []
        self._due_at = 0.0
        self._lock = threading.Lock()

    def seats(self) -> list[Seat]:
        return list(self._seats.values())

    def review(self) -> None:
        """Seat a job on each free card that one can have, and tell each running one whether to give way."""
        with self._lock:
            self._vacate()
            changed = self._store.jobs.waiting() != [job.id for job in self._waiting]
            if changed or time.monotonic() >= self._due_at:
                self._review(may_seat=True)
            else:
                self._obstacles.downloads.want(job.inputs for job in self._waiting)

    def between_stages(self, tenancy: Tenancy) -> str | None:
        """Why the job should give way now, if it should."""
        with self._lock:
            tenancy.objection = None
            self._review(may_seat=False)
            self._due_at = 0  # Only the main thread can start what this has found.
            return tenancy.objection

    def obstacle(self, job: JobRow, seat: Seat) -> str | None:
        """What it must wait for, memory aside."""
        with self._lock:
            return self._obstacles.of(job, [seat])

    def suits(self, job: JobRow, seat: Seat) -> bool:
        with self._lock:
            return seat in self._obstacles.seats_for(job)

    def close(self) -> None:
        self._vacate()
        self._obstacles.downloads.close()

    def _vacate(self) -> None:
        for seat in self.seats():
            if seat.tenancy and seat.tenancy.over:
                with suppress(Unavailable):  # Or its owner would pay for the whole outage.
                    self._charge([seat.tenancy])
                seat.tenancy, seat.passed_over, self._due_at = None, {}, 0

    def _charge(self, tenancies: list[Tenancy]) -> None:
        now = time.monotonic()  # This clock stands still while the machine sleeps.
        if tenancies:
            self._store.queue.charge({one.job.id: now - one.charged_at for one in tenancies})
        for one in tenancies:
            one.charged_at = now

    def _review(self, *, may_seat: bool) -> None:
        self._due_at = time.monotonic() + REVIEW_SECONDS
        for card in list(self._rack.cards.values()):
            if card.id not in self._seats:
                self._seats[card.id] = Seat(card, self._store.reservations)
            self._seats[card.id].host_holders.cache_clear()
        seats, candidates = self.seats(), self._candidates()
        self._charge([seat.tenancy for seat in seats if seat.tenancy])
        search, began = Search(self._store.queue.standing(), candidates, seats), time.monotonic()
        try:
            self._go_round(search, may_seat=may_seat)
            finished = True
        except OutOfTime:
            finished = False
        # Planning many jobs again and again must not take a whole core from whoever has the memory.
        self._due_at += 4 * (time.monotonic() - began) * any(seat.passed_over for seat in seats)
        for candidate in candidates:
            self._say_why(candidate, finished=finished)
        for seat in seats if finished else ():
            seat.passed_over.clear()

    def _candidates(self) -> list[Candidate]:
        self._waiting = self._store.jobs.waiting_rows()
        self._obstacles.downloads.want(job.inputs for job in self._waiting)
        self._obstacles.update(self.seats(), {job.id for job in self._waiting})
        seated = {seat.tenancy.job.id for seat in self.seats() if seat.tenancy}
        candidates = []
        for job in self._waiting:
            if obstacle := self._ask(job, lambda job: self._obstacles.of(job, self._obstacles.seats_for(job))):
                self._hold(job, obstacle)
            elif job.id not in seated:  # Its runner has queued it again, and has yet to leave.
                candidates.append(Candidate(job, self._obstacles.seats_for(job)))
        return candidates

    def _go_round(self, search: Search, *, may_seat: bool) -> None:
        admin, reserved = self._store.queue.drained_by(), {row.card for row in self._store.reservations.active()}
        tenancies = {seat: seat.tenancy for seat in self.seats() if seat.tenancy}
        for tenancy in tenancies.values() if admin else ():
            tenancy.objection = f"as {admin} has drained the card"
        to_write = cache(lambda tenancy: self._store.disk.still_to_write(tenancy.job))

        def shortage(seat: Seat, reading: Callable[[], CardReading], job: JobRow) -> str | None:
            if isinstance(answer := seat.room.admit(job, reading()), Wait):
                return answer.reason
            promised = sum(to_write(other.tenancy) for other in self.seats() if other.tenancy and other is not seat)
            return self._obstacles.of_disk(job, promised) if promised else None

        for seat in search.order(self.seats()):
            reading, turn, memory = cache(seat.when_empty), None, None
            if not seat.card.last.lost:
                memory = seat.keep_reservations(reading, reserved=seat.card.id in reserved)
                if memory and seat.tenancy:
                    seat.tenancy.objection = seat.tenancy.objection or memory  # The search may not get to its end.
                turn = search.turn_on(seat, partial(self._ask, question=partial(shortage, seat, reading)))
            if admin:
                continue
            if seat.tenancy:
                seat.tenancy.objection = f"to {turn.claim.job}, of {turn.claim.owner}" if turn else memory
            elif turn and may_seat and (job := self._store.jobs.claim(turn.claim.job, seat.card.id, turn.seconds_had)):
                seat.tenancy = Tenancy(job, time.monotonic())

    def _say_why(self, candidate: Candidate, *, finished: bool) -> None:
        job, seats = candidate.job, [seat for seat in candidate.seats if not seat.card.last.lost]
        if seats and all(job.id in seat.passed_over for seat in seats):
            where = f". That is on {seats[0].card.id}" * (len(self._seats) > 1)
            self._hold(job, seats[0].passed_over[job.id] + where)
        elif finished:
            self._hold(job, None)

    def _hold(self, job: JobRow, shortage: str | None) -> None:
        if shortage != job.shortage:
            self._store.jobs.hold(job.id, shortage)

    def _ask(self, job: JobRow, question: Callable[[JobRow], str | None]) -> str | None:
        """What the job waits for. If finding that out goes wrong, the job fails, and no other."""
        try:
            return question(job)
        except Unavailable:
            raise
        except Exception as error:
            if not isinstance(error, JobError):
                log.exception("%s: cannot be admitted", job.id)
            with suppress(Conflict, NotFound):  # Its owner was quicker.
                self._store.jobs.apply(job.id, "reject", error=cause_of(error))
            return "its failure to be mended"


def cause_of(error: Exception) -> str:
    if isinstance(error, JobError):
        return str(error)
    return f"The worker failed with {type(error).__name__}: {error}\nThe server's log has the traceback."
