"""The steps of a job that another can evaluate, merge or continue."""

from fastapi import APIRouter

from onecard.server.context import ReadableJob, TheService
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page
from onecard.server.usable import CheckpointView, usable_checkpoints

router = APIRouter(prefix="/v1/jobs/{job_id}/checkpoints")


@router.get("")
def list_checkpoints(
    job: ReadableJob, service: TheService, after: str = "", limit: Limit = DEFAULT_LIMIT
) -> Page[CheckpointView]:
    """In the order of their making. `after` is the `id` of one."""
    found = (each.view for stage in job.stages for each in usable_checkpoints(service.store.home, job, stage))
    return Page.of((view for view in found if view.id > after), limit)
