"""A card, as turns on it are given out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from onecard.store.card import CardReading
from onecard.store.reservations import Reservations
from onecard.store.tables import JobRow
from onecard.worker.card_watch import CardWatch
from onecard.worker.room import Occupant, Room


@dataclass(eq=False)
class Tenancy:
    """A job's time on a card. Its runner sets `occupant`, and heeds `objection`."""

    job: JobRow
    charged_at: float
    occupant: Occupant | None = None
    objection: str | None = None
    """Why the job should give way, if it should. Follows the words "gave way"."""
    over: bool = False


class Seat:
    def __init__(self, card: CardWatch, reservations: Reservations) -> None:
        self.card = card
        self.host_holders = cache(card.launcher.host_holders)
        self.room = Room(reservations, self.host_holders)
        self.tenancy: Tenancy | None = None
        self.passed_over: dict[str, str] = {}
        """The jobs that a search has found no room for here so far, and what each waits for."""

    def when_empty(self) -> CardReading:
        if self.tenancy and (occupant := self.tenancy.occupant):
            return occupant.gone(self.card.recent())
        # An older reading may count the last stage's memory as taken.
        return reading if (reading := self.card.recent()).lost else self.card.look()

    def keep_reservations(self, when_empty: Callable[[], CardReading], *, reserved: bool) -> str | None:
        """Tell people whose memory is free. Returns why the running stage should start again, with less or more."""
        if self.tenancy and (occupant := self.tenancy.occupant):
            wanted = reserved or occupant.start.beside_reservations
            return self.room.objection(occupant, when_empty()) if wanted else None
        if reserved and not self.tenancy:
            self.room.settle(when_empty())
        return None
