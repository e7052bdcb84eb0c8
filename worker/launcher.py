"""All that the worker needs from the place where stages run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import Failed, Result, StageFolder
from onecard.store.card import CardReading, Holder


class CardLost(JobError):
    """The card cannot be used now, whatever the job."""


@dataclass(frozen=True)
class Stopped:
    """The stage was told to stop, or gave way, before it had finished. Starting it again resumes it."""


Outcome = Result | Failed | Stopped


class StageRun(Protocol):
    def poll(self) -> Outcome | None:
        """None while the stage runs. Once there is an outcome, the card is free."""

    def holder(self) -> Holder:
        """Its process, and the host memory that will be free once it has ended."""

    def stop(self) -> None:
        """Ask the stage to save a checkpoint and exit. Asking again changes nothing."""

    def kill(self) -> None:
        """End the stage now, with all that it started."""


class Launcher(Protocol):
    """Of one card."""

    def probe(self) -> CardReading:
        """Raises CardLost."""

    def host_holders(self) -> list[Holder]:
        """What holds the host's memory. Too slow to be part of every probe."""

    def start(self, folder: StageFolder) -> StageRun:
        """Run the order in this folder. Raises CardLost."""


class Rack(Protocol):
    """The cards that a worker has."""

    def launchers(self) -> Mapping[str, Launcher]:
        """By the card's id. One may be added, and none goes: it is lost."""

    def fence(self, folder: StageFolder) -> bool:
        """Shut out whatever is still at work in this folder, whoever started it. True once nothing can write there."""
