"""One pass over the cards, for the best claim that can be met on each."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from onecard.store.policy import Share, Turn, holding, next_turn
from onecard.store.queue import Standing
from onecard.store.tables import JobRow
from onecard.worker.seat import Seat

PLANNING_SECONDS = 1
"""At a stretch, since no card is read or given out meanwhile."""


class OutOfTime(Exception):
    """The next search carries on from here."""


@dataclass(frozen=True)
class Candidate:
    """A queued job that lacks nothing but a card with room."""

    job: JobRow
    seats: Collection[Seat]


class Search:
    """Planning takes time, so only the jobs that come up are asked about memory."""

    def __init__(self, standing: Standing, candidates: Collection[Candidate], seats: Collection[Seat]) -> None:
        self._standing, self._began = standing, time.monotonic()
        self._candidates = {one.job.id: one for one in candidates if one.job.id in standing.claims}
        self._owners = {seat: seat.tenancy.job.owner for seat in seats if seat.tenancy}
        """As they will be, once the turns that have been found so far have begun."""
        self._has_room: set[str] = set()

    def order(self, seats: Collection[Seat]) -> list[Seat]:
        """Free cards first, and of those the smallest. Then the ones whose jobs have the least right to stay."""
        owners = list(self._owners.values())

        def right_to_stay(seat: Seat) -> tuple[float, ...]:
            if not (tenancy := seat.tenancy):
                return 0, seat.card.last.budget_bytes
            job = tenancy.job
            priority = claim.priority if (claim := self._standing.claims.get(job.id)) else 0
            return 1, not tenancy.objection, priority, -owners.count(job.owner), -self._turn_seconds(job)

        return sorted(seats, key=right_to_stay)

    def turn_on(self, seat: Seat, shortage: Callable[[JobRow], str | None]) -> Turn | None:
        """Of a job that should have this card now, and so is no longer one for the others."""
        holder = seat.tenancy.job if seat.tenancy else None
        open_now = not holder or self._turn_seconds(holder) >= self._standing.slice_seconds
        # Also within the slice, so that the jobs that could not start at its end say why.
        while (turn := self._best(seat, holder)) and (one := self._candidates.get(turn.claim.job)):
            if not open_now and one.job.id in self._has_room:
                return None
            if (reason := shortage(one.job)) is None:
                self._has_room.add(one.job.id)
                if not open_now:
                    return None
                self._owners[seat] = self._candidates.pop(one.job.id).job.owner
                return turn
            seat.passed_over[one.job.id] = reason
            if time.monotonic() - self._began > PLANNING_SECONDS:
                raise OutOfTime
        return None

    def _best(self, seat: Seat, holder: JobRow | None) -> Turn | None:
        standing = self._standing
        able = [job for job, one in self._candidates.items() if job not in seat.passed_over and seat in one.seats]
        if not able:
            return None
        shares = holding(standing.shares, (owner for other, owner in self._owners.items() if other is not seat))
        if holder and holder.id in standing.claims:
            able.append(holder.id)
            shares[holder.owner] = replace(shares.get(holder.owner, Share()), turn_seconds=standing.slice_seconds)
        return next_turn((standing.claims[job] for job in able), shares, standing.now, standing.slice_seconds)

    def _turn_seconds(self, job: JobRow) -> float:
        return self._standing.running.get(job.id, 0)
