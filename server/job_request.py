"""A job as a request brings it, and where its names lead for the caller."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic_core import from_json

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import Inputs
from onecard.pipeline.spec import Job, parse_job
from onecard.server.context import Service
from onecard.server.models import resolve_model
from onecard.server.planning import Planning, card_with
from onecard.store.card import read_reading
from onecard.store.errors import NotFound
from onecard.store.tables import UserRow

JOB_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}}


async def _job_in_body(request: Request) -> Job:
    """Parsed here and not by FastAPI, so that mistakes are worded as they are everywhere else."""
    try:
        given = from_json(await request.body())
    except ValueError as error:
        raise JobError(f"The body is not JSON: {error}. To send a YAML file, use `onecard submit`.") from None
    return parse_job(given)


GivenJob = Annotated[Job, Depends(_job_in_body)]


def planning_for(service: Service, caller: UserRow, job: Job, memory: int | None = None) -> Planning:
    store = service.store
    try:
        datasets = [store.datasets.get(caller, name) for name in job.dataset_names()]
    except NotFound as error:
        raise JobError(str(error)) from None
    card = card_with(memory, read_reading(store.home))
    return Planning(
        job=job,
        inputs=Inputs(
            datasets={row.id: store.datasets.file(row) for row in datasets},
            models={name: resolve_model(name, service.model_folders) for name in job.model_names()},
        ),
        rows={row.id: row.report.rows for row in datasets},
        card=card,
        cache=store.cache,
        pace=store.paces.of(card.name),
    )
