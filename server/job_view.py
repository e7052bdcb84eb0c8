"""A job as the API shows it."""

from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from onecard.pipeline.lineage import output_path
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Job
from onecard.store.outlook import Outlook, Prospect
from onecard.store.states import ENDED, Status, status_of
from onecard.store.store import Store
from onecard.store.tables import JobRow, StageRow, UserRow


class StageView(BaseModel):
    name: str
    kind: str
    output: str
    status: Status
    step: int
    steps: int
    crashes: int
    metrics: Metrics
    eta_seconds: float
    reused_from: str | None


class JobView(BaseModel):
    id: str
    name: str | None
    owner: str
    model: str
    status: Status
    stopping: bool
    card: str | None
    stages: list[StageView]
    trial: bool
    priority: int
    queue_position: int | None
    estimated_start_at: float | None
    waiting_for: str | None
    eta_seconds: float | None
    error: str | None
    spec: Job | None
    spec_version: int
    folder: str | None
    created_at: float
    started_at: float | None
    finished_at: float | None


@dataclass(frozen=True)
class Viewer:
    """Shows jobs to one person, against one look at the queue."""

    store: Store
    user: UserRow

    @cached_property
    def outlook(self) -> Outlook:
        return self.store.outlooks.now()

    def view(self, job: JobRow) -> JobView:
        status = status_of(job.state)
        stages = [_stage_view(job, stage) for stage in job.stages]
        prospect = self._prospect(job)
        own = self.user.may_read(job)
        return JobView(
            id=job.id,
            name=job.spec.name,
            owner=job.owner,
            model=job.spec.model,
            status=status,
            stopping=status != job.state,
            card=job.card,
            stages=stages,
            trial=job.trial,
            priority=job.priority,
            queue_position=prospect.place if prospect else None,
            estimated_start_at=prospect.start_at if prospect else None,
            waiting_for=self._reason(job, prospect.place) if prospect else None,
            eta_seconds=None if status in ENDED else job.seconds_left,
            # An error can quote the job's data.
            error=job.error if own else None,
            spec=job.spec if own else None,
            spec_version=job.spec_version,
            folder=str(self.store.home.job(job.id)) if self.user.admin else None,
            created_at=job.created_at,
            started_at=job.started_at,
            finished_at=job.finished_at,
        )

    def _prospect(self, job: JobRow) -> Prospect | None:
        if job.state != "queued":
            return None
        # The worker may have taken it since the row was read.
        return self.outlook.waiting.get(job.id, Prospect(1, None))

    def _reason(self, job: JobRow, place: int) -> str:
        if admin := self.outlook.drained_by:
            return f"the card, which {admin} has drained"
        running = [other for other in self.outlook.running if other != job.id]
        reasons = [f"{other} to leave the card" for other in running]
        if len(running) > 1:
            reasons = [f"one of {len(running)} running jobs to leave its card"]
        if place > 1:
            reasons.append(f"{place - 1} ahead in the queue")
        return job.shortage or ", and ".join(reasons) or "the worker to start it"


def _stage_view(job: JobRow, stage: StageRow) -> StageView:
    return StageView(
        name=stage.name,
        kind=stage.kind,
        output=output_path(job.spec, stage.index),
        status=_stage_status(job, stage),
        step=stage.step,
        steps=stage.steps,
        crashes=stage.crashes,
        metrics=stage.metrics,
        eta_seconds=stage.seconds_left,
        reused_from=stage.reused_from,
    )


def _stage_status(job: JobRow, stage: StageRow) -> Status:
    if stage.result:
        return "succeeded"
    if stage is job.current_stage:
        return status_of(job.state)
    return "cancelled" if job.state in ENDED else "queued"
