"""Work that goes in steps: each is reported, and between two the work can be saved, stopped and resumed."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

import torch

from onecard.pipeline.protocol import GaveWay, Metrics, Sample, StageFolder, Started, Stepped
from onecard.pipeline.stopping import Stop, Stopped
from onecard.pipeline.train.checkpoints import Checkpoint, State, Writer, load_checkpoint
from onecard.pipeline.train.fitting import Fitting
from onecard.pipeline.train.statistics import finite

CHECKPOINT_SECONDS = 300


@dataclass(frozen=True)
class Progress:
    metrics: Metrics
    samples: list[Sample] = field(default_factory=list)


class Stepping(ABC):
    def __init__(self, fitting: Fitting, folder: StageFolder, stop: Stop, checkpoint_every: int | None = None) -> None:
        self.fitting, self.folder, self.stop, self._checkpoint_every = fitting, folder, stop, checkpoint_every
        self.steps, self.writer = fitting.planner.work.steps, Writer()
        self.done = self._saved = 0
        self.metrics: Metrics = {}
        """Of the last step that was done."""

    @abstractmethod
    def work(self, step: int) -> Progress: ...

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None: ...

    @abstractmethod
    def follow_plan(self) -> None: ...

    def ends_early(self) -> bool:
        return False

    def after_step(self, *, saving: bool) -> None:
        """Between a step's report and its checkpoint, if it gets one."""
        self.writer.raise_if_failed()

    def take_steps(self) -> None:
        """To the last, from the checkpoint if there is one. However it ends, nothing is still being written."""
        self._resume()
        self.follow_plan()
        self.fitting.device.take_counts()  # Loading is no part of a step.
        planned = self.fitting.planner.seconds(self.fitting.plan)
        self.folder.append_event(Started(step=self.done, steps=self.steps, planned_step_seconds=planned))
        saved_at, every = time.monotonic(), self._checkpoint_every
        with self.stop.deferred(), self.writer:
            while self.done < self.steps and not self.ends_early():
                self._step(self.done + 1)
                due = self.done % every == 0 if every else time.monotonic() - saved_at > CHECKPOINT_SECONDS
                # Read once: a stop that came just after the checkpoint was passed over would lose work.
                stopping = self.stop.is_set()
                giving_way = self.done < self.steps and self.folder.give_way.exists()
                self.after_step(saving=due or stopping or giving_way)
                if due or stopping or giving_way:
                    self.save()
                    saved_at = time.monotonic()
                if stopping:
                    raise Stopped
                if giving_way:
                    raise GaveWay
            if self._saved < self.done:
                self.save()

    def save(self) -> None:
        self.writer.wait()  # Or a slow disk would have copies pile up in memory.
        checkpoint = Checkpoint(
            step=self.done,
            state=self.state(),
            metrics=self.metrics,
            plan=self.fitting.plan,
            threads=torch.get_num_threads(),
        )
        self.writer.start(partial(checkpoint.save, self.folder))
        self._saved = self.done

    def _step(self, step: int) -> None:
        progress = self.work(step)
        self.done, self.metrics = step, finite(progress.metrics)
        self.folder.append_event(Stepped(step=step, metrics=self.metrics, samples=progress.samples))

    def _resume(self) -> None:
        if (saved := load_checkpoint(self.folder)) is None:
            return
        self.restore(saved.state)
        self.done, self._saved, self.metrics = saved.step, saved.step, saved.metrics
        # The same plan and threads give the same rounding. On a GPU nothing is exact, and more memory may be free now.
        if not self.fitting.device.is_gpu and self.fitting.planner.fits(saved.plan):
            self.fitting.plan = saved.plan
            torch.set_num_threads(saved.threads)
