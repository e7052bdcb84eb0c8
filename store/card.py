"""The worker's latest look at each card. It changes every few seconds, so it is a file and not a row."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter

from onecard.pipeline.memory.footprint import GIB
from onecard.pipeline.protocol import Card, publish
from onecard.pipeline.record import Record
from onecard.store.drafts import write_whole
from onecard.store.errors import NotFound
from onecard.store.home import Home

HOLDERS_NAMED = 3
LOCAL = "local"
"""The id of the server's own card."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the admin allows, in bytes. None leaves it to the device."""

    memory: int | None = None
    headroom: int | None = None


class Holder(Record):
    pid: int
    name: str | None
    """None for a process outside this container."""
    bytes: int | None
    """Some drivers, such as WSL2's, do not say."""

    def __str__(self) -> str:
        size = "" if self.bytes is None else f", {self.bytes / GIB:.1f} GiB"
        return f"{self.name or 'a process'} (pid {self.pid}{size})"


class CardReading(Card):
    """Its budget and `host_bytes` are those of a quiet machine, so what runs now never gets a job refused."""

    id: str = LOCAL
    headroom_bytes: int
    total_bytes: int
    free_bytes: int
    host_free_bytes: int
    processes: tuple[Holder, ...] = ()
    uuid: str = ""
    """Of a GPU."""
    lost: str | None = None
    """Why the card cannot be used now. The rest is then from an earlier look."""

    @property
    def spare_bytes(self) -> int:
        return max(0, self.free_bytes - self.headroom_bytes)

    @property
    def answered(self) -> bool:
        """If it never has, nothing is known of it but why it is lost."""
        return self.total_bytes > 0


_READINGS = TypeAdapter(list[CardReading])


def held_by(holders: Iterable[Holder]) -> str:
    largest = sorted(holders, key=lambda holder: -(holder.bytes or 0))[:HOLDERS_NAMED]
    return (
        f"Most is held by {', '.join(map(str, largest))}" if largest else "The driver does not say what holds the rest"
    )


def write_reading(home: Home, *readings: CardReading) -> None:
    write_whole(home.card, _READINGS.dump_json(list(readings)))


def read_readings(home: Home) -> list[CardReading]:
    """In the order of their ids."""
    return _READINGS.validate_json(home.card.read_bytes())


def answered_cards(home: Home) -> list[CardReading]:
    """Those that a job can be planned for."""
    return [card for card in read_readings(home) if card.answered]


def read_reading(home: Home, card: str | None = None) -> CardReading:
    """Of that card, or else of the first that has answered."""
    readings = read_readings(home)
    if found := next((one for one in readings if (one.answered if card is None else one.id == card)), None):
        return found
    raise NotFound(f"There is no card {str(card)[:100]!r}. The cards are {', '.join(one.id for one in readings)}.")


def remember_cards(home: Home, readings: Iterable[CardReading]) -> None:
    write_whole(home.gpu, _READINGS.dump_json(list(readings)), publish)


def remembered_cards(home: Home) -> dict[str, CardReading]:
    return {one.id: one for one in _READINGS.validate_json(home.gpu.read_bytes())} if home.gpu.exists() else {}
