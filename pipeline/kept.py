"""Checkpoints as other jobs can use them: the model of one step, laid out like a stage's output. Imports no torch."""

import shutil
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from onecard.pipeline.record import Record

ABOUT = "checkpoint.json"


class Kept(Record):
    """Stands beside the model's folder, as a result stands beside an output."""

    step: int
    time: float = Field(default_factory=time.time)
    metrics: dict[str, float]
    merit: float | None = None
    """Higher is better. None if this step was not measured."""

    @classmethod
    def read(cls, folder: Path) -> "Kept | None":
        try:
            return cls.model_validate_json((folder / ABOUT).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None


@dataclass(frozen=True)
class Shelf:
    """A folder of them. Each arrives and leaves by one rename, so others may look at any time."""

    path: Path

    def read(self) -> dict[Path, Kept]:
        """Newest first."""
        folders = sorted(self.path.glob("[0-9]*"), reverse=True)
        return {folder: kept for folder in folders if (kept := Kept.read(folder))}

    def best(self) -> Kept | None:
        """Of equals, the newest."""
        measured = [kept for kept in self.read().values() if kept.merit is not None]
        return max(measured, key=lambda kept: kept.merit or 0, default=None)

    def files(self) -> list[Path]:
        """Each record comes after its model, so a copy that pruning cuts short has none, and does not count."""
        files: list[Path] = []
        for folder in self.read():
            with suppress(FileNotFoundError):
                files += [*(file for file in folder.glob("*/**/*") if file.is_file()), folder / ABOUT]
        return files

    def keep_only(self, steps: Container[int]) -> None:
        staying = {folder for folder, kept in self.read().items() if kept.step in steps}
        for folder in sorted(set(self.path.glob("*")) - staying, reverse=True):
            self.discard(folder)

    def discard(self, folder: Path) -> None:
        gone = self.path / "gone"
        if folder != gone:
            shutil.rmtree(gone, ignore_errors=True)
            folder.rename(gone)
        shutil.rmtree(gone)
