"""What the policy goes by, and the ways in which people change it: shares, priorities, order and the drain."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select, update
from sqlalchemy.orm import Session, lazyload, load_only

from onecard.store.database import Database
from onecard.store.errors import Conflict
from onecard.store.jobs import get_job
from onecard.store.policy import Claim, Share, faded
from onecard.store.states import ENDED, ON_CARD
from onecard.store.tables import JobRow, QueueRow, ReservationRow, ShareRow

IN_LINE = JobRow.state.in_(("queued", *ON_CARD))


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One look at the queue."""

    claims: dict[str, Claim]
    """Of the queued jobs, whether or not they can start, and of the running ones."""
    running: dict[str, float]
    """Each such job's time in its turn."""
    shares: dict[str, Share]
    now: float
    slice_seconds: float


@dataclass(frozen=True)
class Queue:
    database: Database

    def standing(self) -> Standing:
        columns = JobRow.id, JobRow.owner, JobRow.state, JobRow.priority, JobRow.place, JobRow.queued_at
        only = load_only(*columns, JobRow.seconds_run, JobRow.turn_seconds)
        with self.database.read() as session:
            jobs = session.scalars(select(JobRow).where(IN_LINE).options(only)).all()
            now = time.time()
            return Standing(
                claims={job.id: _claim(job, now) for job in jobs},
                running={job.id: job.turn_seconds for job in jobs if job.state in ON_CARD},
                shares=_shares(session, now),
                now=now,
                slice_seconds=session.scalars(select(QueueRow.slice_seconds)).one(),
            )

    def outline(self) -> list[tuple[str, str, int, int, str | None]]:
        """Each job's id, state, priority, place and shortage. Quick, to tell whether anything has changed."""
        query = select(JobRow.id, JobRow.state, JobRow.priority, JobRow.place, JobRow.shortage).where(IN_LINE)
        with self.database.read() as session:
            return list(session.execute(query))

    def charge(self, seconds: Mapping[str, float]) -> None:
        """Each of these jobs has had a card for so many of the last seconds."""
        only = load_only(JobRow.id, JobRow.owner, JobRow.seconds_run, JobRow.turn_seconds), lazyload(JobRow.stages)
        with self.database.write.begin() as session:
            now, rows = time.time(), {row.owner: row for row in session.scalars(select(ShareRow))}
            for job in session.scalars(select(JobRow).where(JobRow.id.in_(seconds)).options(*only)).all():
                job.seconds_run += seconds[job.id]
                job.turn_seconds += seconds[job.id]
                share = _share(rows.get(job.owner)).after(seconds[job.id], now)
                session.add(row := rows.setdefault(job.owner, ShareRow(owner=job.owner)))
                row.seconds, row.left_at, row.turn_seconds = share.seconds, now, job.turn_seconds

    def set_priority(self, job_id: str, priority: int) -> JobRow:
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            job.priority = priority
            return job

    def reorder(self, job_ids: Sequence[str]) -> None:
        """They go first among their owner's jobs, in this order, but for others that have begun."""
        with self.database.write.begin() as session:
            named = [get_job(session, job_id) for job_id in dict.fromkeys(job_ids)]
            if ended := next((job for job in named if job.state in ENDED), None):
                raise Conflict(f"{ended.id} has ended, so it has no place in the queue. Leave it out.")
            for owner in {job.owner for job in named}:
                query = select(JobRow).where(JobRow.owner == owner, JobRow.state.not_in(ENDED)).order_by(JobRow.place)
                own = session.scalars(query).all()
                begun = [job for job in own if job.started_at and job not in named]
                order = dict.fromkeys([*begun, *(job for job in named if job.owner == owner), *own])
                for job, place in zip(order, [job.place for job in own], strict=True):
                    job.place = place

    def drained_by(self) -> str | None:
        with self.database.read() as session:
            return session.scalars(select(QueueRow.drained_by)).one()

    def drain(self, admin: str | None) -> None:
        """None ends the drain."""
        with self.database.write.begin() as session:
            session.execute(update(QueueRow).values(drained_by=admin))

    def set_slice(self, seconds: float) -> None:
        with self.database.write.begin() as session:
            session.execute(update(QueueRow).values(slice_seconds=seconds))


def _claim(job: JobRow, now: float) -> Claim:
    return Claim(
        job=job.id,
        owner=job.owner,
        priority=job.priority,
        place=job.place,
        queued_at=now if job.state in ON_CARD else min(now, job.queued_at),
        seconds_run=job.seconds_run,
        seconds_left=job.seconds_left,
    )


def _share(row: ShareRow | None) -> Share:
    return Share(seconds=row.seconds, left_at=row.left_at, turn_seconds=row.turn_seconds) if row else Share()


def _shares(session: Session, now: float) -> dict[str, Share]:
    """A reservation counts as its part of the card, for as long as it has lasted."""
    shares = {row.owner: _share(row) for row in session.scalars(select(ShareRow))}
    for row in session.scalars(select(ReservationRow)):
        share = shares.get(row.owner, Share())
        shares[row.owner] = replace(share, reserved=share.reserved + row.part * faded(row.created_at, row.ends_at, now))
    return shares
