"""A stage that has been run before, from the same things, is taken from that job and not run again.

Its files are hard links, so they cost no time and no disk, and either job can be deleted without harm to the other.
"""

import hashlib
import json
import logging
import os
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from sqlalchemy import insert, literal, select
from sqlalchemy.orm import Session

from onecard.pipeline.inputs import file_version
from onecard.pipeline.lineage import Lineage
from onecard.pipeline.protocol import StageFolder, publish
from onecard.pipeline.rules.sources import InFolder, Installed, find_sources
from onecard.pipeline.spec import Rule
from onecard.store.database import Database
from onecard.store.home import Home
from onecard.store.jobs import finish, get_job
from onecard.store.states import State
from onecard.store.tables import EventRow, JobRow, StageRow, UserRow
from onecard.store.versions import Versions

_RELEASE = metadata.version("onecard")
_NOT_LINKED = shutil.ignore_patterns("events.jsonl", "order.json", "stage.lock", "checkpoints", "lent")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reuse:
    database: Database
    home: Home

    def take(self, job_id: str, state: State) -> JobRow:
        """Finish as many of the job's next stages as can be reused, if it is still in this state."""
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            # A stage has a card once it has been started.
            while job.reuse and job.state == state and (stage := job.current_stage) and stage.card is None:
                if not any(self._link(source := twin, stage) for twin in _twins(session, job, stage)):
                    break
                _adopt(session, job, stage, source)
            return job

    def record(self, job_id: str, index: int) -> None:
        """Before each start of a stage. One that resumes with other reward functions matches nothing."""
        with self.database.write.begin() as session:
            job = get_job(session, job_id)
            stage, recipe = job.stages[index], _recipe(job, index)
            stage.recipe = recipe if not stage.saved_step or stage.recipe == recipe else None

    def _link(self, source: StageRow, stage: StageRow) -> bool:
        assert source.result
        files = {self.home.job(source.job_id) / each.path: each.bytes for each in source.result.artifacts}
        if not files or not all(file.is_file() and file.stat().st_size == size for file, size in files.items()):
            return False
        folder = self.home.stage(stage.job_id, stage.name)
        draft = StageFolder(folder.path.with_name("reused.partial"))
        try:
            for leftover in (draft, folder):
                shutil.rmtree(leftover.path, ignore_errors=True)
            found = self.home.stage(source.job_id, source.name)
            shutil.copytree(found.path, draft.path, ignore=_NOT_LINKED, copy_function=os.link)
            publish(draft.path, folder.path)
        except OSError as error:
            log.warning("%s: %s cannot be linked, and will run again: %s", stage.job_id, stage.name, error)
            shutil.rmtree(draft.path, ignore_errors=True)
            return False
        return True


def _twins(session: Session, job: JobRow, stage: StageRow) -> list[StageRow]:
    """Newest first."""
    if (recipe := _recipe(job, stage.index)) is None:
        return []
    query = select(StageRow, JobRow).join(JobRow).where(StageRow.recipe == recipe, StageRow.result.is_not(None))
    owner, found = session.get_one(UserRow, job.owner), session.execute(query.order_by(JobRow.number.desc()))
    return [twin for twin, other in found if owner.may_read(other)]


def _adopt(session: Session, job: JobRow, stage: StageRow, source: StageRow) -> None:
    assert source.result
    stage.recipe, stage.reused_from = source.recipe, source.job_id
    stage.steps, stage.metrics = source.steps, source.metrics
    message = f"Reused from {source.job_id}, which ran it with the same settings and inputs."
    session.add(EventRow(job_id=job.id, type="note", stage=stage.name, data={"level": "info", "message": message}))
    types = ["step", "sample", *["note"] * (stage.kind in ("reward", "evaluate"))]  # Those two give a verdict.
    copied = EventRow.time, EventRow.type, EventRow.stage, EventRow.step, EventRow.data
    steps = select(literal(job.id), *copied).where(EventRow.job_id == source.job_id, EventRow.stage == source.name)
    steps = steps.where(EventRow.type.in_(types)).order_by(EventRow.id)
    session.execute(insert(EventRow).from_select([EventRow.job_id, *copied], steps))
    finish(session, job, stage, source.result)


def _recipe(job: JobRow, index: int) -> str | None:
    """None if the stage can neither be reused nor stand for another."""
    if job.trial or (rules := _rule_versions(job, index)) is None:
        return None
    spec, inputs = job.spec.model_copy(update={"name": None, "stages": job.spec.stages[: index + 1]}), job.inputs
    names = spec.model_names() | spec.earlier().keys()
    names |= {inputs.bases[name] for name in names & inputs.bases.keys()}
    folders = {Path(folder) for name, folder in inputs.models.items() if name in names}
    parts = [
        _RELEASE,
        spec.model_dump(mode="json"),
        {name: (pinned.repo, pinned.commit) for name, pinned in inputs.hub.items() if name in names},
        {path: found for path, found in job.model_versions.items() if Path(path).parent in folders},
        # A GPU never gives the same weights twice, so earlier stages count by what they made.
        [[each.sha256 for each in stage.result.artifacts] for stage in job.stages[:index] if stage.result],
        rules,
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _rule_versions(job: JobRow, index: int) -> Versions | None:
    """Of the whole folder, as one file may import another. None for a package's function, whose files are not known."""
    rewards = Lineage(job.spec, job.inputs.bases).rewards(index)
    if not (named := {one.function.partition(".")[0] for one in rewards if isinstance(one, Rule)}):
        return {}
    sources = [source for source in find_sources(job.inputs.rules) if source.name in named]
    if any(isinstance(source, Installed) for source in sources):
        return None
    folders = {source.folder for source in sources if isinstance(source, InFolder)}
    walks = (step for folder in folders for step in os.walk(folder, followlinks=True))
    files = (Path(folder, name) for folder, _, names in walks for name in names)
    return {str(file): file_version(file) for file in files if file.suffix != ".pyc" and file.is_file()}
