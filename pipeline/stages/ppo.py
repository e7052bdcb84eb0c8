"""PPO with a per-token KL penalty. Policy, reference, reward and critic all run on the one backbone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.model.roles import Head
from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Ppo
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.stages.reinforcing import ReinforcingStage
from onecard.pipeline.train import losses
from onecard.pipeline.train.experience import Experience, estimate
from onecard.pipeline.train.loop import Progress
from onecard.pipeline.train.optimiser import Optimiser

MOMENTUM = 0.5
"""With Adam's usual 0.9, the KL penalty acts ten updates late, and the KL overshoots to twice where it settles."""


class PpoStage(ReinforcingStage):
    stage: Ppo

    def __init__(self, context: Context, stage: Ppo, prepared: Prepared) -> None:
        super().__init__(context, stage, prepared)
        self.critic, value_head = self.policy, Head.zero(self.backbone.vocabulary.width)
        teacher = self.rewards.adapter_for_a_critic() if stage.critic == "adapter" else None
        self.taught = teacher is not None
        if stage.critic == "adapter":
            self.critic = (teacher.role if teacher else self.policy).trainable(self.device.place)
            value_head = teacher.head if teacher else value_head
        self.value_head = value_head.trainable(self.device.place)
        self.trunk_head = self.value_head if stage.critic == "head" else None

        trained = dict.fromkeys([*self.policy.tensors(), *self.critic.tensors(), *self.value_head.tensors()])
        self.optimiser = Optimiser(list(trained), stage, self.device, eps=1e-5, momentum=MOMENTUM)
        self.controls["beta"] = stage.beta
        if not stage.scale_scores:
            self.controls["spread"] = 1.0

    def update(self, step: int) -> Progress:
        """Each phase has the card to itself."""
        stage, beta = self.stage, self.controls["beta"]
        with self.device.phase("rollout"):
            episodes = self.roll_out(self.prompts(step), step)
        with self.device.phase("score"):
            scores, described = self.score(episodes, step)
        with self.device.phase("estimate"):
            # A confident reward model's scores are so far apart that they would drown the KL penalty.
            spread = self.controls.setdefault("spread", max(1.0, 2 * scores.std(correction=0).item()))
            experience = self.estimate_advantages(episodes, scores / spread, beta)
        with self.device.phase("learn"):
            learnt = self.learn(experience, step)
        if stage.adaptive_kl and np.isfinite(experience.kl):
            beta_next = losses.adapted_beta(beta, experience.kl, stage.kl_target, len(episodes), stage.kl_horizon)
            self.controls["beta"] = beta_next
        return Progress(learnt | described | {"beta": beta}, self.samples(episodes, scores))

    def values(self, states: Tensor) -> Tensor:
        """A critic that starts as the reward model speaks in its units, and is scaled as its scores are."""
        return self.value_head(states) / (self.controls.get("spread", 1.0) if self.taught else 1.0)

    def estimate_advantages(self, episodes: Sequence[Episode], scores: Tensor, beta: float) -> Experience:
        actions, values = [episode.actions for episode in episodes], [episode.values for episode in episodes]
        if self.critic is not self.policy:
            values = self.backbone.measure(self.critic, actions, lambda _, states: self.values(states))
        reference = self.logprobs_of(self.reference, episodes)
        untold = scores.min() == scores.max() and not self.policy_has_moved()
        return estimate(
            actions,
            scores,
            logprobs=reference if untold else self.old_logprobs(episodes),
            reference_logprobs=reference,
            values=values,
            beta=beta,
            stage=self.stage,
        )

    def accumulate(self, experience: Experience, minibatch: list[int]) -> Metrics:
        stage = self.stage
        tokens = sum(len(experience.actions[episode].read) for episode in minibatch)
        totals = torch.zeros(5, device=self.device.place)
        for episodes, states in self.policy_passes(experience, minibatch):
            rows = [experience.actions[episode] for episode in episodes]
            old, old_values, advantages, returns = experience.of(episodes, self.device.place)
            logprobs = self.logprobs(self.policy, rows, states)
            log_ratios, drift = self.log_ratios(logprobs, old), (logprobs - old).sum() / len(minibatch)
            policy_loss = losses.policy_loss(log_ratios, advantages, stage.clip).sum() / tokens
            if self.critic is not self.policy:
                # Backward now, so that only one role's activations exist at a time.
                policy_loss = self.optimiser.accumulate(policy_loss)
                states = self.backbone.states(self.critic, rows)
            value_loss = losses.value_loss(self.values(states), old_values, returns, stage.value_clip).sum() / tokens
            self.optimiser.accumulate(policy_loss + stage.value_weight * value_loss)
            moved, clipped = losses.step_kl(log_ratios).sum(), (log_ratios.expm1().abs() > stage.clip).sum()
            totals += torch.stack([policy_loss, value_loss, moved / tokens, clipped / tokens, drift]).detach()
        report = dict(zip(("policy_loss", "value_loss", "step_kl", "clipped", "drift"), totals.tolist(), strict=True))
        return report | {"loss": report["policy_loss"] + stage.value_weight * report["value_loss"]}
