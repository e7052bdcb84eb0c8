"""The policy or reward model that an earlier job made, and what it rests on."""

from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.lineage import Lineage, Source, output_name, part_made
from onecard.pipeline.spec import EarlierJob, Part
from onecard.server.locating import Earlier, Named
from onecard.server.models import Place
from onecard.server.usable import usable_checkpoints
from onecard.store.errors import NotFound
from onecard.store.lending import lend
from onecard.store.store import Store
from onecard.store.tables import JobRow, StageRow, UserRow
from onecard.store.versions import model_versions

PARTS: dict[Part, str] = {"policy": "policy", "reward": "reward model"}


def find_earlier(store: Store, caller: UserRow, wanted: EarlierJob, part: Part) -> Earlier:
    try:
        job = store.jobs.get(wanted.job)
    except NotFound as error:
        raise JobError(str(error)) from None
    if not caller.may_read(job):
        raise JobError(f"{job.id} belongs to {job.owner}. Ask them to share it, and you can build on it.")
    lineage = Lineage(job.spec, job.inputs.bases)
    stage = _maker(job, wanted, part)
    made = lineage.made(stage.index)
    _require_base_is_shared(store, caller, job, lineage.folder(made.base, job.inputs, store.home.job(job.id)))
    base = _located(store, job, made.base) if made.adapter else None
    return Earlier(
        folder=_checkpoint(store, job, stage, wanted) or _located(store, job, made.newest).place.folder,
        base=base,
        model=Named(job.spec.model_name, Place.of(job.inputs, job.spec.model_name)),
    )


def _maker(job: JobRow, wanted: EarlierJob, part: Part) -> StageRow:
    makers = [stage for stage in job.stages if part_made(job.spec.stages[stage.index]) == part]
    if not makers:
        raise JobError(f"{job.id} has no stage that makes a {PARTS[part]}. Name a job that has.")
    if wanted.stage and not (makers := [stage for stage in makers if stage.index + 1 == wanted.stage]):
        raise JobError(f"Stage {wanted.stage} of {job.id} makes no {PARTS[part]}. Name one that does, or none.")
    if wanted.checkpoint:
        return next((stage for stage in reversed(makers) if stage.result or stage.step), makers[0])
    if makers[-1].result is None:
        raise JobError(
            f"The {PARTS[part]} of {job.id} is not ready: its stage {makers[-1].name} has not succeeded. "
            "Submit this job when it has, or add 'checkpoint: newest' to take what it has so far."
        )
    return makers[-1]


def _checkpoint(store: Store, job: JobRow, stage: StageRow, wanted: EarlierJob) -> Path | None:
    """Its model's folder, or None if what is wanted is the stage's output."""
    while wanted.checkpoint:
        usable = usable_checkpoints(store.home, job, stage)
        if not usable:
            raise JobError(
                f"Stage {stage.name} of {job.id} has kept no checkpoint. "
                "Training keeps one every five minutes, and when its job is paused."
            )
        if not (found := next((each for each in usable if each.is_called(wanted.checkpoint)), None)):
            raise JobError(
                f"Stage {stage.name} of {job.id} has no checkpoint {wanted.checkpoint!r}. "
                f"It has these steps: {', '.join(str(each.view.step) for each in usable)}."
            )
        if found.folder is None:
            break
        # If the stage has just pruned it, there is a newer one to look at.
        if lent := lend(store, store.home.stage(job.id, stage.name), found.folder, found.kept):
            return lent / output_name(job.spec, stage.index)
    return None


def _require_base_is_shared(store: Store, caller: UserRow, job: JobRow, base: Path) -> None:
    """An adapter may rest on a model that a third job made, which a merge would hand over."""
    if base.is_relative_to(store.home.jobs) and base.exists():
        holder = store.jobs.get(base.relative_to(store.home.jobs).parts[0])
        if not caller.may_read(holder):
            raise JobError(f"{job.id} rests on {holder.id}, which belongs to {holder.owner}. Ask them to share it.")


def _located(store: Store, job: JobRow, source: Source) -> Named:
    if source.stage is None and source.name in job.inputs.hub:
        return Named(source.name, Place.of(job.inputs, source.name))  # It can be fetched again.
    folder = Lineage(job.spec, job.inputs.bases).folder(source, job.inputs, job_folder := store.home.job(job.id))
    made_here = folder.is_relative_to(job_folder.parent)
    name = folder.relative_to(job_folder.parent).as_posix() if made_here else source.name
    if not folder.is_dir():
        raise JobError(f"Cannot build on {job.id}: {name} has been deleted. Put it back, or run that job again.")
    then = {path: version for path, version in job.model_versions.items() if Path(path).parent == folder}
    if not made_here and model_versions(str(folder)) != then:
        raise JobError(
            f"Cannot build on {job.id}: the files of {name} have changed since, and its adapter would mean nothing on "
            "other weights. Put them back with their modification times, or run that job again."
        )
    return Named(name, Place(folder))
