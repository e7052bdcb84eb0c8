"""What PPO and GRPO share: a policy that samples, rewards that score, and epochs of minibatches over a rollout."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.data.examples import Example
from onecard.pipeline.data.splits import full_batch
from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.memory.footprint import PROBE_ROWS
from onecard.pipeline.model.kept_prompts import KeptPrompts
from onecard.pipeline.model.reloading import Probe
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.sampling import Sampling
from onecard.pipeline.preparation import Prepared
from onecard.pipeline.protocol import Metrics, Sample
from onecard.pipeline.rules.calling import TrainerState
from onecard.pipeline.spec import Reinforcing
from onecard.pipeline.stages.context import Context
from onecard.pipeline.stages.episodes import Episode
from onecard.pipeline.stages.reward_check import require_better_than_chance
from onecard.pipeline.stages.rewards import Rewards
from onecard.pipeline.stages.rollouts import EVALUATION_STEP, Rollouts
from onecard.pipeline.stages.sources import Sources
from onecard.pipeline.stages.training import TrainingStage
from onecard.pipeline.train.collapse import Fingerprint, describe
from onecard.pipeline.train.experience import Experience
from onecard.pipeline.train.guard import Guard

SAMPLES_PER_STEP = 4
RECENT_EPISODES, MOST_RANKED_STEPS = 256, 10


class ReinforcingStage(TrainingStage):
    trunk_head: Head | None = None
    """A critic that reads the policy's own states, and so gets its values from the rollout."""

    def __init__(self, context: Context, stage: Reinforcing, prepared: Prepared) -> None:
        judges = prepared.planner.work.judges
        for judge in judges if stage.guards else ():
            require_better_than_chance(Sources(context), judge)
        self.rewards = Rewards(Sources(context), judges)
        super().__init__(context, prepared)
        self.stage, self.chat, self.temperature = stage, prepared.chat, stage.temperature
        self.policy, self.reference = self.role, self.received.role.frozen(self.device.place, self.device.dtype)
        self.rewards.attach(self.backbone, self.chat, self.resources, stage.batch_size)
        sampling = Sampling(
            temperature=stage.temperature, max_new_tokens=stage.max_new_tokens, stop_tokens=self.chat.stop_tokens
        )
        self.rollouts = Rollouts(self.backbone, sampling, stage.seed)
        self.minibatch_size = stage.minibatch_size or stage.batch_size
        self.steps_twice = prepared.planner.work.steps_twice
        self.guard = Guard(stage, self.policy.tensors()) if stage.guards else None
        if prepared.held_out and stage.eval_every:
            self.measure = "eval_reward"
        else:
            # Prompts that training has used serve nearly as well, since each reply to them is new.
            self.measure, self.ranked_every = "recent_reward", self._recent_steps
        self._step, self._first_checksums = 1, self.policy.checksums()
        self._kept: KeptPrompts | None = None
        self._replies: list[Fingerprint] = []

    @property
    def _recent_steps(self) -> int:
        steps = self.prepared.planner.work.steps
        return math.ceil(max(RECENT_EPISODES / self.stage.batch_size, steps / MOST_RANKED_STEPS))

    def policy_has_moved(self) -> bool:
        """Until it has, its KL is only rounding, which whitening or Adam would blow up into a whole step."""
        return not self.policy.checksums().equal(self._first_checksums)

    @abstractmethod
    def accumulate(self, experience: Experience, minibatch: list[int]) -> Metrics:
        """The gradient of the mean loss over the minibatch's tokens. `drift` is new over old, in nats a reply."""

    def prompts(self, step: int) -> list[Example]:
        return full_batch(self.prepared.train, self.stage.prompts_per_step, self.stage.seed, step)

    def roll_out(self, examples: Sequence[Example], step: int) -> list[Episode]:
        """Episodes to learn from."""
        self._kept = None
        if self.backbone.plan.keeps_prompts:
            self._kept = KeptPrompts(self.backbone, self.policy, [example.rows[0].ids for example in examples])
        return self.rollouts(self.policy, examples, step, self.trunk_head, self._kept)

    def score(self, episodes: Sequence[Episode], step: int) -> tuple[Tensor, Metrics]:
        stage, work, self._step = self.stage, self.prepared.planner.work, step
        epoch = (step - 1) * stage.prompts_per_step / work.lengths.examples
        parts = self.rewards.each(episodes, TrainerState(step - 1, work.steps, epoch))
        means = {f"reward_{number}": mean for number, mean in enumerate(parts.mean(1).tolist(), 1) if len(parts) > 1}
        cut_off = torch.tensor([not self.chat.ended(episode.reply) for episode in episodes])
        scores = self.rewards.total(parts) - stage.reward_baseline - stage.missing_eos_penalty * cut_off
        self._replies = [Fingerprint.of(each.prompt, each.reply, self.chat.reply_text(each.reply)) for each in episodes]
        return scores, means | describe(self._replies) | {
            "reward": scores.mean().item(),
            "ended": 1 - cut_off.double().mean().item(),
            "tokens": sum(len(episode.prompt) + len(episode.reply) for episode in episodes),
        }

    def logprobs(self, role: Role, rows: list[Tokens], states: Tensor) -> Tensor:
        return self.backbone.logprobs(role, rows, states, self.temperature)

    def logprobs_of(self, role: Role, episodes: Sequence[Episode]) -> list[Tensor]:
        return self.backbone.measure(role, [episode.actions for episode in episodes], partial(self.logprobs, role))

    def old_logprobs(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """Decoding rounds differently from a pass, which must not move the first minibatch's ratio from 1."""
        return self.logprobs_of(self.policy, episodes) if self.steps_twice else [each.logprobs for each in episodes]

    def log_ratios(self, logprobs: Tensor, old: Tensor) -> Tensor:
        """New over old. With one step to a rollout they are one policy's, so the ratio is exactly 1."""
        return logprobs - (old if self.steps_twice else logprobs.detach())

    def learn(self, experience: Experience, step: int) -> Metrics:
        reports = []
        for minibatch in self.minibatches(step):
            reports.append(self.accumulate(experience, minibatch))
            limit = self.stage.early_stop_kl
            if limit and len(reports) > 1 and reports[-1]["step_kl"] > limit:
                self.optimiser.discard_gradients()
                break
            self.optimiser.step()
        # The KL of the policy that learns. A faulty sampler drives it negative, which its own numbers would hide.
        kl = experience.kl + reports[0].pop("drift")
        return {name: float(np.mean([report[name] for report in reports])) for name in reports[0]} | {"kl": kl}

    def policy_passes(self, experience: Experience, minibatch: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Each pass's episodes, and the policy's states at their actions."""
        kept, self._kept = self._kept, None
        if kept:
            assert len(minibatch) == len(experience.actions)  # The planner keeps prompts for no other.
            yield from kept.finish(experience.actions)
            return
        for indices, rows in self.backbone.passes([[experience.actions[episode]] for episode in minibatch]):
            yield [minibatch[index] for index in indices], self.backbone.states(self.policy, rows)

    def minibatches(self, step: int) -> Iterator[list[int]]:
        shuffle, size = np.random.default_rng([self.stage.seed, step, self.stage.batch_size]), self.minibatch_size
        for _ in range(self.stage.ppo_epochs):
            order = shuffle.permutation(self.stage.batch_size).tolist()
            yield from (order[start : start + size] for start in range(0, len(order), size))

    def review(self, step: int, metrics: Metrics) -> Metrics:
        if self.guard:
            self.guard.observe(step, self._replies, metrics["kl"])
        recent = self.controls.get("recent_reward", 0.0)
        self.controls["recent_reward"] = recent + (metrics["reward"] - recent) / min(step, self._recent_steps)
        return metrics | {"recent_reward": self.controls["recent_reward"]}

    def samples(self, episodes: Sequence[Episode], scores: Tensor) -> list[Sample]:
        return [
            each.sample(self.chat, float(score))
            for each, score in zip(episodes, scores[:SAMPLES_PER_STEP], strict=False)
        ]

    def evaluate(self) -> Metrics:
        if not self.prepared.held_out:
            return {}
        return self.score(self.rollouts(self.policy, self.prepared.held_out, EVALUATION_STEP), self._step)[1]

    def export(self, folder: Path) -> Probe:
        episodes = self.rollouts(self.policy, self.prepared.train[:PROBE_ROWS], EVALUATION_STEP)
        return self.export_policy(folder, (each.actions.ids for each in episodes))
