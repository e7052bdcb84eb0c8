"""The tables. Each change here needs a migration; a test compares the two."""

import time
from typing import Any, ClassVar

from pydantic import TypeAdapter
from sqlalchemy import JSON, Dialect, Double, ForeignKey, Index, MetaData, String, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from onecard.pipeline.checks import DatasetReport
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.memory.facts import Facts
from onecard.pipeline.protocol import SPEC_VERSION, Metrics, Result
from onecard.pipeline.spec import Job
from onecard.store.states import State
from onecard.store.versions import Versions

EVERYONE = "*"
"""Among a job's readers. No user can have this name."""


class Document(TypeDecorator[object]):
    """A typed record, kept as JSON."""

    impl = String
    cache_ok = True

    def __init__(self, model: type[object]) -> None:
        super().__init__()
        self.model = model
        self._adapter = TypeAdapter(model)

    def process_bind_param(self, value: object, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> object:
        return None if value is None else self._adapter.validate_json(value)


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {float: Double}
    # A migration can only alter a constraint that has a name.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        }
    )


class HomeRow(Base):
    """The only row says where the home was when the paths in its jobs were written."""

    __tablename__ = "home"

    path: Mapped[str] = mapped_column(primary_key=True)


class UserRow(Base):
    __tablename__ = "users"

    name: Mapped[str] = mapped_column(primary_key=True)
    admin: Mapped[bool]
    token_hash: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float] = mapped_column(default=time.time)
    revoked_at: Mapped[float | None]
    max_jobs: Mapped[int | None]
    max_disk_bytes: Mapped[int | None]

    def may_use(self, row: "DatasetRow | JobRow") -> bool:
        return self.admin or row.owner == self.name

    def may_read(self, job: "JobRow") -> bool:
        return self.may_use(job) or self.name in job.readers or EVERYONE in job.readers


class SessionRow(Base):
    """A browser that has signed in. It ends with the token that it was opened with."""

    __tablename__ = "sessions"

    secret_hash: Mapped[str] = mapped_column(primary_key=True)
    token_hash: Mapped[str]
    expires_at: Mapped[float]


class DatasetRow(Base):
    __tablename__ = "datasets"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(ForeignKey("users.name"))
    name: Mapped[str]
    bytes: Mapped[int]
    columns: Mapped[dict[str, str]] = mapped_column(JSON)
    report: Mapped[DatasetReport] = mapped_column(Document(DatasetReport))
    created_at: Mapped[float] = mapped_column(default=time.time)


class StageRow(Base):
    __tablename__ = "stages"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    index: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    kind: Mapped[str]
    step: Mapped[int] = mapped_column(default=0)
    steps: Mapped[int]
    metrics: Mapped[Metrics] = mapped_column(JSON, default=dict)
    forecast_seconds: Mapped[float]
    """For the whole stage, as estimated at submission."""
    forecast_disk_bytes: Mapped[int]
    saved_step: Mapped[int] = mapped_column(default=0)
    """The furthest that a checkpoint has reached."""
    crashes: Mapped[int] = mapped_column(default=0)
    """Since `saved_step` last rose, or someone resumed the job."""
    card: Mapped[str | None]
    """The name of the model of card that last ran it."""
    resumed_after: Mapped[int] = mapped_column(default=0)
    """The step after which its latest process began."""
    planned_step_seconds: Mapped[float] = mapped_column(default=0)
    seconds_per_step: Mapped[float | None]
    """Of its latest steps."""
    pace: Mapped[float | None]
    """Its latest process's mean seconds a step, over the planned ones."""
    events_offset: Mapped[int] = mapped_column(default=0)
    """How many bytes of the stage's own event file are in the events table."""
    result: Mapped[Result | None] = mapped_column(Document(Result))
    recipe: Mapped[str | None] = mapped_column(index=True)
    """A digest of all that it is made from."""
    reused_from: Mapped[str | None]
    """The job that it was taken from, which may have been deleted since."""

    @property
    def seconds_left(self) -> float:
        if self.result:
            return 0
        if self.seconds_per_step is None:
            return self.forecast_seconds
        return (self.steps - self.step) * self.seconds_per_step


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("owner", "idempotency_key"), Index(None, "owner", "disk_bytes"))

    number: Mapped[int] = mapped_column(primary_key=True)
    """Rises with the time of submission."""
    id: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[str] = mapped_column(ForeignKey("users.name"))
    state: Mapped[State] = mapped_column(String, index=True)
    spec: Mapped[Job] = mapped_column(Document(Job))
    """Complete, so that a default that changes later cannot change it."""
    spec_version: Mapped[int] = mapped_column(default=SPEC_VERSION)
    inputs: Mapped[Inputs] = mapped_column(Document(Inputs))
    model_versions: Mapped[Versions] = mapped_column(Document(Versions))
    """Of its local models' files, at submission."""
    facts: Mapped[Facts] = mapped_column(Document(Facts))
    readers: Mapped[list[str]] = mapped_column(JSON, default=list)
    idempotency_key: Mapped[str | None]
    fingerprint: Mapped[str]
    """Of the job as it was submitted, to tell a retry from a reused key."""
    error: Mapped[str | None]
    shortage: Mapped[str | None]
    """What it waits for, other than its turn."""
    priority: Mapped[int] = mapped_column(default=0)
    place: Mapped[int] = mapped_column(default=0, index=True)
    """Orders one person's jobs."""
    queued_at: Mapped[float] = mapped_column(default=time.time)
    """When it last joined the queue."""
    seconds_run: Mapped[float] = mapped_column(default=0)
    card: Mapped[str | None]
    """The id of the one that it has now."""
    turn_seconds: Mapped[float] = mapped_column(default=0)
    """How much of its slice on that card has gone."""
    trial: Mapped[bool] = mapped_column(default=False)
    reuse: Mapped[bool] = mapped_column(default=True)
    """Whether it may take stages that earlier jobs have run."""
    created_at: Mapped[float] = mapped_column(default=time.time)
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    disk_bytes: Mapped[int | None]
    """Of its files, if they have been measured since it ended."""
    stages: Mapped[list[StageRow]] = relationship(order_by=StageRow.index, lazy="selectin")

    @property
    def current_stage(self) -> StageRow | None:
        return next((stage for stage in self.stages if stage.result is None), None)

    @property
    def seconds_left(self) -> float:
        return sum(stage.seconds_left for stage in self.stages)


class QueueRow(Base):
    """The only row holds what goes for the whole queue."""

    __tablename__ = "queue"

    id: Mapped[int] = mapped_column(primary_key=True)
    slice_seconds: Mapped[float]
    drained_by: Mapped[str | None]


class ShareRow(Base):
    """A person's `policy.Share`, without their reservations."""

    __tablename__ = "shares"

    owner: Mapped[str] = mapped_column(ForeignKey("users.name"), primary_key=True)
    seconds: Mapped[float]
    left_at: Mapped[float]
    turn_seconds: Mapped[float]


class ReservationRow(Base):
    """It is kept for a while after its end, as it still counts toward its owner's share."""

    __tablename__ = "reservations"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(ForeignKey("users.name"))
    card: Mapped[str]
    bytes: Mapped[int]
    part: Mapped[float]
    """Of the budget."""
    created_at: Mapped[float]
    ends_at: Mapped[float]
    spare_bytes: Mapped[int | None]
    """The most that other programs have left of a GPU since it was made."""
    ready: Mapped[bool] = mapped_column(default=False)
    """Whether jobs have left the memory."""


class EventRow(Base):
    """One line of a job's history. Step metrics and samples are events too."""

    __tablename__ = "events"
    # Ids are cursors, so one that was deleted must never be given out again.
    __table_args__ = (Index(None, "job_id", "stage", "step"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    time: Mapped[float] = mapped_column(default=time.time)
    type: Mapped[str]
    stage: Mapped[str | None]
    step: Mapped[int | None]
    data: Mapped[dict[str, Any]] = mapped_column(JSON)
