"""What people keep on the disk, and deleting it.

A deletion checks what jobs need, removes the files and then the rows, all under the database's write lock. Files go
first so that it works on a full disk. A crash in between leaves a row with no files, which can be deleted again.
"""

import os
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sqlalchemy import String, delete, select, type_coerce
from sqlalchemy.orm import Session

from onecard.pipeline.record import Record
from onecard.store.database import Database
from onecard.store.errors import Conflict, NotFound
from onecard.store.home import Home
from onecard.store.jobs import get_job
from onecard.store.needs import needs, rests_on
from onecard.store.states import ENDED, status_of
from onecard.store.tables import DatasetRow, EventRow, JobRow, StageRow, UserRow

JOBS_NAMED = 3


class Belonging(Record):
    id: str
    kind: Literal["job", "dataset"]
    owner: str
    name: str | None
    bytes: int
    merged_bytes: int = 0
    """The part of a job that can be deleted alone."""
    needed_by: list[str]
    """The queued, running and paused jobs that keep it from being deleted."""


def size_of(path: Path, *, but: Path | None = None) -> int:
    """Of a folder's files, some of which may go while they are counted. A file with several names counts once."""
    sizes = {}
    for file in (Path(folder, name) for folder, _, names in os.walk(path) for name in names):
        with suppress(FileNotFoundError):
            status = file.lstat()
            sizes[status.st_ino] = status.st_size * (file != but)
    return sum(sizes.values())


@dataclass(frozen=True)
class Disk:
    database: Database
    home: Home

    def free_bytes(self) -> int:
        """Where stages write."""
        return shutil.disk_usage(self.home.jobs if self.home.jobs.exists() else self.home.path).free

    def still_to_write(self, job: JobRow) -> int:
        """By the forecast, less what its stages have written already."""
        return sum(
            max(0, stage.forecast_disk_bytes - size_of(self.home.stage(job.id, stage.name).path))
            for stage in job.stages
            if stage.result is None
        )

    def belongings(self, user: UserRow) -> list[Belonging]:
        """Their own; for an admin, everyone's."""
        with self.database.read() as session:
            active = _active(session)
            jobs = list(filter(user.may_use, session.scalars(select(JobRow))))
            datasets = list(filter(user.may_use, session.scalars(select(DatasetRow))))
        return [*(self._dataset(row, active) for row in datasets), *(self._job(job, active) for job in jobs)]

    def delete_dataset(self, dataset_id: str) -> None:
        file = self.home.dataset(dataset_id)
        with self.database.write.begin() as session:
            _refuse_if_needed(dataset_id, _needing(_active(session), file))
            file.unlink(missing_ok=True)
            session.execute(delete(DatasetRow).filter_by(id=dataset_id))

    def delete_job(self, job_id: str) -> None:
        """With its history."""
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            if job.state not in ENDED:
                raise Conflict(f"{job.id} is {status_of(job.state)}. Cancel it first.")
            _refuse_if_needed(job.id, _needing(_active(session), self.home.job(job.id)))
            _refuse_if_a_base(session, job, self.home.job(job.id))
            self._remove(self.home.job(job.id))
            for table in (EventRow, StageRow):
                session.execute(delete(table).filter_by(job_id=job.id))
            session.execute(delete(JobRow).filter_by(id=job.id))

    def delete_merged(self, job_id: str) -> None:
        with self.database.write.begin() as session:
            merged = self._merged(job := get_job(session, job_id))
            if not merged:
                raise NotFound(f"{job_id} has no merged model. `onecard usage` shows the jobs that have.")
            _refuse_if_needed(f"the merged model of {job_id}", _needing(_active(session), *merged.values()))
            job.disk_bytes = None
            for stage, folder in merged.items():
                self._remove(folder)
                stage.result = stage.result and stage.result.model_copy(update={"artifacts": []})

    def _merged(self, job: JobRow) -> dict[StageRow, Path]:
        return {
            stage: self.home.stage(job.id, stage.name).path / "model"
            for stage in job.stages
            if stage.kind == "merge" and stage.result and stage.result.artifacts
        }

    def _remove(self, folder: Path) -> None:
        """It leaves its place whole, so that no job can find half of it."""
        if folder.exists():
            self.home.create()
            shutil.rmtree(folder.rename(self.home.in_transit / f"deleted-{secrets.token_hex(8)}"))

    def _dataset(self, row: DatasetRow, active: list[JobRow]) -> Belonging:
        needed_by = _needing(active, self.home.dataset(row.id))
        return Belonging(
            id=row.id, kind="dataset", owner=row.owner, name=row.name, bytes=row.bytes, needed_by=needed_by
        )

    def _job(self, job: JobRow, active: list[JobRow]) -> Belonging:
        return Belonging(
            id=job.id,
            kind="job",
            owner=job.owner,
            name=job.spec.name,
            bytes=size_of(self.home.job(job.id)),
            merged_bytes=sum(map(size_of, self._merged(job).values())),
            needed_by=[job.id] * (job.state not in ENDED) + _needing(active, self.home.job(job.id)),
        )


def _active(session: Session) -> list[JobRow]:
    return list(session.scalars(select(JobRow).where(JobRow.state.not_in(ENDED)).order_by(JobRow.number)))


def _needing(active: list[JobRow], *paths: Path) -> list[str]:
    return [job.id for job in active if any(needs(job, path) for path in paths)]


def _refuse_if_a_base(session: Session, job: JobRow, folder: Path) -> None:
    """Someone else's adapter cannot keep an owner from deleting their own model."""
    own = select(JobRow).filter_by(owner=job.owner)
    mentioning = session.scalars(own.where(type_coerce(JobRow.inputs, String).contains(job.id)))
    if resting := [other.id for other in mentioning if rests_on(other, folder)]:
        raise Conflict(
            f"Cannot delete {job.id}: it holds the base of the adapters of {', '.join(resting[:JOBS_NAMED])}, "
            "which would be of no use without it. Delete those first."
        )


def _refuse_if_needed(what: str, jobs: list[str]) -> None:
    if jobs:
        others = f" and {len(jobs) - JOBS_NAMED} more" if len(jobs) > JOBS_NAMED else ""
        raise Conflict(
            f"Cannot delete {what}, which is needed by {', '.join(jobs[:JOBS_NAMED])}{others}. "
            "Try again once each has ended or been cancelled."
        )
