"""Submitting, listing and steering jobs."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Header, Query, Response

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.forecast import forecast
from onecard.pipeline.spec import Job
from onecard.pipeline.trial import as_trial
from onecard.server.context import Caller, OwnJob, Service, TheService
from onecard.server.job_request import JOB_BODY, GivenJob, planning_for
from onecard.server.job_view import JobView, Viewer
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page
from onecard.server.routes.queue import MOST_PRIORITY, require_right_to
from onecard.store.jobs import Submission
from onecard.store.states import Action
from onecard.store.tables import JobRow, UserRow

router = APIRouter(prefix="/v1/jobs")


@router.post("", status_code=201, openapi_extra=JOB_BODY)
async def submit_job(
    job: GivenJob,
    service: TheService,
    caller: Caller,
    response: Response,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    trial: Annotated[bool, Query(description="Run only a few steps of every stage.")] = False,
    reuse: Annotated[bool, Query(description="Take unchanged stages from earlier jobs.")] = True,
    priority: Annotated[int, Query(ge=-MOST_PRIORITY, le=MOST_PRIORITY)] = 0,
) -> JobView:
    require_right_to(caller, priority, over=0)
    submission = Submission(
        owner=caller.name, job=job, idempotency_key=idempotency_key, trial=trial, reuse=reuse, priority=priority
    )
    row = await service.checks.run(caller, _admit, service, caller, submission)
    response.headers["Location"] = f"{router.prefix}/{row.id}"
    return await to_thread.run_sync(_view, service, caller, row)


@router.get("")
def list_jobs(service: TheService, caller: Caller, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[JobView]:
    rows = service.store.jobs.page(after=after, limit=limit + 1)
    return Page.of(map(Viewer(service.store, caller).view, rows), limit)


@router.get("/{job_id}")
def get_job(job_id: str, service: TheService, caller: Caller) -> JobView:
    return _view(service, caller, service.store.jobs.get(job_id))


@router.post("/{job_id}/cancel")
def cancel_job(job: OwnJob, service: TheService, caller: Caller) -> JobView:
    return _steer(service, caller, job, "cancel")


@router.post("/{job_id}/pause")
def pause_job(job: OwnJob, service: TheService, caller: Caller) -> JobView:
    return _steer(service, caller, job, "pause")


@router.post("/{job_id}/resume")
def resume_job(job: OwnJob, service: TheService, caller: Caller) -> JobView:
    return _steer(service, caller, job, "resume")


@router.post("/{job_id}/finish")
def finish_stage_early(job: OwnJob, service: TheService, caller: Caller) -> JobView:
    return _view(service, caller, service.store.jobs.ask_to_finish(job.id))


def _admit(service: Service, caller: UserRow, submission: Submission) -> JobRow:
    if earlier := service.store.jobs.earlier(submission):
        return earlier
    service.store.quotas.require_room(caller.name, jobs=1)
    planning = planning_for(service, caller, submission.job)
    if not submission.trial:
        _refuse_trials(service, submission.job)
    report, answer = planning.accept()
    if submission.trial:
        report = as_trial(report)
        answer = forecast(report.job, report.facts, planning.card, planning.pace)
    job = service.store.jobs.add(submission, planning.inputs, report, answer)
    return service.store.reuse.take(job.id, "queued")


def _refuse_trials(service: Service, job: Job) -> None:
    earlier = service.store.jobs.named([one.job for one, _ in job.earlier().values()])
    if trial := next((each for each in earlier if each.trial), None):
        raise JobError(f"{trial.id} is a trial, and has learnt next to nothing. Only another trial can build on it.")


def _steer(service: Service, caller: UserRow, job: JobRow, action: Action) -> JobView:
    return _view(service, caller, service.store.jobs.apply(job.id, action))


def _view(service: Service, caller: UserRow, job: JobRow) -> JobView:
    return Viewer(service.store, caller).view(job)
