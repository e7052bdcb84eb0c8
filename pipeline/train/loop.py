"""The one training loop: update, evaluate, keep the best, stop a collapse. Each stage brings only its algorithm."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.kept import ABOUT, Kept
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.protocol import Metrics, Noted, StageFolder
from onecard.pipeline.spec import Training
from onecard.pipeline.stopping import Stop
from onecard.pipeline.train.checkpoints import State
from onecard.pipeline.train.fitting import Fitting, T
from onecard.pipeline.train.guard import Guard
from onecard.pipeline.train.optimiser import Optimiser
from onecard.pipeline.train.statistics import finite
from onecard.pipeline.train.stepping import Progress as Progress
from onecard.pipeline.train.stepping import Stepping


class Algorithm(ABC):
    backbone: Backbone
    optimiser: Optimiser
    guard: Guard | None = None
    steps_twice = False
    """Whether an update can step the optimiser and then compute more."""
    measure = "eval_loss"
    """The metric that says which step is best: the lowest loss, or the highest of anything else."""
    ranked_every = 1
    """Only such steps, and the last, can be the best."""

    def __init__(self) -> None:
        self.controls: dict[str, float] = {}
        """Any other numbers that carry over from one update to the next."""

    @abstractmethod
    def update(self, step: int) -> Progress: ...

    def review(self, step: int, metrics: Metrics) -> Metrics:
        """Once an update is done, and will not be redone. Returns its metrics, with any more."""
        return metrics

    @abstractmethod
    def evaluate(self) -> Metrics:
        """On the held-out examples; nothing if there are none."""

    @abstractmethod
    def save_as_it_stands(self, parent: Path) -> None:
        """A folder like the stage's output, with none of the work that finishes and checks one."""


class Loop(Stepping):
    def __init__(
        self, algorithm: Algorithm, stage: Training, fitting: Fitting, folder: StageFolder, stop: Stop
    ) -> None:
        super().__init__(fitting, folder, stop, stage.checkpoint_every)
        self.algorithm, self.stage, self.guard = algorithm, stage, algorithm.guard
        self._best = folder.kept.best()

    def run(self) -> Metrics:
        """Returns the metrics of the step that the weights are of."""
        self.take_steps()
        if not self.algorithm.optimiser.applied:
            raise self.algorithm.optimiser.divergence()
        step, metrics, guard = self.done, self.metrics, self.guard
        if guard and guard.fired:
            if not guard.watch.good_step:
                raise JobError(guard.verdict())
            step, metrics = guard.watch.good_step, guard.watch.good_metrics
            self._note(f"It collapsed, and so ends at its last good step, {step:,} of {self.steps:,}.", warning=True)
        elif step < self.steps:
            self._note(f"It was told to finish, and ends at step {step:,} of {self.steps:,}.")
        if step < self.steps:
            metrics = finite(metrics | self._evaluate()) | {"finished_at_step": step}
        merit = self._merit(metrics)
        if guard and guard.alarmed and not guard.fired:
            self._note(guard.warning(), warning=True)
            merit = None
        return metrics | self._better_step(step, merit)

    def work(self, step: int) -> Progress:
        algorithm, device = self.algorithm, self.fitting.device
        algorithm.optimiser.schedule(step, self.steps)
        start = device.clock()
        if self.guard:
            self.guard.before_step(step, self.metrics)
        # An update that ends with its only optimiser step has changed nothing when it fails, and needs no copy.
        before = algorithm.optimiser.state() if algorithm.steps_twice else None
        progress = self.attempt(f"Step {step}", partial(algorithm.update, step), before)
        metrics = {"seconds": device.clock() - start}
        metrics |= algorithm.review(step, progress.metrics) | algorithm.optimiser.metrics() | device.take_counts()
        if step == self.steps or (self.stage.eval_every and step % self.stage.eval_every == 0):
            metrics |= self._evaluate()
        return Progress(metrics, progress.samples)

    def ends_early(self) -> bool:
        return bool(self.guard and self.guard.fired) or self.folder.finishes_after(self.done)

    def after_step(self, *, saving: bool) -> None:
        super().after_step(saving=saving)
        if self.guard and self.guard.fired:
            self._stop_collapse(self.guard)
        ranked = self.done % self.algorithm.ranked_every == 0 and not (self.guard and self.guard.alarmed)
        merit = self._merit(self.metrics) if ranked else None
        best = merit is not None and (self._best is None or merit >= (self._best.merit or 0))
        # The last step's model is the output.
        if (saving or best) and self.done < self.steps:
            kept = Kept(step=self.done, metrics=self.metrics, merit=merit)
            self._keep(kept)
            self._best = kept if best else self._best

    def attempt(self, what: str, work: Callable[[], T], before: State | None = None) -> T:
        """Work that is redone after running out of memory starts from the state that it first did."""
        controls = dict(self.algorithm.controls)

        def start_over() -> None:
            self.algorithm.controls = dict(controls)
            self.algorithm.optimiser.discard_gradients()
            if before:
                self.algorithm.optimiser.restore(before)
            self.follow_plan()

        return self.fitting.attempt(what, work, start_over)

    def follow_plan(self) -> None:
        self.algorithm.backbone.follow(self.fitting.plan)
        if self.fitting.plan.moments_on_host:
            self.algorithm.optimiser.keep_moments_on_host()

    def state(self) -> State:
        return {
            "optimiser": self.algorithm.optimiser.state(),
            "controls": dict(self.algorithm.controls),
            "guard": self.guard and self.guard.state(),
        }

    def restore(self, state: State) -> None:
        self.algorithm.optimiser.restore(state["optimiser"])
        self.algorithm.controls = state["controls"]
        if self.guard:
            self.guard.restore(state["guard"])

    def _evaluate(self) -> Metrics:
        metrics = self.attempt("Evaluation", self.algorithm.evaluate)
        self.fitting.device.take_counts()
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _stop_collapse(self, guard: Guard) -> None:
        """The checkpoint that it leaves has the last good weights, with which a resumed stage ends."""
        step, metrics = guard.watch.good_step, guard.watch.good_metrics
        self.writer.wait()
        self.folder.kept.keep_only(range(step + 1))
        if step:
            guard.go_back()
            self._keep(Kept(step=step, metrics=metrics, merit=self._merit(metrics)))
        self.save()
        raise JobError(guard.verdict())

    def _merit(self, metrics: Metrics) -> float | None:
        value = metrics.get(self.algorithm.measure)
        return -value if value and self.algorithm.measure.endswith("loss") else value

    def _keep(self, kept: Kept) -> None:
        self.writer.wait()
        draft = self.folder.path / "kept.partial"
        shutil.rmtree(draft, ignore_errors=True)
        self.algorithm.save_as_it_stands(draft)
        (draft / ABOUT).write_text(kept.model_dump_json(), encoding="utf-8")
        self.writer.start(partial(self.folder.keep, draft, kept.step))

    def _better_step(self, step: int, merit: float | None) -> Metrics:
        best, name = self.folder.kept.best(), self.algorithm.measure
        if best is None or best.step == step or (merit is not None and merit >= (best.merit or 0)):
            return {}
        self._note(
            f"By {name}, step {best.step:,} is the best, at {best.metrics[name]:.4g}. The output is of step {step:,}. "
            "Another job can take the best with {job: ID, checkpoint: best}."
        )
        return {"best_step": best.step}

    def _note(self, message: str, *, warning: bool = False) -> None:
        self.folder.append_event(Noted(level="warning" if warning else "info", message=message))
