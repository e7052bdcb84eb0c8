"""Each waiting job's place and estimated start. Many clients poll for them, so one answer serves all for a while."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from onecard.store.card import read_readings
from onecard.store.home import Home
from onecard.store.queue import Queue
from onecard.store.rehearsal import Rehearsal
from onecard.store.reservations import RESERVED, Reservations

FRESH_SECONDS = 5


@dataclass(frozen=True)
class Prospect:
    place: int
    start_at: float | None
    """None if it waits for something whose end is not known."""


@dataclass(frozen=True, kw_only=True)
class Outlook:
    running: list[str]
    drained_by: str | None
    waiting: dict[str, Prospect]
    """In the order of their places."""


class Outlooks:
    def __init__(self, home: Home, queue: Queue, reservations: Reservations) -> None:
        self._home, self._queue, self._reservations = home, queue, reservations
        self._lock = threading.Lock()
        self._latest: Outlook | None = None
        self._version, self._fresh_until = 0, 0.0
        self._key: object = None

    def now(self) -> Outlook:
        """A change to the queue shows at once. Only the running job's progress may be a few seconds old."""
        with self._lock:
            version, fresh = self._queue.database.version(), time.monotonic() < self._fresh_until
            if self._latest and fresh and version == self._version:
                return self._latest
            outline, drained_by = self._queue.outline(), self._queue.drained_by()
            reserved_until = max((row.ends_at for row in self._reservations.active()), default=0)
            key = outline, drained_by, reserved_until
            if not (self._latest and fresh and key == self._key):
                shortages = {job: shortage for job, *_, shortage in outline if shortage}
                self._latest = self._foresee(shortages, drained_by, reserved_until)
                self._fresh_until = time.monotonic() + FRESH_SECONDS
            self._version, self._key = version, key
            return self._latest

    def _foresee(self, shortages: dict[str, str], drained_by: str | None, reserved_until: float) -> Outlook:
        standing = self._queue.standing()
        claims = [
            replace(claim, queued_at=max(claim.queued_at, reserved_until)) if job in shortages else claim
            for job, claim in standing.claims.items()
            if shortages.get(job, RESERVED).startswith(RESERVED) or job in standing.running
        ]
        running = standing.running
        starts = Rehearsal(
            claims, standing.shares, standing.now, standing.slice_seconds, cards=self._cards(), running=running
        ).starts()
        held = sorted(standing.claims.values(), key=lambda claim: (-claim.priority, claim.place))
        order = dict.fromkeys([*starts, *(claim.job for claim in held if claim.job not in running)])
        waiting = {job: Prospect(place, None if drained_by else starts.get(job)) for place, job in enumerate(order, 1)}
        return Outlook(running=list(running), drained_by=drained_by, waiting=waiting)

    def _cards(self) -> int:
        with suppress(OSError):  # No worker has looked yet.
            return max(1, sum(not card.lost for card in read_readings(self._home)))
        return 1
