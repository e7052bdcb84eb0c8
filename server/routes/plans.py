"""Whether a job would fit, and how. Nothing is queued. And the plan of a job that has been."""

import re
from contextlib import suppress
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.forecast import StageForecast, forecast
from onecard.pipeline.protocol import Card
from onecard.server.context import Caller, ReadableJob, TheService, stage_named
from onecard.server.job_request import JOB_BODY, GivenJob, planning_for
from onecard.server.pins import NotPinned, known_pin, last_pin
from onecard.server.planning import PlanView
from onecard.store.card import answered_cards
from onecard.store.fit import card_to_settle_for, kind_of

router = APIRouter(prefix="/v1")

UNITS = {"": 1, "MB": 10**6, "GB": 10**9, "MIB": 2**20, "GIB": 2**30}
"""Bytes, and the command line's units. Neither side may import the other, so a test holds them together."""


class StagePlan(StageForecast):
    card: Card


@router.post("/plans", openapi_extra=JOB_BODY)
async def plan_job(
    job: GivenJob,
    service: TheService,
    caller: Caller,
    memory: Annotated[str | None, Query(max_length=24, description="Bytes, or a size such as 8GiB.")] = None,
    measure: Annotated[bool, Query(description="Tokenise the data of each stage that has no report yet.")] = False,
) -> PlanView:
    size = None if memory is None else parse_size(memory)

    def at_once() -> PlanView | None:
        with suppress(NotPinned):
            return planning_for(service, caller, job, size, known_pin).known_plan(measure=measure)
        return None

    def in_turn() -> PlanView:
        return planning_for(service, caller, job, size, last_pin).plan(measure=measure)

    # Only a plan that needs a check waits behind other checks.
    return await to_thread.run_sync(at_once) or await service.checks.run(caller, in_turn)


@router.get("/jobs/{job_id}/plan")
def get_plan(job: ReadableJob, service: TheService, stage: str) -> StagePlan:
    """For the card as that stage last got it, or else as it is now."""
    store, row = service.store, stage_named(job, stage)
    try:
        card = store.home.stage(job.id, row.name).read_order().card
    except FileNotFoundError:
        card = card_to_settle_for(job.spec, job.facts, list(map(kind_of, answered_cards(store.home))))
    whole = forecast(job.spec, job.facts, card, store.paces.of(card.name))
    return StagePlan(card=card, **dict(whole.stages[row.index]))


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})|(\d{1,9}(?:\.\d+)?) ?([MG]I?B)", text.strip().upper())
    size = round(float(match[1] or match[2]) * UNITS[match[3] or ""]) if match else 0
    if not size:
        raise JobError(f"memory is {text!r}, which is not a size. Give bytes, or write it like 11GiB, 12GB or 512MiB.")
    return size
