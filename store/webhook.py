"""Where notices go, and an outbox of those that have yet to arrive.

Jobs' status events are the source. The cursor into them is committed with the notices that they become, so a crash
at any moment loses none and doubles none.
"""

import base64
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import JSON, delete, func, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from onecard.pipeline.record import Record
from onecard.store.card import CardReading
from onecard.store.database import Database
from onecard.store.errors import NotFound
from onecard.store.tables import Base, Document, EventRow, JobRow

MOST_TRIES = 36
LONGEST_WAIT_SECONDS = 3600
"""The waits double from 2 s up to this, so the last try comes about a day after the first."""
EVENTS_PASSED = 1000
"""With nothing to report, the cursor is written only once it is this far behind."""


class Notice(Record):
    """Holds only what every member can see in the queue."""

    type: Literal["job.succeeded", "job.failed", "card.lost", "card.back", "webhook.test"]
    time: float
    data: dict[str, str | None] = {}


class WebhookRow(Base):
    """There is one at most."""

    __tablename__ = "webhook"

    id: Mapped[int] = mapped_column(primary_key=True)
    url: Mapped[str]
    secret: Mapped[str]
    last_event: Mapped[int]
    cards_lost: Mapped[list[str]] = mapped_column(JSON)
    """Their ids, as last reported."""
    last_error: Mapped[str | None]


class OutboxRow(Base):
    __tablename__ = "outbox"

    id: Mapped[str] = mapped_column(primary_key=True)
    notice: Mapped[Notice] = mapped_column(Document(Notice))
    tries: Mapped[int]
    due_at: Mapped[float]


def outgoing(notice: Notice) -> OutboxRow:
    return OutboxRow(id=f"msg_{secrets.token_hex(12)}", notice=notice, tries=0, due_at=notice.time)


@dataclass(frozen=True)
class Webhook:
    database: Database

    def set(self, url: str) -> WebhookRow:
        """With a new secret. Notices that wait go to the new URL; jobs that ended with no webhook are not reported."""
        with self.database.write.begin() as session:
            hook = _hook(session) or WebhookRow(last_event=_last_event(session), cards_lost=[])
            hook.url, hook.last_error = url, None
            hook.secret = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
            session.add(hook)
            return hook

    def get(self) -> WebhookRow:
        with self.database.read() as session:
            if hook := _hook(session):
                return hook
        raise NotFound("No webhook is set. Set one with `onecard webhook URL`.")

    def remove(self) -> None:
        with self.database.write.begin() as session:
            for table in (OutboxRow, WebhookRow):
                session.execute(delete(table))

    def waiting(self) -> int:
        with self.database.read() as session:
            return session.scalar(select(func.count(OutboxRow.id))) or 0

    def collect(self, *cards: CardReading) -> None:
        """Put what has happened in the outbox. Takes the write lock only if there is something to write."""
        with self.database.read() as session:
            hook = _hook(session)
            if not hook or not (_news(session, hook, cards) or _last_event(session) > hook.last_event + EVENTS_PASSED):
                return
        with self.database.write.begin() as session:
            if hook := _hook(session):
                session.add_all(map(outgoing, _news(session, hook, cards)))
                hook.last_event, hook.cards_lost = _last_event(session), [card.id for card in cards if card.lost]

    def due(self, now: float) -> OutboxRow | None:
        with self.database.read() as session:
            return session.scalar(select(OutboxRow).where(OutboxRow.due_at <= now).order_by(OutboxRow.due_at).limit(1))

    def record_try(self, message_id: str, error: str | None, now: float) -> None:
        with self.database.write.begin() as session:
            if (message := session.get(OutboxRow, message_id)) is None:
                return  # The webhook was removed meanwhile.
            session.scalars(select(WebhookRow)).one().last_error = error
            message.tries += 1
            message.due_at = now + min(2**message.tries, LONGEST_WAIT_SECONDS)
            if error is None or message.tries == MOST_TRIES:
                session.delete(message)


def _hook(session: Session) -> WebhookRow | None:
    return session.scalar(select(WebhookRow))


def _last_event(session: Session) -> int:
    return session.scalar(select(func.max(EventRow.id))) or 0


def _news(session: Session, hook: WebhookRow, cards: Iterable[CardReading]) -> list[Notice]:
    changes = session.execute(
        select(EventRow, JobRow)
        .join(JobRow, JobRow.id == EventRow.job_id)
        .where(EventRow.id > hook.last_event, EventRow.type == "status")
        .where(EventRow.data["status"].as_string().in_(("succeeded", "failed")))
    )
    notices = [
        Notice(
            type="job.failed" if event.data["status"] == "failed" else "job.succeeded",
            time=event.time,
            data={"id": job.id, "name": job.spec.name, "owner": job.owner, "model": job.spec.model},
        )
        for event, job in changes
    ]
    for card in cards:
        if bool(card.lost) != (card.id in hook.cards_lost):
            data = {"id": card.id, "name": card.name, "cause": card.lost}
            notices.append(Notice(type="card.lost" if card.lost else "card.back", time=time.time(), data=data))
    return notices
