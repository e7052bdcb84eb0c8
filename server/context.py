"""What routes ask for by type: the service, the caller, and a job that is the caller's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, cast

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request

from onecard.store.store import Store
from onecard.store.tables import JobRow, UserRow

CHECKS_AT_ONCE = 2


@dataclass(frozen=True)
class Service:
    store: Store
    model_folders: list[Path]
    check_slots: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(CHECKS_AT_ONCE))
    """Checks wait for threads of their own, so that a burst of them cannot hold up other requests."""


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
        raise HTTPException(403, f"{job.id} belongs to {job.owner}. Only they and admins can change it or look inside.")
    return job


OwnJob = Annotated[JobRow, Depends(_own_job)]
