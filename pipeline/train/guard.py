"""Watches a policy's rollouts for a collapse, and holds the last weights that showed no sign of one.

Steps are judged in rounds, which are as many as it takes to have enough replies to enough prompts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Reinforcing
from onecard.pipeline.train.checkpoints import State
from onecard.pipeline.train.collapse import Fingerprint, describe, worst_sign

ROUND_REPLIES, ROUND_PROMPTS = 32, 16
MOST_BAD_ROUNDS = 5
"""In a row."""
SOUND = 1 / 3
"""The severity under which weights are worth going back to."""


@dataclass
class Watch:
    """All that outlasts a resume."""

    first: Metrics = field(default_factory=dict)
    replies: list[tuple[int, int, int, bool, bool]] = field(default_factory=list)
    log_ratio: float = 0.0
    """Like `replies`, of the round so far."""
    bad_rounds: int = 0
    seen: str = ""
    remedy: str = ""
    good_step: int = 0
    good_metrics: Metrics = field(default_factory=dict)
    good_weights: list[Tensor] = field(default_factory=list)


class Guard:
    def __init__(self, stage: Reinforcing, weights: Sequence[Tensor]) -> None:
        self.watch, self._weights = Watch(), weights
        self._round_steps = math.ceil(max(ROUND_REPLIES / stage.batch_size, ROUND_PROMPTS / stage.prompts_per_step))
        self._sampler: tuple[Metrics, list[Tensor]] | None = None

    @property
    def alarmed(self) -> bool:
        return self.watch.bad_rounds > 0

    @property
    def fired(self) -> bool:
        return self.watch.bad_rounds >= MOST_BAD_ROUNDS

    def before_step(self, step: int, metrics: Metrics) -> None:
        """A rollout vouches for the weights that sampled it, and not for those that its update leaves."""
        if step % self._round_steps == 0:
            self._sampler = metrics, [weight.detach().to("cpu", copy=True) for weight in self._weights]

    def observe(self, step: int, replies: Sequence[Fingerprint], kl: float) -> None:
        watch, log_ratio = self.watch, kl * len(replies) if math.isfinite(kl) else 0.0
        pooled = [*map(Fingerprint._make, watch.replies), *replies]
        watch.replies, watch.log_ratio = [(*reply,) for reply in pooled], watch.log_ratio + log_ratio
        if not watch.first and len(pooled) >= ROUND_REPLIES:
            watch.first = describe(pooled)
        if self._sampler is None:
            return
        sign = worst_sign(pooled, watch.log_ratio, watch.first)
        watch.bad_rounds = watch.bad_rounds + 1 if sign.severity >= 1 else 0
        watch.seen, watch.remedy = sign.seen, sign.remedy
        # The round's earlier steps must not hide a collapse in its last.
        if max(sign.severity, worst_sign(replies, log_ratio, watch.first).severity) < SOUND:
            watch.good_step, (watch.good_metrics, watch.good_weights) = step - 1, self._sampler
        watch.replies, watch.log_ratio, self._sampler = [], 0.0, None

    @torch.no_grad()
    def go_back(self) -> None:
        for weight, good in zip(self._weights, self.watch.good_weights, strict=True):
            weight.copy_(good)

    def verdict(self) -> str:
        watch = self.watch
        onward = (
            f"Step {watch.good_step:,} is the last good one, and is kept. Resuming the job ends this stage there and "
            "runs the rest. To train on from it, give a new job 'policy: {job: ID, checkpoint: newest}'."
            if watch.good_step
            else "No step is good enough to keep, so submit the job again with those changes."
        )
        return (
            f"The policy has collapsed: {watch.seen}, and it has been so for {MOST_BAD_ROUNDS * self._round_steps} "
            f"steps. {watch.remedy} {onward} 'guards: false' turns this check off."
        )

    def warning(self) -> str:
        return f"The policy may have been collapsing as the stage ended: {self.watch.seen}. {self.watch.remedy}"

    def state(self) -> State:
        return dict(vars(self.watch))

    def restore(self, state: State) -> None:
        self.watch = Watch(**state)
