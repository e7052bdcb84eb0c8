"""A job as a request brings it, and where its names lead for the caller."""

from functools import partial
from typing import Annotated

from fastapi import Depends

from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import Job, parse_job
from onecard.server.bodies import JsonBody, described_as
from onecard.server.context import Service
from onecard.server.earlier import find_earlier
from onecard.server.locating import locate
from onecard.server.pins import Pin, fresh_pin
from onecard.server.planning import Planning, card_with
from onecard.store.card import answered_cards
from onecard.store.errors import NotFound
from onecard.store.tables import UserRow

JOB_BODY = described_as(Job.model_json_schema())


async def _job_in_body(given: JsonBody) -> Job:
    """Parsed here and not by FastAPI, so that mistakes are worded as they are everywhere else."""
    return parse_job(given)


GivenJob = Annotated[Job, Depends(_job_in_body)]


def planning_for(
    service: Service, caller: UserRow, job: Job, memory: int | None = None, pin: Pin = fresh_pin
) -> Planning:
    store = service.store
    try:
        datasets = [store.datasets.get(caller, name) for name in job.dataset_names()]
        files = {row.id: store.datasets.file(row) for row in datasets}
    except NotFound as error:
        raise JobError(str(error)) from None
    cards = answered_cards(store.home)
    return Planning(
        job=job,
        inputs=locate(job, service.places(pin), partial(find_earlier, store, caller), files, store.home),
        rows={row.id: row.report.rows_by_kind for row in datasets},
        cards=cards if memory is None else [card_with(memory, cards[0])],
        cache=store.cache,
        pace_of=store.paces.of,
    )
