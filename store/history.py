"""A job's events, step metrics and samples: copied from its stages' files, and read back in order."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, delete, func, select, true
from sqlalchemy.orm import Session

from onecard.pipeline.protocol import Checkpointed, Event, Metrics, Noted, Started, Stepped
from onecard.store.curves import Curve, thin
from onecard.store.database import Database
from onecard.store.home import Home
from onecard.store.tables import EventRow, StageRow

EventType = Literal["status", "started", "step", "sample", "checkpoint", "note", "failed", "finished"]

ETA_STEPS = 20
"""About how many of the latest steps the time per step is averaged over."""
STEPS_AT_ONCE = 1000


@dataclass(frozen=True)
class Step:
    step: int
    time: float
    metrics: Metrics


@dataclass(frozen=True)
class History:
    database: Database
    home: Home

    def ingest(self, job_id: str, index: int) -> None:
        """Copy a stage's new events. The offset is committed with the rows, so each arrives exactly once."""
        with self.database.write.begin() as session:
            stage = session.get_one(StageRow, (job_id, index))
            events, stage.events_offset = self.home.stage(job_id, stage.name).read_events(stage.events_offset)
            for event in events:
                _track(session, stage, event)
                session.add_all(_rows(stage, event))

    def note(self, job_id: str, index: int, note: Noted) -> None:
        with self.database.write.begin() as session:
            session.add_all(_rows(session.get_one(StageRow, (job_id, index)), note))

    def page(
        self,
        job_id: str,
        types: Collection[EventType],
        *,
        stage: str | None = None,
        step: int | None = None,
        after: int,
        limit: int,
    ) -> list[EventRow]:
        query = select(EventRow).where(EventRow.job_id == job_id, EventRow.type.in_(types), EventRow.id > after)
        if stage is not None:
            query = query.where(EventRow.stage == stage)
        if step is not None:
            query = query.where(EventRow.step == step)
        with self.database.read() as session:
            return list(session.scalars(query.order_by(EventRow.id).limit(limit)))

    def steps(self, stage: StageRow) -> Iterator[list[Step]]:
        """In batches, with no transaction open between them: a slow reader would keep the log from being folded in."""
        for first in range(1, stage.step + 1, STEPS_AT_ONCE):
            wanted = _steps_of(stage, first, min(first + STEPS_AT_ONCE - 1, stage.step))
            query = select(EventRow.step, EventRow.time, EventRow.data).where(wanted).order_by(EventRow.step)
            with self.database.read() as session:
                batch = [Step(step or 0, time, data["metrics"]) for step, time, data in session.execute(query)]
            yield batch

    def metric_names(self, stage: StageRow) -> set[str]:
        each = func.json_each(EventRow.data, "$.metrics").table_valued("key")
        query = select(each.c.key).select_from(EventRow).join(each, true()).where(_steps_of(stage, 1, stage.step))
        with self.database.read() as session:
            return set(session.scalars(query.distinct()))

    def curves(self, stage: StageRow, names: Sequence[str], *, first: int, last: int, width: int) -> dict[str, Curve]:
        values = (func.json_extract(EventRow.data, f"$.metrics.{name}") for name in names)
        query = select(EventRow.step, *values).where(_steps_of(stage, first, last)).order_by(EventRow.step)
        with self.database.read() as session:
            return thin(session.connection().execute(query).yield_per(STEPS_AT_ONCE), names, width)


def _steps_of(stage: StageRow, first: int, last: int) -> ColumnElement[bool]:
    of_stage = (EventRow.job_id == stage.job_id) & (EventRow.stage == stage.name)
    return of_stage & (EventRow.type == "step") & EventRow.step.between(first, last)


def _track(session: Session, stage: StageRow, event: Event) -> None:
    if isinstance(event, Started | Checkpointed) and event.step > stage.saved_step:
        stage.saved_step, stage.crashes = event.step, 0
    match event:
        case Started():
            stage.step, stage.steps = event.step, event.steps
            stage.resumed_after, stage.planned_step_seconds = event.step, event.planned_step_seconds
        case Stepped():
            stage.step, stage.metrics = event.step, event.metrics
            _time(stage, event.metrics["seconds"])
            # A resumed stage repeats the steps after its checkpoint, and only the repeat is in the weights.
            session.execute(
                delete(EventRow)
                .filter_by(job_id=stage.job_id, stage=stage.name)
                .where(EventRow.step >= event.step, EventRow.type.in_(("step", "sample")))
            )


def _time(stage: StageRow, seconds: float) -> None:
    # A process's first step warms up and captures graphs, so it only stands in until there is a second.
    timed = stage.step - stage.resumed_after - 1
    stage.seconds_per_step = _mean(stage.seconds_per_step, seconds, min(max(timed, 1), ETA_STEPS))
    if timed > 0 and stage.planned_step_seconds:
        stage.pace = _mean(stage.pace, seconds / stage.planned_step_seconds, timed)


def _mean(before: float | None, latest: float, count: int) -> float:
    return latest if before is None else before + (latest - before) / count


def _rows(stage: StageRow, event: Event) -> list[EventRow]:
    data = event.model_dump(exclude={"type", "time"})
    shared = {"job_id": stage.job_id, "stage": stage.name, "time": event.time, "step": data.pop("step", None)}
    samples = [EventRow(type="sample", data=sample, **shared) for sample in data.pop("samples", ())]
    return [EventRow(type=event.type, data=data, **shared), *samples]
