"""A checkpoint that another job builds on is linked to where its own stage's pruning does not reach.

The links stay in that stage's folder, so its job pays for them, and cannot be deleted while they are needed.
"""

import os
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import String, select, type_coerce

from onecard.pipeline.kept import Kept
from onecard.pipeline.protocol import StageFolder, publish
from onecard.store.needs import needs, rests_on
from onecard.store.store import Store
from onecard.store.tables import JobRow

GRACE_SECONDS = 900
"""A job takes its checkpoint before its check, and is recorded only after it."""


def lend(store: Store, stage: StageFolder, folder: Path, kept: Kept) -> Path | None:
    """Where the checkpoint in `folder` will stay. None if it has been pruned since it was seen."""
    # With the time, because a stage that has crashed does some steps again.
    lent = stage.lent.path / f"{kept.step:08}-{kept.time:.0f}"
    store.home.create()
    # A deletion takes the same lock.
    with store.jobs.database.write.begin() as session:
        if not lent.exists() and not _link(folder, kept, lent, store.home.in_transit):
            return None
        lent.touch()
        mentions = type_coerce(JobRow.inputs, String).contains(stage.path.parent.name)
        borrowers = list(session.scalars(select(JobRow).where(mentions)))
        for other in stage.lent.read().keys() - {lent}:
            if other.stat().st_mtime < time.time() - GRACE_SECONDS and not any(_holds(job, other) for job in borrowers):
                stage.lent.discard(other)
    return lent


def _link(folder: Path, kept: Kept, lent: Path, scratch: Path) -> bool:
    with TemporaryDirectory(dir=scratch) as name:
        try:
            draft = shutil.copytree(folder, Path(name, "lent"), copy_function=os.link)
        except OSError:
            if Kept.read(folder) == kept:
                raise
        # Pruning renames a folder before it empties it, so one that is still there was whole throughout.
        if Kept.read(folder) != kept:
            return False
        lent.parent.mkdir(exist_ok=True)
        publish(draft, lent)
    return True


def _holds(job: JobRow, folder: Path) -> bool:
    """A job that failed or was cancelled can be resumed."""
    return rests_on(job, folder) if job.state == "succeeded" else needs(job, folder)
