"""The worker's latest look at the card. It is worthless after a restart, so it is a file and not a row."""

from onecard.pipeline.protocol import Card, Record
from onecard.store.home import Home


class Holder(Record):
    pid: int
    bytes: int | None
    """Some drivers, such as WSL2's, do not say."""


class CardReading(Card):
    total_bytes: int
    free_bytes: int
    processes: tuple[Holder, ...] = ()


def write_reading(home: Home, reading: CardReading) -> None:
    draft = home.card.with_suffix(".partial")
    draft.write_text(reading.model_dump_json(), encoding="utf-8")
    draft.replace(home.card)


def read_reading(home: Home) -> CardReading:
    return CardReading.model_validate_json(home.card.read_bytes())
