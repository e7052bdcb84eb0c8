"""The queue. Each change of a job's state is one transaction, together with the event that tells of it."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select, update
from sqlalchemy.orm import Session, joinedload

from onecard.pipeline.checks import JobReport
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.memory.forecast import Forecast, StageForecast
from onecard.pipeline.protocol import Result, publish
from onecard.pipeline.spec import Job, Training
from onecard.store.card import LOCAL
from onecard.store.database import Database
from onecard.store.drafts import write_whole
from onecard.store.errors import Conflict, NotFound
from onecard.store.home import Home
from onecard.store.needs import lacking
from onecard.store.states import ENDED, ON_CARD, TRANSITIONS, Action, State, status_of
from onecard.store.tables import EventRow, JobRow, StageRow
from onecard.store.versions import local_model_versions

# Every poll asks this, and building a query takes longer than running it.
_BY_ID = select(JobRow).where(JobRow.id == bindparam("id")).options(joinedload(JobRow.stages))


@dataclass(frozen=True, kw_only=True)
class Submission:
    owner: str
    job: Job
    idempotency_key: str | None = None
    priority: int = 0
    trial: bool = False
    reuse: bool = True

    @property
    def fingerprint(self) -> str:
        asked = f"{self.job.model_dump_json()} {self.priority} {self.trial} {self.reuse}"
        return hashlib.sha256(asked.encode()).hexdigest()


@dataclass(frozen=True)
class Jobs:
    database: Database
    home: Home

    def add(self, submission: Submission, inputs: Inputs, report: JobReport, forecast: Forecast) -> JobRow:
        with self.database.write.begin() as session:
            if earlier := _earlier(session, submission):
                return earlier
            job = JobRow(
                id=f"job-{secrets.token_hex(5)}",
                owner=submission.owner,
                state="queued",
                spec=report.job,
                inputs=inputs,
                model_versions=local_model_versions(inputs),
                facts=report.facts,
                idempotency_key=submission.idempotency_key,
                fingerprint=submission.fingerprint,
                priority=submission.priority,
                place=session.scalars(select(func.coalesce(func.max(JobRow.place), 0))).one() + 1,
                trial=submission.trial,
                reuse=submission.reuse,
                stages=[_new_stage(index, stage) for index, stage in enumerate(forecast.stages)],
            )
            # Deleting takes the same lock, so what is here now stays until the job has ended.
            if lack := lacking(self.home, job):
                raise Conflict(f"Cannot queue the job: {lack}")
            session.add(job)
            session.flush()
            _record_status(session, job)
            session.add_all(
                EventRow(job_id=job.id, type="note", data={"level": "warning", "message": note})
                for note in report.notes
            )
            return job

    def earlier(self, submission: Submission) -> JobRow | None:
        """The job that this submission is a retry of."""
        with self.database.read() as session:
            return _earlier(session, submission)

    def get(self, job_id: str) -> JobRow:
        with self.database.read() as session:
            return get_job(session, job_id)

    def named(self, job_ids: Sequence[str]) -> list[JobRow]:
        """In that order, without those that there are not."""
        with self.database.read() as session:
            found = {job.id: job for job in session.scalars(select(JobRow).where(JobRow.id.in_(job_ids)))}
        return [found[job_id] for job_id in job_ids if job_id in found]

    def page(self, *, after: str, limit: int) -> list[JobRow]:
        """Newest first."""
        query = select(JobRow).order_by(JobRow.number.desc()).limit(limit)
        with self.database.read() as session:
            return list(
                session.scalars(query.where(JobRow.number < get_job(session, after).number) if after else query)
            )

    def on_card(self) -> list[str]:
        return self._ids(*ON_CARD)

    def waiting(self) -> list[str]:
        """In the order of submission."""
        return self._ids("queued")

    def waiting_rows(self) -> list[JobRow]:
        with self.database.read() as session:
            return list(session.scalars(select(JobRow).where(JobRow.state == "queued").order_by(JobRow.number)))

    def claim(self, job_id: str, card: str = LOCAL, turn_seconds: float = 0) -> JobRow | None:
        """Start this job, if it is still queued."""
        with self.database.write.begin() as session:
            job = session.scalar(select(JobRow).filter_by(id=job_id, state="queued"))
            if job:
                _apply(session, job, "start")
                job.card, job.turn_seconds = card, turn_seconds
            return job

    def hold(self, job_id: str, shortage: str | None) -> None:
        """Say why a queued job cannot start. Any change of its status forgets this."""
        with self.database.write.begin() as session:
            session.execute(update(JobRow).filter_by(id=job_id, state="queued").values(shortage=shortage))

    def apply(self, job_id: str, action: Action, *, error: str | None = None) -> JobRow:
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            if action == "resume" and job.state in ("failed", "cancelled") and job.current_stage:
                if lack := lacking(self.home, job):
                    raise Conflict(f"Cannot resume {job.id}: {lack}")
                job.current_stage.crashes = 0
            _apply(session, job, action, error)
            return job

    def ask_to_finish(self, job_id: str) -> JobRow:
        """A stopped job keeps the request for when it resumes, and then ends the stage at its checkpoint."""
        job = self.get(job_id)
        if (stage := job.current_stage) is None or not isinstance(job.spec.stages[stage.index], Training):
            raise Conflict(f"{job.id} is in no training stage, so there is none to finish early.")
        folder = self.home.stage(job.id, stage.name)
        # The step is recorded, or a crash before the next checkpoint would end the stage with less than it had learnt.
        if not (step := stage.step if job.state in ON_CARD else stage.saved_step):
            raise Conflict(f"Stage {stage.name} of {job.id} has no step to keep yet. Let it run first.")
        write_whole(folder.finish, str(step).encode(), publish)
        return job

    def cancel_all(self, job_ids: Iterable[str]) -> list[str]:
        """In one go, so that none starts as another ends. Returns those that had not ended."""
        with self.database.write.begin() as session:
            jobs = [job for job_id in dict.fromkeys(job_ids) if (job := get_job(session, job_id)).state not in ENDED]
            for job in jobs:
                _apply(session, job, "cancel")
            return [job.id for job in jobs]

    def unfinished(self, owner: str) -> list[str]:
        query = select(JobRow.id).where(JobRow.owner == owner, JobRow.state.not_in(ENDED)).order_by(JobRow.number)
        with self.database.read() as session:
            return list(session.scalars(query))

    def count_crash(self, job_id: str, index: int) -> int:
        """Returns how many there have been in a row."""
        with self.database.write.begin() as session:
            stage = session.get_one(StageRow, (job_id, index))
            stage.crashes += 1
            return stage.crashes

    def finish_stage(self, job_id: str, index: int, result: Result) -> JobRow:
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            finish(session, job, job.stages[index], result)
            return job

    def _ids(self, *states: State) -> list[str]:
        with self.database.read() as session:
            return list(session.scalars(select(JobRow.id).where(JobRow.state.in_(states)).order_by(JobRow.number)))


def get_job(session: Session, job_id: str) -> JobRow:
    job = session.scalars(_BY_ID, {"id": job_id}).unique().one_or_none()
    if job is None:
        raise NotFound(f"There is no job {job_id!r}. `onecard jobs` lists them.")
    return job


def finish(session: Session, job: JobRow, stage: StageRow, result: Result) -> None:
    """Record a stage's result. The last one ends the job."""
    if cut_short := result.metrics.get("finished_at_step"):
        stage.steps, stage.recipe = int(cut_short), None  # It cannot stand for the whole stage.
    stage.result, stage.step, stage.metrics = result, stage.steps, stage.metrics | result.metrics
    session.add(EventRow(job_id=job.id, type="finished", stage=stage.name, data={"metrics": stage.metrics}))
    if job.current_stage is None:
        _apply(session, job, "succeed")


def _earlier(session: Session, submission: Submission) -> JobRow | None:
    if submission.idempotency_key is None:
        return None
    job = session.scalar(select(JobRow).filter_by(owner=submission.owner, idempotency_key=submission.idempotency_key))
    if job and job.fingerprint != submission.fingerprint:
        raise Conflict(f"This Idempotency-Key was used for a different job, {job.id}. Use a new key.")
    return job


def _new_stage(index: int, stage: StageForecast) -> StageRow:
    return StageRow(
        index=index,
        name=stage.name,
        kind=stage.kind,
        steps=stage.steps,
        forecast_seconds=stage.seconds,
        forecast_disk_bytes=stage.disk_bytes,
    )


def _apply(session: Session, job: JobRow, action: Action, error: str | None = None) -> None:
    if job.state not in TRANSITIONS[action]:
        raise Conflict(f"Cannot {action} {job.id}: its state is '{job.state}'.")
    before, job.state = job.state, TRANSITIONS[action][job.state]
    if status_of(job.state) == status_of(before):
        return
    job.error, job.shortage, job.disk_bytes, job.card = error, None, None, None
    job.finished_at = time.time() if job.state in ENDED else None
    if job.state == "queued":
        job.queued_at = time.time()
    if job.state == "running":
        job.started_at = job.started_at or time.time()
    _record_status(session, job)


def _record_status(session: Session, job: JobRow) -> None:
    session.add(EventRow(job_id=job.id, type="status", data={"status": job.state, "error": job.error}))
