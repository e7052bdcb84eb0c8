"""Keeps a recent reading of each card, for the worker and for the API, also while the card is lost."""

import logging
import operator
import threading
import time

from onecard.store.card import LOCAL, CardReading, remember_cards, remembered_cards, write_reading
from onecard.store.home import Home
from onecard.worker.launcher import CardLost, Launcher, Rack

PROBE_SECONDS = 2
LOST_PROBES = 3
"""A lost card is tried this many times less often, as each try starts the driver anew."""
UNKNOWN = CardReading(
    device="cuda", name="unknown", budget_bytes=0, headroom_bytes=0, total_bytes=0, free_bytes=0, host_free_bytes=0
)

log = logging.getLogger(__name__)


class CardWatch:
    def __init__(self, card_id: str, launcher: Launcher, last: CardReading) -> None:
        self.id, self.launcher, self.last = card_id, launcher, last
        self._due_at = 0.0
        self._lock = threading.RLock()

    def recent(self) -> CardReading:
        with self._lock:
            return self.last if time.monotonic() < self._due_at else self.look()

    def look(self) -> CardReading:
        with self._lock:
            try:
                reading = self.launcher.probe().model_copy(update={"id": self.id})
            except CardLost as loss:
                reading = self.last.model_copy(update={"id": self.id, "lost": str(loss)})
            if self.last.answered and self.last.lost != reading.lost:
                name = "The card" if self.id == LOCAL else self.id
                log.warning(f"{name} is lost, and gets no job. {reading.lost}" if reading.lost else f"{name} is back.")
            self.last, self._due_at = reading, time.monotonic() + PROBE_SECONDS * (LOST_PROBES if reading.lost else 1)
            return reading


class RackWatch:
    def __init__(self, home: Home, rack: Rack) -> None:
        """Raises CardLost only if no card has ever been seen, as there is then nothing to plan jobs for."""
        self._home, self._rack = home, rack
        self._remembered = remembered_cards(home)
        self._published: list[CardReading] = []
        self.cards: dict[str, CardWatch] = {}
        """By id."""
        readings = self._read()
        if not any(reading.answered for reading in readings):
            raise CardLost("\n".join(dict.fromkeys(reading.lost or "" for reading in readings)))
        self.refresh()

    def refresh(self) -> None:
        readings = self._read()
        if len(readings) == len(self._published) and all(map(operator.is_, readings, self._published)):
            return
        lasting = {one.id: one for one in readings if one.answered and (one.device == "cuda" or one.id != LOCAL)}
        try:
            if any(_identity(one) != _identity(self._remembered.get(one.id)) for one in lasting.values()):
                remember_cards(self._home, lasting.values())
                self._remembered = lasting
            write_reading(self._home, *readings)
        except OSError as error:
            if not self._published:  # `serve` waits for the first one.
                raise
            log.warning("The card's reading cannot be written, so the API shows the last one: %s", error)
        self._published = readings

    def _read(self) -> list[CardReading]:
        for card_id, launcher in self._rack.launchers().items():
            if card_id not in self.cards:
                self.cards[card_id] = CardWatch(card_id, launcher, self._remembered.get(card_id, UNKNOWN))
        return [card.recent() for _, card in sorted(self.cards.items())]


def _identity(reading: CardReading | None) -> object:
    return reading and (reading.uuid, reading.budget_bytes)
