"""Which steps of a training stage there is a model of, and which of them are the best and the newest."""

from dataclasses import dataclass
from pathlib import Path

from onecard.pipeline.kept import Kept
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.record import Record
from onecard.pipeline.spec import Checkpoint, Training
from onecard.store.home import Home
from onecard.store.tables import JobRow, StageRow


class CheckpointView(Record):
    id: str
    stage: str
    step: int
    best: bool
    """Of its stage. Where no step has been measured, that is the newest."""
    newest: bool
    metrics: Metrics


@dataclass(frozen=True)
class Usable:
    view: CheckpointView
    kept: Kept
    folder: Path | None
    """None for the stage's output."""

    def is_called(self, name: Checkpoint) -> bool:
        return self.view.best if name == "best" else self.view.newest if name == "newest" else self.view.step == name


def usable_checkpoints(home: Home, job: JobRow, stage: StageRow) -> list[Usable]:
    """Oldest first."""
    if not isinstance(job.spec.stages[stage.index], Training):
        return []
    files = home.stage(job.id, stage.name)
    own = files.kept.read()
    found: dict[int, tuple[Kept, Path | None]] = {
        kept.step: (kept, folder) for folder, kept in (files.lent.read() | own).items()
    }
    # One that was lent may be of a step that a collapse has since undone, and can be had only by its number.
    newest, best = max((kept.step for kept in own.values()), default=None), files.kept.best()
    best_step = best.step if best else newest
    # The stage knows of its result before the database does, and prunes by it.
    if result := stage.result or files.read_result():
        newest = int(result.metrics.get("finished_at_step", stage.steps))
        found[newest] = Kept(step=newest, metrics=result.metrics), None
        best_step = int(result.metrics.get("best_step", newest))

    def view(kept: Kept) -> CheckpointView:
        marks = {"best": kept.step == best_step, "newest": kept.step == newest}
        name = f"{stage.index + 1:02}-{kept.step:08}"
        return CheckpointView(id=name, stage=stage.name, step=kept.step, metrics=kept.metrics, **marks)

    return [Usable(view(kept), kept, folder) for _, (kept, folder) in sorted(found.items())]
