"""The server itself, and its card."""

from fastapi import APIRouter

from onecard.server.context import TheService
from onecard.store.card import CardReading, read_reading

router = APIRouter()


class GpuView(CardReading):
    job: str | None


@router.get("/healthz")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/v1/gpu")
def get_gpu(service: TheService) -> GpuView:
    return GpuView(job=next(iter(service.store.jobs.on_card()), None), **dict(read_reading(service.store.home)))
