"""The server itself, and its cards."""

from collections.abc import Iterator

from fastapi import APIRouter

from onecard.server.context import TheService
from onecard.server.pages import DEFAULT_LIMIT, Limit, Page
from onecard.server.routes.reservations import ReservationView
from onecard.store.card import CardReading, read_reading, read_readings
from onecard.store.store import Store

router = APIRouter()


class GpuView(CardReading):
    job: str | None
    drained_by: str | None
    reservations: list[ReservationView]


@router.get("/healthz")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/v1/gpu")
def get_gpu(service: TheService, card: str | None = None) -> GpuView:
    """Of several cards, the one that is named, or else the first."""
    return next(_views(service.store, [read_reading(service.store.home, card)]))


@router.get("/v1/gpus")
def list_gpus(service: TheService, after: str = "", limit: Limit = DEFAULT_LIMIT) -> Page[GpuView]:
    return Page.of(
        _views(service.store, [card for card in read_readings(service.store.home) if card.id > after]), limit
    )


def _views(store: Store, readings: list[CardReading]) -> Iterator[GpuView]:
    jobs = {job.card: job.id for job in store.jobs.named(store.jobs.on_card())}
    drained_by, reservations = store.queue.drained_by(), store.reservations.active()
    for card in readings:
        own = [ReservationView.model_validate(row) for row in reservations if row.card == card.id]
        yield GpuView(job=jobs.get(card.id), drained_by=drained_by, reservations=own, **dict(card))
