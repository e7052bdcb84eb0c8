"""GRPO: several replies to each prompt, each pushed up or down by how it scored against the others. It has no critic.

The loss is TRL's default: a mean over the batch's tokens, with the KL estimate weighted by the probability ratio.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Grpo
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.stages.reinforcing import ReinforcingStage
from onecard.pipeline.train import losses
from onecard.pipeline.train.experience import Experience
from onecard.pipeline.train.loop import Progress
from onecard.pipeline.train.optimiser import Optimiser


class GrpoStage(ReinforcingStage):
    stage: Grpo

    def __init__(self, context: Context, stage: Grpo, prepared: Prepared) -> None:
        super().__init__(context, stage, prepared)
        self.optimiser = Optimiser(self.policy.tensors(), stage, self.device)

    def update(self, step: int) -> Progress:
        size = self.stage.group_size
        with self.device.phase("rollout"):
            episodes = self.roll_out([prompt for prompt in self.prompts(step) for _ in range(size)], step)
        with self.device.phase("score"):
            scores, described = self.score(episodes, step)
        with self.device.phase("estimate"):
            experience = self.estimate_advantages(episodes, scores)
        with self.device.phase("learn"):
            learnt = self.learn(experience, step)
        tied = (scores.view(-1, size).std(1) == 0).double().mean().item()
        return Progress(learnt | described | {"tied_groups": tied}, self.samples(episodes, scores))

    def estimate_advantages(self, episodes: Sequence[Episode], scores: Tensor) -> Experience:
        old, reference = self.old_logprobs(episodes), self.logprobs_of(self.reference, episodes)
        by_episode = zip(old, reference, losses.group_advantages(scores, self.stage.group_size), strict=True)
        numbers = [torch.stack(torch.broadcast_tensors(*each), 1) for each in by_episode]
        kl = (torch.cat(old) - torch.cat(reference)).sum().item() / len(episodes)
        return Experience([episode.actions for episode in episodes], numbers, kl)

    def accumulate(self, experience: Experience, minibatch: list[int]) -> Metrics:
        stage = self.stage
        beta = stage.beta * self.policy_has_moved()
        tokens = sum(len(experience.actions[episode].read) for episode in minibatch)
        totals = torch.zeros(4, device=self.device.place)
        for episodes, states in self.policy_passes(experience, minibatch):
            old, reference, advantages = experience.of(episodes, self.device.place)
            logprobs = self.logprobs(self.policy, [experience.actions[episode] for episode in episodes], states)
            log_ratios, drift = self.log_ratios(logprobs, old), (logprobs - old).sum() / len(minibatch)
            penalty = losses.step_kl(reference - logprobs) * log_ratios.exp()
            terms = losses.policy_loss(log_ratios, advantages, stage.clip) + beta * penalty
            loss = self.optimiser.accumulate(terms.sum() / tokens)
            moved, clipped = losses.step_kl(log_ratios).sum(), (log_ratios.expm1().abs() > stage.clip).sum()
            totals += torch.stack([loss, moved / tokens, clipped / tokens, drift]).detach()
        return dict(zip(("loss", "step_kl", "clipped", "drift"), totals.tolist(), strict=True))
