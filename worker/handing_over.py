"""Fencing a stage that runs on another machine, where it can be neither killed for sure nor known to be dead.

Each attempt has its folder under a name that is its alone, and the stage's own name is meanwhile a link to that. If the
attempt is given up, its saved work goes into a new folder. So neither a path that it knows nor a file or folder that it
holds open, nor a write that a network delivers late, leads to anything that its successor writes.
"""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from onecard.pipeline.protocol import StageFolder, flush_to_disk

_NOT_CARRIED = "result.json", "stage.lock"


def hand_over(folder: StageFolder) -> StageFolder:
    """The folder as the attempt is to know it. It stays beside the job's other stages."""
    take_back(folder)
    attempt, between = _beside(folder, secrets.token_hex(8)), _between(folder)
    folder.path.rename(between)
    folder.path.symlink_to(attempt.name)
    between.rename(attempt)
    return StageFolder(attempt)


def take_back(folder: StageFolder, *, ended: bool = False) -> None:
    """`ended` if the attempt is known to have no process left. This also mends what a crash here has left half done."""
    between = _between(folder)
    if folder.path.is_symlink() and folder.path.exists():
        attempt = StageFolder(folder.path.parent / folder.path.readlink())
        shutil.rmtree(between, ignore_errors=True)
        # A result is the last thing that a stage writes, and it then has no successor.
        if ended or attempt.read_result():
            attempt.path.rename(between)
        else:
            _carry(attempt, between)
    if between.exists() and (folder.path.is_symlink() or not folder.path.exists()):
        folder.path.unlink(missing_ok=True)
        between.rename(folder.path)
        flush_to_disk(folder.path.parent)
    for leftover in folder.path.parent.glob(_beside(folder, "*").name):
        shutil.rmtree(leftover, ignore_errors=True)  # NFS keeps what is still open.


def _carry(attempt: StageFolder, new: Path) -> None:
    """Saved work never changes once it has its name, so it is linked. The rest is small, and is copied."""
    new.mkdir()
    for file in attempt.path.iterdir():
        with suppress(FileNotFoundError):
            if file.is_file() and file.suffix != ".partial" and file.name not in _NOT_CARRIED:
                flush_to_disk(Path(shutil.copy2(file, new)))
    for file in attempt.saved_files():
        link = new / file.relative_to(attempt.path)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # The attempt may still be pruning.
            os.link(file, link)


def _beside(folder: StageFolder, mark: str) -> Path:
    return folder.path.with_name(f".{folder.path.name}.{mark}")


def _between(folder: StageFolder) -> Path:
    """Once the stage's name leads nowhere, this folder is whole."""
    return _beside(folder, "between")
