"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from onecard.pipeline.data.examples import Example
from onecard.pipeline.model.reloading import Probe
from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Sft
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import TrainingStage, count_tokens
from onecard.pipeline.train.loop import Progress
from onecard.pipeline.train.optimiser import Optimiser


class SftStage(TrainingStage):
    def __init__(self, context: Context, stage: Sft, prepared: Prepared) -> None:
        super().__init__(context, prepared)
        self.stage = stage
        self.policy = self.role
        rows = [own.weight for own in self.policy.rows.values()]
        self.optimiser = Optimiser(self.policy.tensors(), stage, self.device, rows=rows)

    def update(self, step: int) -> Progress:
        batch = self.begin(step)
        with self.device.phase("learn"):
            loss = float(sum(self.optimiser.accumulate(share) for share in self.loss_by_pass(batch)))
            self.optimiser.step()
        return Progress({"loss": loss, "tokens": count_tokens(batch)})

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        return {"loss": float(sum(self.loss_by_pass(self.prepared.held_out)))} if self.prepared.held_out else {}

    def loss_by_pass(self, batch: Sequence[Example]) -> Iterator[Tensor]:
        """Each pass's share of the mean over the whole batch's tokens."""
        groups = [[row] for example in batch for row in example.rows]
        learnt = sum(len(row.read) for (row,) in groups)
        for _, rows in self.backbone.passes(groups):
            yield -self.backbone.logprobs(self.policy, rows, self.backbone.states(self.policy, rows)).sum() / learnt

    def export(self, folder: Path) -> Probe:
        return self.export_policy(folder, (example.rows[0].ids for example in self.prepared.train))
