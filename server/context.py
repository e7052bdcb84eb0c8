"""What routes ask for by type: the service, the caller, and a job that the caller may change or read."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, cast

from fastapi import Depends, HTTPException, Request

from onecard.pipeline.errors import JobError
from onecard.server.models import Places
from onecard.server.pins import Pin
from onecard.server.slots import Slots
from onecard.store.store import Store
from onecard.store.tables import JobRow, StageRow, UserRow


@dataclass(frozen=True)
class Service:
    store: Store
    model_folders: list[Path]
    checks: Slots = field(default_factory=Slots)
    imports: Slots = field(default_factory=Slots)
    """An import may wait long for the network, and must not hold up the checks of other requests."""

    def places(self, pin: Pin) -> Places:
        return Places(folders=self.model_folders, pin=partial(pin, self.store.cache), private=self.store.home.jobs)


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def _caller(request: Request) -> UserRow:
    return cast(UserRow, request.state.user)


TheService = Annotated[Service, Depends(_service)]
Caller = Annotated[UserRow, Depends(_caller)]


async def require_admin(caller: Caller) -> None:
    if not caller.admin:
        raise HTTPException(403, "Only an admin can do this. Ask one.")


def _own_job(job_id: str, service: TheService, caller: Caller) -> JobRow:
    job = service.store.jobs.get(job_id)
    if not caller.may_use(job):
        raise HTTPException(403, f"{job.id} belongs to {job.owner}. Only they and admins can do this.")
    return job


def _readable_job(job_id: str, service: TheService, caller: Caller) -> JobRow:
    job = service.store.jobs.get(job_id)
    if not caller.may_read(job):
        raise HTTPException(403, f"{job.id} belongs to {job.owner}. Ask them to run `onecard share {job.id}` for you.")
    return job


def stage_named(job: JobRow, name: str) -> StageRow:
    stages = {stage.name: stage for stage in job.stages}
    if name not in stages:
        raise JobError(f"{job.id} has no stage {name[:100]!r}. Use one of: {', '.join(stages)}.")
    return stages[name]


OwnJob = Annotated[JobRow, Depends(_own_job)]
ReadableJob = Annotated[JobRow, Depends(_readable_job)]
