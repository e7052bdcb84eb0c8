"""What the worker and its programs on a node leave for each other, on the file system that they share.

Each program has a folder with an order in it, keeps a report there fresh, and ends when the folder goes. So a running
stage is followed and steered even while Ray cannot be reached.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import Field

from onecard.pipeline.protocol import Failed
from onecard.pipeline.record import Record
from onecard.store.card import CardReading, Holder, Limits
from onecard.store.drafts import write_whole

BEAT_SECONDS = 0.5

R = TypeVar("R", bound=Record)


class GaugeOrder(Record):
    release: str
    limits: Limits
    cards: int
    on_gpus: bool
    witness: Path
    """A new file among the datasets."""


class StageOrder(Record):
    program: list[str]
    folder: Path
    reads: list[Path]
    gpu_uuid: str
    threads: int


class Report(Record):
    time: float = Field(default_factory=time.time)
    """By the node's clock, so it only tells that this is a new one."""


class GaugeReport(Report):
    cards: list[CardReading | str]
    """A reading, or why the card is lost."""
    host_holders: list[Holder]
    after: list[str]
    """The runs that had ended before the cards were read."""


class StageReport(Report):
    holder: Holder


class Ending(Record):
    """No process of the stage is left."""

    failure: Failed | None


@dataclass(frozen=True)
class Desk:
    """One program's folder. A stage's is in that of its node's gauge."""

    path: Path

    @property
    def order(self) -> Path:
        return self.path / "order.json"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def ending(self) -> Path:
        return self.path / "ending.json"

    @property
    def go(self) -> Path:
        """It is renamed to `stop` for a checkpoint and an exit, and removed for a kill. A full disk allows both."""
        return self.path / "go"

    @property
    def stop(self) -> Path:
        return self.path / "stop"

    def open(self, order: Record) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write(self.order, order)
        self.go.touch()

    def ended_runs(self) -> list[str]:
        return [run.name for run in self.path.glob("*") if Desk(run).ending.exists()]


def write(file: Path, record: Record) -> None:
    write_whole(file, record.model_dump_json().encode())


def read(file: Path, kind: type[R]) -> R | None:
    with suppress(OSError):  # On NFS, a file that has just been replaced may be stale.
        return kind.model_validate_json(file.read_bytes())
    return None


class Pulse(Generic[R]):
    """A program's latest report, and how long there has been no new one."""

    def __init__(self, desk: Desk, kind: type[R]) -> None:
        self._desk, self._kind = desk, kind
        self._latest: R | None = None
        self._heard_at = time.monotonic()

    def latest(self) -> R | None:
        if (report := read(self._desk.report, self._kind)) and report != self._latest:
            self._latest, self._heard_at = report, time.monotonic()
        return self._latest

    def silence(self) -> float:
        self.latest()
        return time.monotonic() - self._heard_at
