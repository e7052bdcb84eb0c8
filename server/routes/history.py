"""What a job has done so far: events, metrics, curves, samples and logs."""

import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Annotated, get_args

import anyio
from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from onecard.server.context import ReadableJob, TheService, stage_named
from onecard.server.pages import DEFAULT_LIMIT, MAX_LIMIT, Limit, Page
from onecard.server.sign_in import sender_of
from onecard.store.curves import Curve, width_for
from onecard.store.errors import NotFound
from onecard.store.history import EventType
from onecard.store.logs import LogLine, read_log
from onecard.store.states import ENDED

router = APIRouter(prefix="/v1/jobs/{job_id}")

POLL_SECONDS = 0.25
KEEP_ALIVE_SECONDS = 15
LARGEST_ID = 2**63 - 1
ALL_BUT_SAMPLES = set(get_args(EventType)) - {"sample"}

StepNumber = Annotated[int, Field(ge=1, le=LARGEST_ID)]
MetricName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,64}$")]


class EventView(BaseModel):
    """Each type adds fields of its own."""

    model_config = ConfigDict(extra="allow")

    id: int
    time: float
    type: str
    stage: str | None
    step: int | None


class Curves(BaseModel):
    width: int
    curves: dict[str, Curve]


@dataclass
class Cursor:
    """A place in one job's history, as the request gives it."""

    service: TheService
    request: Request
    job: ReadableJob
    stage: str | None = None
    step: Annotated[int | None, Query(ge=0, le=LARGEST_ID)] = None
    after: Annotated[int, Query(ge=0, le=LARGEST_ID)] = 0
    limit: Limit = DEFAULT_LIMIT

    def __post_init__(self) -> None:
        if self.stage is not None:
            stage_named(self.job, self.stage)

    def page(self, types: Collection[EventType]) -> Page[EventView]:
        history = self.service.store.history
        rows = history.page(
            self.job.id, types, stage=self.stage, step=self.step, after=self.after, limit=self.limit + 1
        )
        views = (
            EventView(id=row.id, time=row.time, type=row.type, stage=row.stage, step=row.step, **row.data)
            for row in rows
        )
        return Page.of(views, self.limit)

    async def follow(self, types: Collection[EventType]) -> AsyncIterator[str]:
        """Server-sent events, until the job has ended or the caller may no longer read it."""
        self.limit = MAX_LIMIT
        kept_alive_at = time.monotonic()
        while True:
            # The state is read first: a job that had ended by then has all its events in the table.
            try:
                job = await run_in_threadpool(self.service.store.jobs.get, self.job.id)
            except NotFound:
                return  # It has ended, and been deleted.
            page = await run_in_threadpool(self.page, types)
            if not await run_in_threadpool(self._may_still_read):
                return
            for event in page.data:
                yield f"id: {event.id}\ndata: {event.model_dump_json()}\n\n"
                self.after = event.id
            if page.has_more:
                continue
            if job.state in ENDED:
                return
            if time.monotonic() - kept_alive_at > KEEP_ALIVE_SECONDS:
                yield ": keep-alive\n\n"
                kept_alive_at = time.monotonic()
            await anyio.sleep(POLL_SECONDS)

    def _may_still_read(self) -> bool:
        """Asked after a page is read, so that it holds nothing from after the answer changed."""
        store = self.service.store
        caller = sender_of(self.request, store.users)
        return caller is not None and store.readers.include(self.job.id, caller)


@router.get("/events", response_model=Page[EventView], responses={200: {"content": {"text/event-stream": {}}}})
def list_events(
    cursor: Annotated[Cursor, Depends()],
    types: Annotated[list[EventType] | None, Query(alias="type")] = None,
    accept: Annotated[str, Header()] = "",
    last_event_id: Annotated[int, Header(ge=0, le=LARGEST_ID)] = 0,
) -> Page[EventView] | StreamingResponse:
    """A list, or with `Accept: text/event-stream` a live stream."""
    if "text/event-stream" not in accept:
        return cursor.page(types or ALL_BUT_SAMPLES)
    cursor.after = last_event_id or cursor.after
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        cursor.follow(types or ALL_BUT_SAMPLES), headers=unbuffered, media_type="text/event-stream"
    )


@router.get("/metrics")
def list_metrics(cursor: Annotated[Cursor, Depends()]) -> Page[EventView]:
    return cursor.page(["step"])


@router.get("/curves")
def get_curves(
    job: ReadableJob,
    service: TheService,
    stage: str,
    metrics: Annotated[list[MetricName], Query(alias="metric", max_length=64)],
    first_step: StepNumber = 1,
    last_step: StepNumber = LARGEST_ID,
    width: Annotated[StepNumber, Query(description="The fewest steps that a point may stand for.")] = 1,
) -> Curves:
    row, names = stage_named(job, stage), sorted(set(metrics))
    last = min(last_step, row.step)
    width = max(width, width_for(last - first_step + 1))
    return Curves(
        width=width, curves=service.store.history.curves(row, names, first=first_step, last=last, width=width)
    )


@router.get("/samples")
def list_samples(cursor: Annotated[Cursor, Depends()]) -> Page[EventView]:
    return cursor.page(["sample"])


@router.get("/logs")
def list_log_lines(
    job: ReadableJob,
    service: TheService,
    after: Annotated[str, Query(pattern=r"^[0-9]{1,2}-[0-9]{1,12}$")] = "0-0",
    limit: Limit = DEFAULT_LIMIT,
) -> Page[LogLine]:
    return Page.of(read_log(service.store.home, job, after=after), limit)
