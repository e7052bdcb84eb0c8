"""Fetches the weights that queued jobs need, one model at a time, while other jobs have the card."""

import logging
import math
import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from onecard.pipeline.checks import Refusal
from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.messages import FetchWeights, Progress, Snapshot
from onecard.pipeline.hub.process import HubProcess
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.memory.footprint import GIB, MIB

CRASHES_FORGIVEN = 2
FAILURE_SECONDS = 60
"""How long a failure stands. Someone may have made room or accepted a model's terms since."""
POLL_SECONDS, TELL_SECONDS = 0.2, 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    message: str
    until: float


@dataclass(frozen=True)
class _Download:
    snapshot: Snapshot
    process: HubProcess
    crashes: int


class Downloads:
    def __init__(self) -> None:
        self._current: _Download | None = None
        self._failures: dict[Path, _Failure] = {}

    def want(self, inputs: Iterable[Inputs]) -> None:
        """What the queued jobs read, in their order. Call it often: it never waits, and nothing moves on without it."""
        if self._current and self._current.process.ended():
            self._review(self._current)
        wanted: list[Snapshot] = []
        for one in inputs:
            with suppress(OSError):  # `missing` raises it for that job alone.
                wanted += self._absent(one)
        # One that is under way is finished even if another has come before it, so that neither starves.
        if self._current and self._current.snapshot not in wanted:
            self.close()
        folders, now = {snapshot.folder for snapshot in wanted}, time.monotonic()
        self._failures = {key: one for key, one in self._failures.items() if key in folders and now < one.until}
        if not self._current and (first := next((one for one in wanted if one.folder not in self._failures), None)):
            self._start(first)

    def missing(self, inputs: Inputs) -> str | None:
        """Follows the words "waiting for". Raises JobError if a download has failed."""
        absent, current = self._absent(inputs), self._current
        for snapshot in absent:
            if failure := self._failures.get(snapshot.folder):
                raise JobError(failure.message)
        if not absent:
            return None
        if current and current.snapshot in absent:
            return _progress(current)
        return f"the download of {absent[0].pinned.repo}, which has not begun"

    def close(self) -> None:
        """What has arrived is kept, and the next download of that model carries on from it."""
        if current := self._current:
            self._current = None
            current.process.close()

    def _absent(self, inputs: Inputs) -> list[Snapshot]:
        coming = self._current and self._current.snapshot
        snapshots = (Snapshot(folder=Path(inputs.models[name]), pinned=pinned) for name, pinned in inputs.hub.items())
        return [snapshot for snapshot in snapshots if snapshot == coming or not snapshot.whole]

    def _start(self, snapshot: Snapshot, crashes: int = 0) -> None:
        log.info("Fetching %s at %s", snapshot.pinned.repo, snapshot.pinned.commit)
        try:
            self._current = _Download(snapshot, HubProcess(FetchWeights(snapshot=snapshot)), crashes)
        except OSError as error:
            self._fail(snapshot, f"The download of {snapshot.pinned.repo} could not be started: {error}.")

    def _review(self, ended: _Download) -> None:
        self.close()
        snapshot, said = ended.snapshot, ended.process.said
        if isinstance(said, Refusal):
            self._fail(snapshot, said.message)
        elif isinstance(said, Snapshot) and snapshot.whole:
            log.info("Fetched %s", snapshot.pinned.repo)
        elif ended.crashes < CRASHES_FORGIVEN:
            self._start(snapshot, ended.crashes + 1)
        else:
            self._fail(snapshot, f"The download of {snapshot.pinned.repo} keeps crashing. {ended.process.complaint}")

    def _fail(self, snapshot: Snapshot, message: str) -> None:
        log.warning("%s", message)
        self._failures[snapshot.folder] = _Failure(message, time.monotonic() + FAILURE_SECONDS)


def download_now(inputs: Inputs) -> Generator[str, None, None]:
    """Ends when all is on disk. Until then it yields what it waits for, now and then."""
    with closing(Downloads()) as downloads:
        told, told_at = None, -math.inf
        while True:
            downloads.want([inputs])
            if (words := downloads.missing(inputs)) is None:
                return
            if words != told and time.monotonic() - told_at >= TELL_SECONDS:
                told, told_at = words, time.monotonic()
                yield words
            time.sleep(POLL_SECONDS)


def _progress(download: _Download) -> str:
    pinned, said = download.snapshot.pinned, download.process.said
    total = sum(pinned.weights.values())
    progress = said if isinstance(said, Progress) else Progress(bytes=total if isinstance(said, Snapshot) else 0)
    size = f"{total / GIB:,.1f} GiB" if total >= GIB else f"{total / MIB:,.0f} MiB"
    words = f"the download of {pinned.repo}: {100 * progress.bytes // max(total, 1)}% of {size}"
    return f"{words}. {progress.outage} It carries on when the Hub is back" if progress.outage else words
