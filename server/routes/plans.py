"""Whether a job would fit, and how. Nothing is queued."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query
from pydantic import ByteSize, TypeAdapter

from onecard.pipeline.errors import JobError
from onecard.server.context import Caller, TheService
from onecard.server.job_request import JOB_BODY, GivenJob, planning_for
from onecard.server.planning import PlanView

router = APIRouter(prefix="/v1/plans")

_SIZE = TypeAdapter(ByteSize)


@router.post("", openapi_extra=JOB_BODY)
async def plan_job(
    job: GivenJob,
    service: TheService,
    caller: Caller,
    memory: Annotated[str | None, Query(max_length=24, description="Bytes, or a size such as 8GiB.")] = None,
) -> PlanView:
    planning = await to_thread.run_sync(planning_for, service, caller, job, None if memory is None else _size(memory))
    # Only a plan that needs a check waits behind other checks.
    shapes = await to_thread.run_sync(planning.known_shapes)
    shapes = shapes or await to_thread.run_sync(planning.read_shapes, limiter=service.check_slots)
    return await to_thread.run_sync(planning.plan, shapes)


def _size(text: str) -> int:
    try:
        size = int(_SIZE.validate_python(text))
    except ValueError:
        size = 0
    if size <= 0:
        raise JobError(f"memory is {text!r}, which is not a size. Give bytes, or write it like 8GiB.")
    return size
