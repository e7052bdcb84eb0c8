"""The reward model: an adapter and a head on the bare base, trained to score the chosen reply above the rejected."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.data.examples import Example
from onecard.pipeline.data.splits import epoch_batch
from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.model.reloading import Probe
from onecard.pipeline.model.roles import Head
from onecard.pipeline.model.tokenizer_files import save_tokenizer
from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics, Noted
from onecard.pipeline.spec import Reward
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.training import TrainingStage, count_tokens, probe_rows
from onecard.pipeline.train.loop import Progress
from onecard.pipeline.train.losses import preference_loss
from onecard.pipeline.train.optimiser import Optimiser
from onecard.pipeline.train.statistics import judge_pairs, share_won, wilson_interval

CENTRING_PAIRS = 256


class RewardStage(TrainingStage):
    head: Head
    measure = "eval_accuracy"
    """Its loss rises as it grows confident, while it still gets more pairs right."""

    def __init__(self, context: Context, stage: Reward, prepared: Prepared) -> None:
        super().__init__(context, prepared)
        self.stage = stage
        head = self.received.head or Head.random(self.backbone.vocabulary.width, self.generator)
        self.head = head.trainable(self.device.place)
        self.head.offset.requires_grad_(False)  # It cancels out of the loss.
        self.optimiser = Optimiser([*self.role.tensors(), self.head.weight], stage, self.device)

    def update(self, step: int) -> Progress:
        pairs = self.begin(step)
        with self.device.phase("learn"):
            passes = self.backbone.passes([pair.rows for pair in pairs])
            metrics = judge_pairs(torch.cat([self._learn(rows, len(pairs)) for _, rows in passes]))
            self.optimiser.step()
        return Progress(metrics | {"tokens": count_tokens(pairs)})

    def _learn(self, rows: list[Tokens], pairs_in_batch: int) -> Tensor:
        scores = self.head(self.backbone.states(self.role, rows)).view(-1, 2)
        self.optimiser.accumulate(preference_loss(*scores.T).sum() / pairs_in_batch)
        return scores.detach()

    def evaluate(self) -> Metrics:
        if not (pairs := self.prepared.held_out):
            message = "No pair is held out, so nothing shows that the reward model is better than chance."
            self.context.folder.append_event(Noted(level="warning", message=message))
            return {}
        metrics = judge_pairs(self._score_pairs(pairs))
        low, high = wilson_interval(metrics["accuracy"], len(pairs))
        lengths = torch.tensor([[len(row.ids) for row in pair.rows] for pair in pairs])
        longer_wins = share_won(*lengths.T)
        message = (
            f"The reward model gets {metrics['accuracy']:.1%} of {len(pairs):,} held-out pairs right "
            f"(95% interval {low:.1%} to {high:.1%}). 'The longer reply wins' gets {longer_wins:.1%}."
        )
        if at_chance := low <= 0.5:
            message += " That could be chance, and PPO would then learn nothing of use from it."
        self.context.folder.append_event(Noted(level="warning" if at_chance else "info", message=message))
        return metrics | {"accuracy_low": low, "accuracy_high": high, "longer_wins": longer_wins, "pairs": len(pairs)}

    def export(self, folder: Path) -> Probe:
        sample = epoch_batch(self.prepared.train, CENTRING_PAIRS, self.stage.seed, step=1)
        self.head.offset.sub_(self._score_pairs(sample).mean())
        self.save(folder)
        rows = probe_rows(pair.rows[0].ids for pair in self.prepared.train)
        scores = self._score([Tokens.read_at_end(np.array(row, np.int32)) for row in rows])
        return Probe(rows=rows, outputs=scores.tolist())

    def save_text_settings(self, folder: Path) -> None:
        self.prepared.chat.pad_apart_from_closing()
        save_tokenizer(self.prepared.chat.tokenizer, folder)

    def _score(self, rows: Sequence[Tokens]) -> Tensor:
        return torch.cat(self.backbone.measure(self.role, rows, lambda _, states: self.head(states)))

    def _score_pairs(self, pairs: Sequence[Example]) -> Tensor:
        return self._score([row for pair in pairs for row in pair.rows]).view(-1, 2)
