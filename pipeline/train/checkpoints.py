"""Everything that a stage needs to carry on as if it had never stopped, and the thread that writes it.

The place in the data and the sampling noise follow from the seed and the step, so there is no random state to save.
A file is named `STEP-CHECKSUM.pt`, so that one rename publishes it together with its checksum.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.protocol import (
    CHECKPOINTS_KEPT,
    Checkpointed,
    Metrics,
    Noted,
    StageFolder,
    flush_to_disk,
    publish,
)

VERSION = 3

State = dict[str, Any]
"""Tensors on the host and plain values, which later steps do not change."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    step: int
    state: State
    metrics: Metrics
    # Rounding depends on these two.
    plan: Plan
    threads: int

    def save(self, folder: StageFolder) -> None:
        """The older ones are pruned only once this one is safe on the disk."""
        flush_to_disk(folder.events)  # Steps before a checkpoint are never reported again.
        draft = folder.path / "checkpoint.partial"
        # Given a path, torch writes it natively, and its error does not say that the disk is full.
        with draft.open("wb") as file:
            torch.save(vars(self) | {"version": VERSION, "plan": asdict(self.plan)}, file)
        folder.checkpoints.mkdir(exist_ok=True)
        flush_to_disk(folder.path)
        publish(draft, folder.checkpoints / f"{self.step:08}-{_checksum(draft)}.pt")
        for old in folder.checkpoint_files()[CHECKPOINTS_KEPT:]:
            old.unlink()
        folder.append_event(Checkpointed(step=self.step))


class Writer:
    """Writes while the next step runs, in order. After a write has failed, none is begun."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """A failed write outranks any other end, since a stage that says it has stopped is trusted to have saved."""
        self._thread.shutdown()
        self.wait()

    def start(self, write: Callable[[], None]) -> None:
        def after(earlier: Future[None] | None) -> None:
            if earlier:
                earlier.result()
            write()

        self._last = self._thread.submit(after, self._last)

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def raise_if_failed(self) -> None:
        if self._last and self._last.done():
            self.wait()


def load_checkpoint(folder: StageFolder) -> Checkpoint | None:
    """The newest one that is whole."""
    for file in folder.checkpoint_files():
        step, _, checksum = file.stem.partition("-")
        if _checksum(file) == checksum:
            return read_checkpoint(file)
        message = f"The checkpoint of step {int(step)} is damaged, so the stage goes back to the one before, if any."
        folder.append_event(Noted(level="warning", message=message))
        file.unlink()
    return None


def read_checkpoint(file: Path) -> Checkpoint:
    saved = torch.load(file, weights_only=True)
    if (version := saved.pop("version")) != VERSION:
        raise JobError(
            f"Its checkpoint has format {version}, and this onecard reads format {VERSION}. "
            "Install the version that wrote it and resume the job, or submit the job again."
        )
    return Checkpoint(**saved | {"plan": Plan(**saved["plan"])})


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]
