"""Fetching a pinned model's weights, which may take hours."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.commit import Commit, look_up
from onecard.pipeline.hub.messages import Progress, Snapshot
from onecard.pipeline.hub.pinning import fetch_small_files
from onecard.pipeline.hub.refusals import Outage
from onecard.pipeline.memory.footprint import GIB

SPARE_BYTES = GIB
"""What a download leaves free."""
REPORT_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30


def fetch_weights(snapshot: Snapshot, say: Callable[[Progress], None]) -> Snapshot:
    """Waits out an outage of any length."""
    download, pause = _Download(snapshot, say), 0.0
    while True:
        before = download.bytes
        try:
            download.run()
            return snapshot
        except Outage as error:
            say(Progress(bytes=download.bytes, outage=str(error)))
            pause = 1 if download.bytes > before else min(2 * pause or 1, LONGEST_PAUSE_SECONDS)
            time.sleep(pause)


@dataclass
class _Download:
    snapshot: Snapshot
    say: Callable[[Progress], None]
    bytes: int = 0
    said_at: float = 0

    def run(self) -> None:
        pinned = self.snapshot.pinned
        commit = Commit(pinned.repo, "model", self.snapshot.folder)
        # Someone may have emptied the cache since the job was submitted.
        fetch_small_files(commit, look_up(pinned.repo, "model", pinned.commit).files)
        here = {name: commit.bytes_here(name) for name in pinned.weights}
        self._require_room(sum(pinned.weights.values()) - sum(here.values()))
        for name, size in pinned.weights.items():
            commit.fetch(name, size, partial(self._reach, sum(here.values()) - here[name]))
            here[name] = size

    def _require_room(self, needed: int) -> None:
        cache = self.snapshot.folder.parents[2]
        if needed > 0 and needed + SPARE_BYTES > (free := shutil.disk_usage(cache).free):
            raise JobError(
                f"Fetching {self.snapshot.pinned.repo} takes {(needed + SPARE_BYTES) / GIB:,.1f} GiB of free disk, and "
                f"the Hugging Face cache has {free / GIB:,.1f}. Make room, as with `hf cache rm`, and resume the job."
            )

    def _reach(self, of_others: int, of_this_file: int) -> None:
        self.bytes = of_others + of_this_file
        if time.monotonic() - self.said_at >= REPORT_SECONDS:
            self.said_at = time.monotonic()
            self.say(Progress(bytes=self.bytes))
