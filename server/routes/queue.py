"""The queue in its order, and the ways to change that order."""

from typing import Annotated, Self

from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel, Field, model_validator

from onecard.pipeline.spec import Name, Settings
from onecard.server.bodies import JsonBody, described_as, parsed
from onecard.server.context import Caller, OwnJob, Service, TheService, require_admin
from onecard.server.job_view import JobView, Viewer
from onecard.server.pages import DEFAULT_LIMIT, MAX_LIMIT, Limit, Page
from onecard.store.errors import NotFound
from onecard.store.tables import UserRow

router = APIRouter(prefix="/v1")

MOST_PRIORITY = 100
JobIds = Annotated[list[Name], Field(max_length=MAX_LIMIT)]


class QueueView(Page[JobView]):
    drained_by: str | None
    slice_seconds: float
    recent_seconds: dict[str, float]
    """Of GPU time, by person."""


class NewPriority(Settings):
    priority: int = Field(ge=-MOST_PRIORITY, le=MOST_PRIORITY)


class NewOrder(Settings):
    jobs: JobIds = Field(min_length=1)


class Cancellation(Settings):
    jobs: JobIds = []
    all: bool = False
    """All of the caller's own, even if the caller is an admin."""

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if self.all == bool(self.jobs):
            raise ValueError("give either 'jobs' or 'all: true'.")
        return self


class Cancelled(BaseModel):
    cancelled: list[str]


@router.get("/queue")
def get_queue(service: TheService, caller: Caller, after: str = "", limit: Limit = DEFAULT_LIMIT) -> QueueView:
    """The running jobs, and then those that wait, in the order in which they are expected to start."""
    viewer, standing = Viewer(service.store, caller), service.store.queue.standing()
    ids = [*viewer.outlook.running, *viewer.outlook.waiting]
    if after and after not in ids:
        raise NotFound(f"{after!r} is not in the queue, or has left it. List it from the start.")
    ids = ids[ids.index(after) + 1 :] if after else ids
    return QueueView(
        data=list(map(viewer.view, service.store.jobs.named(ids[:limit]))),
        has_more=len(ids) > limit,
        drained_by=viewer.outlook.drained_by,
        slice_seconds=standing.slice_seconds,
        recent_seconds={owner: share.recent(standing.now) for owner, share in standing.shares.items()},
    )


@router.put("/jobs/{job_id}/priority", openapi_extra=described_as(NewPriority.model_json_schema()))
def set_priority(job: OwnJob, given: JsonBody, service: TheService, caller: Caller) -> JobView:
    priority = parsed(NewPriority, given).priority
    require_right_to(caller, priority, over=job.priority)
    job = service.store.queue.set_priority(job.id, priority)
    return Viewer(service.store, caller).view(job)


@router.post("/queue/order", status_code=204, openapi_extra=described_as(NewOrder.model_json_schema()))
def reorder(given: JsonBody, service: TheService, caller: Caller) -> None:
    service.store.queue.reorder(_own(service, caller, parsed(NewOrder, given).jobs))


@router.post("/queue/cancel", openapi_extra=described_as(Cancellation.model_json_schema()))
def cancel_jobs(given: JsonBody, service: TheService, caller: Caller) -> Cancelled:
    asked, jobs = parsed(Cancellation, given), service.store.jobs
    ids = jobs.unfinished(caller.name) if asked.all else _own(service, caller, asked.jobs)
    return Cancelled(cancelled=jobs.cancel_all(ids))


@router.put("/queue/drain", status_code=204, dependencies=[Depends(require_admin)])
def drain(service: TheService, caller: Caller) -> None:
    service.store.queue.drain(caller.name)


@router.delete("/queue/drain", status_code=204, dependencies=[Depends(require_admin)])
def undrain(service: TheService) -> None:
    service.store.queue.drain(None)


def require_right_to(caller: UserRow, priority: int, *, over: int) -> None:
    if priority > over and not caller.admin:
        raise HTTPException(403, f"Only an admin can raise a priority, and this one is {over}. Ask one.")


def _own(service: Service, caller: UserRow, ids: list[str]) -> list[str]:
    if other := next((job for job in service.store.jobs.named(ids) if not caller.may_use(job)), None):
        raise HTTPException(403, f"{other.id} belongs to {other.owner}, so nothing was changed. Leave it out.")
    return ids
