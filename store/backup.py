"""Copying a home while its server runs, and taking such a copy into use.

The database is copied first, so the files are never behind it. That is the state that a crash leaves, and a server
recovers from it in the same way.
"""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy import select

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import StageFolder, publish
from onecard.store.database import Database, copy_database
from onecard.store.home import Home
from onecard.store.tables import HomeRow, JobRow


def back_up(home: Home, target: Path) -> None:
    """`target` becomes a home, and has its name only once it is complete."""
    if not home.database.exists():
        raise JobError(f"{home.path} is not a server's home. Name one with --home.")
    draft = Home(target.with_name(f"{target.name}.partial"))
    for path in (target, draft.path):
        if path.exists():
            raise JobError(f"{path} exists, and is never overwritten. Remove it, or name a new folder.")
    if target.is_relative_to(home.path):
        raise JobError(f"{target} is inside the home. Name a folder outside it, best on another disk.")
    try:
        _copy_home(home, draft)
        publish(draft.path, target)
    except sqlite3.Error as error:
        raise JobError(f"The database could not be copied to {target}: {error}.") from error
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def settle_in(database: Database, home: Home) -> None:
    """If the home was elsewhere before, have its jobs' paths follow it."""
    with database.write.begin() as session:
        place = session.scalar(select(HomeRow))
        if place is None:
            session.add(HomeRow(path=str(home.path)))
        elif (before := Home(Path(place.path))) != home:
            for job in session.scalars(select(JobRow)):
                _move_paths(job, before, home)
            place.path = str(home.path)


def _move_paths(job: JobRow, before: Home, now: Home) -> None:
    def moved(path: str | Path) -> Path:
        ours = any(Path(path).is_relative_to(folder) for folder in (before.datasets, before.jobs, before.rewards))
        return now.path / Path(path).relative_to(before.path) if ours else Path(path)

    datasets = {name: file.model_copy(update={"path": moved(file.path)}) for name, file in job.inputs.datasets.items()}
    models = {name: str(moved(folder)) for name, folder in job.inputs.models.items()}
    rules = job.inputs.rules and moved(job.inputs.rules)
    job.inputs = job.inputs.model_copy(update={"datasets": datasets, "models": models, "rules": rules})
    job.model_versions = {str(moved(file)): version for file, version in job.model_versions.items()}


def _copy_home(home: Home, copy: Home) -> None:
    copy.create()
    copy_database(home.database, copy.database)
    # In plain SQL, since a backup must also work before an upgrade, on an older schema.
    with closing(sqlite3.connect(copy.database)) as database:
        datasets, jobs = (database.execute(f"SELECT id FROM {table}").fetchall() for table in ("datasets", "jobs"))
    _copy(home.admin_token, copy.admin_token)
    _copy(home.gpu, copy.gpu)
    if home.rewards.exists():
        shutil.copytree(home.rewards, copy.rewards, symlinks=True)
    for (dataset_id,) in datasets:
        _copy(home.dataset(dataset_id), copy.dataset(dataset_id))
    for (job_id,) in jobs:
        for folder in sorted(home.job(job_id).glob("[0-9]*-*/"), key=lambda folder: int(folder.name.split("-")[0])):
            if not _copy_stage(StageFolder(folder), copy.stage(job_id, folder.name)):
                break


def _copy_stage(stage: StageFolder, copy: StageFolder) -> bool:
    """Whether it had finished. If not, its output may be half made, and later stages cannot be trusted to match it."""
    if not stage.read_result():
        for file in (*stage.saved_files(), stage.events, stage.log, stage.finish):
            _copy(file, copy.path / file.relative_to(stage.path))
    # Asked again, because a stage that succeeds meanwhile loses its checkpoints.
    if not stage.read_result():
        return False
    for file in stage.path.rglob("*"):
        if file.is_file():
            _copy(file, copy.path / file.relative_to(stage.path))
    copy.tidy()
    return True


def _copy(file: Path, copy: Path) -> None:
    """With its modification time, by which a model is known. Pruning or a deletion may have taken it meanwhile."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        shutil.copy2(file, copy)
