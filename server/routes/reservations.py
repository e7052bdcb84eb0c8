"""Setting memory aside for a program of one's own. `GET /v1/gpu` lists the reservations."""

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import Settings
from onecard.server.bodies import JsonBody, described_as, parsed
from onecard.server.context import Caller, TheService
from onecard.store.card import read_readings
from onecard.store.reservations import MOST_SECONDS

router = APIRouter(prefix="/v1/reservations")


class NewReservation(Settings):
    bytes: int = Field(ge=1, le=2**50)
    seconds: float = Field(ge=1, le=MOST_SECONDS)
    card: str | None = None
    """Needed only where there are several."""


class ReservationView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    owner: str
    card: str
    bytes: int
    ready: bool
    created_at: float
    ends_at: float


@router.post("", status_code=201, openapi_extra=described_as(NewReservation.model_json_schema()))
def reserve(given: JsonBody, service: TheService, caller: Caller) -> ReservationView:
    asked, cards = parsed(NewReservation, given), read_readings(service.store.home)
    if len(meant := [card for card in cards if asked.card in (None, card.id)]) != 1:
        raise JobError(f"Name one of these cards, as 'card': {', '.join(card.id for card in cards)}.")
    return ReservationView.model_validate(service.store.reservations.add(caller, asked.bytes, asked.seconds, *meant))


@router.delete("/{reservation_id}", status_code=204)
def release(reservation_id: str, service: TheService, caller: Caller) -> None:
    row = service.store.reservations.get(reservation_id)
    if not (caller.admin or row.owner == caller.name):
        raise HTTPException(403, f"{row.id} belongs to {row.owner}. Only they and admins can release it.")
    service.store.reservations.release(row.id)
