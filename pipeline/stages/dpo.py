"""DPO: the reward model's loss, on how much likelier than the reference the policy makes each reply."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from onecard.pipeline.data.examples import Example
from onecard.pipeline.model.reloading import Probe
from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Dpo
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import TrainingStage, count_tokens
from onecard.pipeline.train.loop import Progress
from onecard.pipeline.train.losses import preference_loss
from onecard.pipeline.train.optimiser import Optimiser
from onecard.pipeline.train.statistics import judge_pairs


class DpoStage(TrainingStage):
    def __init__(self, context: Context, stage: Dpo, prepared: Prepared) -> None:
        super().__init__(context, prepared)
        self.stage = stage
        self.policy, self.reference = self.role, self.received.role.frozen(self.device.place, self.device.dtype)
        self.optimiser = Optimiser(self.policy.tensors(), stage, self.device)

    def update(self, step: int) -> Progress:
        pairs = self.begin(step)
        with self.device.phase("estimate"):
            reference = self.reference_logprobs(pairs)
        with self.device.phase("learn"):
            rewards = []
            for part in self.rewards_by_pass(pairs, reference):
                self.optimiser.accumulate(preference_loss(*part.T).sum() / len(pairs))
                rewards.append(part.detach())
            self.optimiser.step()
        return Progress(_describe(torch.cat(rewards)) | {"tokens": count_tokens(pairs)})

    def reference_logprobs(self, pairs: Sequence[Example]) -> Tensor:
        """Of each whole reply: [pairs, 2]."""
        rows = [row for pair in pairs for row in pair.rows]
        return self.backbone.reply_logprobs(self.reference, rows).view(-1, 2)

    def rewards_by_pass(self, pairs: Sequence[Example], reference: Tensor) -> Iterator[Tensor]:
        """[pairs of the pass, 2]"""
        for indices, rows in self.backbone.passes([pair.rows for pair in pairs]):
            by_token = self.backbone.logprobs(self.policy, rows, self.backbone.states(self.policy, rows))
            replies = torch.stack([reply.sum() for reply in by_token.split([len(row.read) for row in rows])])
            yield self.stage.beta * (replies.view(-1, 2) - reference[indices].to(replies.device))

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        pairs = self.prepared.held_out
        return _describe(torch.cat(list(self.rewards_by_pass(pairs, self.reference_logprobs(pairs))))) if pairs else {}

    def export(self, folder: Path) -> Probe:
        return self.export_policy(folder, (pair.rows[0].ids for pair in self.prepared.train))


def _describe(rewards: Tensor) -> Metrics:
    chosen, rejected = rewards.mean(0).tolist()
    return judge_pairs(rewards) | {"chosen_reward": chosen, "rejected_reward": rejected}
