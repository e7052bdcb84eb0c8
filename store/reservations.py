"""Memory that people have set aside for their own programs. One ends by its time alone, so no restart can miss it."""

import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import GIB
from onecard.store.card import CardReading
from onecard.store.database import Database
from onecard.store.errors import Conflict, NotFound
from onecard.store.tables import ReservationRow, UserRow

HOUR = 3600
DAY = 24 * HOUR
MEMBER_SECONDS = 12 * HOUR
"""In any day, so that renewing cannot keep the card from jobs for ever."""
MOST_SECONDS = 7 * DAY
KEPT_SECONDS = 7 * DAY
RESERVED = "reserved memory"
"""How a job's shortage begins, if it ends with the reservations."""


@dataclass(frozen=True)
class Reservations:
    database: Database

    def add(self, user: UserRow, size: int, seconds: float, card: CardReading) -> ReservationRow:
        """It takes the place of the one that they have, on whichever card."""
        if user.max_jobs == 0:
            raise JobError(f"{user.name} may run no jobs, and so cannot reserve the card either. Ask an admin.")
        now, budget = time.time(), card.budget_bytes
        with self.database.write.begin() as session:
            session.execute(delete(ReservationRow).where(ReservationRow.ends_at < now - KEPT_SECONDS))
            active = _active(session, now)
            if size > budget:
                raise JobError(f"The card's whole budget is {budget / GIB:.2f} GiB. Reserve no more than that.")
            others = sum(row.bytes for row in active if row.owner != user.name and row.card == card.id)
            if size > (left := budget - others):
                raise Conflict(f"Others have reserved all but {max(left, 0) / GIB:.2f} GiB. `onecard queue` shows who.")
            new = ReservationRow(
                id=f"res-{secrets.token_hex(5)}",
                owner=user.name,
                card=card.id,
                bytes=size,
                part=size / budget,
                created_at=now,
                ends_at=now + seconds,
                ready=False,
            )
            if old := next((row for row in active if row.owner == user.name), None):
                old.ends_at = now
                if old.card == card.id:  # What their notebook has taken since still counts as part of it.
                    new.spare_bytes, new.ready = old.spare_bytes, old.ready and size <= old.bytes
            if not user.admin:
                _require_within_day(session, new, seconds)
            session.add(new)
            return new

    def active(self) -> list[ReservationRow]:
        with self.database.read() as session:
            return _active(session, time.time())

    def get(self, reservation_id: str) -> ReservationRow:
        if found := next((row for row in self.active() if row.id == reservation_id), None):
            return found
        raise NotFound(f"There is no reservation {reservation_id!r}, or it has ended. `onecard queue` lists them.")

    def release(self, reservation_id: str) -> None:
        now = time.time()
        with self.database.write.begin() as session:
            ongoing = update(ReservationRow).filter_by(id=reservation_id).where(ReservationRow.ends_at > now)
            session.execute(ongoing.values(ends_at=now))

    def observe(self, reservation_id: str, **seen: int) -> None:
        """The worker's part: `spare_bytes` and `ready`."""
        with self.database.write.begin() as session:
            session.execute(update(ReservationRow).filter_by(id=reservation_id).values(seen))


def _active(session: Session, now: float) -> list[ReservationRow]:
    return list(session.scalars(select(ReservationRow).where(ReservationRow.ends_at > now).order_by("created_at")))


def _require_within_day(session: Session, new: ReservationRow, seconds: float) -> None:
    own, since = session.scalars(select(ReservationRow).filter_by(owner=new.owner)), new.ends_at - DAY
    had = sum(max(0, row.ends_at - max(row.created_at, since)) for row in own)
    if had + seconds > MEMBER_SECONDS:
        raise JobError(
            f"A member can reserve memory for {MEMBER_SECONDS // HOUR} hours in any 24, and this would make "
            f"{(had + seconds) / HOUR:.1f}. Ask for less time, or ask an admin."
        )
