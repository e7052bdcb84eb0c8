"""A job's metrics in the formats that other tools read, made a batch of steps at a time."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from onecard.server.zipping import Member
from onecard.store.history import History, Step
from onecard.store.tables import JobRow, StageRow


def csv_parts(history: History, job: JobRow) -> Iterator[str]:
    names = {name for stage in job.stages for name in (*history.metric_names(stage), *stage.metrics)}
    columns = ["stage", "step", "time", *sorted(names)]
    yield _csv_lines([columns])
    for stage in job.stages:
        for batch in _steps(history, job, stage):
            rows = (step.metrics | {"stage": stage.name, "step": step.step, "time": step.time} for step in batch)
            yield _csv_lines([[row.get(column) for column in columns] for row in rows])


def tensorboard_files(history: History, job: JobRow) -> Iterator[Member]:
    """A file's name stays the same, so that a later export replaces an earlier one."""
    for stage in job.stages:
        if stage.step or stage.metrics:
            yield f"{stage.name}/events.out.tfevents.{job.created_at:.0f}.{job.id}", _event_parts(history, job, stage)


def _steps(history: History, job: JobRow, stage: StageRow) -> Iterator[list[Step]]:
    """What only the stage's result has, such as an evaluation's verdict, goes with its last step."""
    result = stage.result.metrics if stage.result else {}
    last = Step(stage.step, job.finished_at or job.created_at, {})
    for batch in history.steps(stage):
        if result and batch and batch[-1].step == stage.step:
            last = batch.pop()
        yield batch
    if result:
        yield [replace(last, metrics=result | last.metrics)]


def _csv_lines(rows: list[list[str]] | list[list[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _event_parts(history: History, job: JobRow, stage: StageRow) -> Iterator[bytes]:
    yield _records([Event(wall_time=job.created_at, file_version="brain.Event:2")])
    for batch in _steps(history, job, stage):
        yield _records([_event(step) for step in batch])


def _event(step: Step) -> Event:
    scalars = [{"tag": name, "simple_value": value} for name, value in step.metrics.items()]
    return Event(wall_time=step.time, step=step.step, summary={"value": scalars})


def _records(events: list[Event]) -> bytes:
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()
