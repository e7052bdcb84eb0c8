"""How many unfinished jobs and how much disk each person may have."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import bindparam, event, func, inspect, select, update
from sqlalchemy.orm import Session

from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.record import Record
from onecard.store.database import Database
from onecard.store.disk import Disk, size_of
from onecard.store.errors import Conflict
from onecard.store.states import ENDED
from onecard.store.tables import DatasetRow, JobRow, UserRow
from onecard.store.users import get_user

DEFAULT_JOBS = 200
DEFAULT_DISK_BYTES = 250 * GIB


class Quota(Record):
    max_jobs: int
    max_disk_bytes: int


def quota_of(user: UserRow) -> Quota:
    return Quota(
        max_jobs=DEFAULT_JOBS if user.max_jobs is None else user.max_jobs,
        max_disk_bytes=DEFAULT_DISK_BYTES if user.max_disk_bytes is None else user.max_disk_bytes,
    )


@dataclass(frozen=True)
class Quotas:
    database: Database
    disk: Disk

    def set(self, name: str, limits: Mapping[str, int | None]) -> UserRow:
        """By the fields of `Quota`. None is the default."""
        with self.database.write.begin() as session:
            user = get_user(session, name)
            for field, value in limits.items():
                setattr(user, field, value)
            return user

    def enforce(self) -> None:
        """From now on, in each transaction that adds a dataset or a job, or revives a job.

        Those hold the write lock, so two requests cannot both take the last place.
        """
        event.listen(self.database.write, "before_flush", lambda session, *_: self._check_arrivals(session))

    def require_room(self, name: str, *, jobs: int = 0, more_bytes: int = 0) -> None:
        """An early refusal, which saves the wait for a check. It reserves nothing."""
        self._measure_ended(name)
        with self.database.read() as session:
            self._require(session, name, jobs, more_bytes)

    def _measure_ended(self, name: str) -> None:
        """Once for each job, as walking the folders of a long history takes seconds."""
        unmeasured = select(JobRow.id, JobRow.finished_at).filter_by(owner=name, disk_bytes=None)
        with self.database.read() as session:
            ended = [(job_id, at) for job_id, at in session.execute(unmeasured) if at]
        if sizes := [{"job": job_id, "at": at, "size": size_of(self.disk.home.job(job_id))} for job_id, at in ended]:
            still_ended = update(JobRow).filter_by(id=bindparam("job"), finished_at=bindparam("at"))
            with self.database.write.begin() as session:
                session.connection().execute(still_ended.values(disk_bytes=bindparam("size")), sizes)

    def _check_arrivals(self, session: Session) -> None:
        for row in session.new:
            if isinstance(row, DatasetRow | JobRow) and get_user(session, row.owner).revoked_at:
                raise Conflict(f"{row.owner} has just been revoked, so nothing was saved. Ask an admin.")
            if isinstance(row, DatasetRow):
                self._require(session, row.owner, 0, row.bytes)
        for row in (*session.new, *session.dirty):
            if isinstance(row, JobRow) and _arrives(row):
                self._require(session, row.owner, 1, self.disk.still_to_write(row))

    def _require(self, session: Session, name: str, jobs: int, more_bytes: int) -> None:
        quota = quota_of(get_user(session, name))
        unmeasured = select(JobRow).filter_by(owner=name, disk_bytes=None)
        active = list(session.scalars(unmeasured.where(JobRow.state.not_in(ENDED))))
        if jobs and len(active) + jobs > quota.max_jobs:
            raise Conflict(
                f"{name} has {len(active)} queued, running or paused jobs, and may have {quota.max_jobs}. "
                "Wait for one to end, cancel some, or ask an admin to run `onecard limit`."
            )
        used, promised = self._used(session, name), sum(map(self.disk.still_to_write, active))
        if used + promised + more_bytes > quota.max_disk_bytes:
            used = self._used(session, name, afresh=True)  # Files may have been deleted since they were measured.
        if used + promised + more_bytes > quota.max_disk_bytes:
            raise Conflict(
                f"{name} may use {_gib(quota.max_disk_bytes)} of disk. They use {_gib(used)}, unfinished jobs will add "
                f"{_gib(promised)}, and this needs {_gib(more_bytes) if more_bytes else 'more'}. "
                "Delete something that `onecard usage` lists, or ask an admin to run `onecard limit`."
            )

    def _used(self, session: Session, name: str, *, afresh: bool = False) -> int:
        datasets = session.scalar(select(func.sum(DatasetRow.bytes)).where(DatasetRow.owner == name)) or 0
        jobs, measured = select(JobRow.id).filter_by(owner=name), 0
        if not afresh:
            jobs = jobs.filter_by(disk_bytes=None)
            measured = session.scalar(select(func.sum(JobRow.disk_bytes)).filter_by(owner=name)) or 0
        return datasets + measured + sum(size_of(self.disk.home.job(job_id)) for job_id in session.scalars(jobs))


def _arrives(job: JobRow) -> bool:
    """Whether it is new, or had ended and has not now."""
    change = inspect(job).attrs.state.history
    return bool(change.added) and job.state not in ENDED and all(state in ENDED for state in change.deleted)


def _gib(size: int) -> str:
    return f"{size / GIB:.4g} GiB"
