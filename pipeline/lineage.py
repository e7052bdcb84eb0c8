"""Which backbone, adapter and tokenizer each stage of a job starts from. It reads no file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onecard.pipeline.errors import JobError
from onecard.pipeline.inputs import Inputs
from onecard.pipeline.spec import (
    AnyReward,
    ApplyDelta,
    Classifier,
    EarlierJob,
    Evaluate,
    Job,
    JobReward,
    Merge,
    OnPolicy,
    Part,
    Reinforcing,
    Reward,
    Rule,
    Stage,
    StageReward,
    Training,
)

RewardModel = Classifier | JobReward | StageReward


@dataclass(frozen=True)
class Source:
    """A model's or an adapter's folder."""

    name: str
    """One of `Inputs.models`."""
    stage: int | None = None
    """The stage that writes it, if it does not exist yet. `name` then stands in for it, and has the same shape."""


@dataclass(frozen=True, kw_only=True)
class Learnt:
    """A policy or a reward model."""

    base: Source
    adapter: Source | None = None
    tokenizer: str
    """The one of `Inputs.models` that its tokenizer began as."""

    @property
    def newest(self) -> Source:
        return self.adapter or self.base


@dataclass(frozen=True)
class Lineage:
    job: Job
    bases: Mapping[str, str]
    """As in `Inputs`."""

    def start(self, index: int) -> Learnt:
        """What a stage trains on, exports, or compares the policy with."""
        match stage := self.job.stages[index]:
            case Evaluate():
                return self._before(index)
            case Reward(model=str(name)):
                return self._named(name)
            case Reward():
                return replace(self.policy(index), adapter=None)
            case Merge(export="reward"):
                return self._named(stage.reward.name("reward")) if stage.reward else self.reward(index)
            case OnPolicy(policy=EarlierJob() as earlier):
                return self._named(earlier.name("policy"))
        policy = self.policy(index)
        if isinstance(stage, Merge) and policy.newest == Source(policy.base.name):
            raise JobError("There is no policy to merge. Put an 'sft' or 'ppo' stage before it.")
        return policy

    def made(self, index: int) -> Learnt:
        """For `evaluate`, the policy that it judges."""
        stage = self.job.stages[index]
        if isinstance(stage, Evaluate):
            return self._named(stage.policy.name("policy")) if stage.policy else self.policy(index)
        if isinstance(stage, ApplyDelta):
            return Learnt(base=Source(stage.delta, index), tokenizer=self.job.tokenizer or stage.delta)
        start = self.start(index)
        if isinstance(stage, Training) and stage.full:
            return replace(start, base=Source(start.base.name, index), adapter=None)
        return replace(start, adapter=Source(start.newest.name, index))

    def policy(self, before: int) -> Learnt:
        if (index := self.maker("policy", before)) is not None:
            return self.made(index)
        given = self._named(self.job.model_name)
        return replace(given, tokenizer=self.job.tokenizer or given.tokenizer)

    def reward(self, before: int) -> Learnt:
        index = self.maker("reward", before)
        assert index is not None  # The schema has made sure.
        return self.made(index)

    def maker(self, part: Part, before: int) -> int | None:
        """The last stage that made one."""
        return next((index for index in reversed(range(before)) if part_made(self.job.stages[index]) == part), None)

    def trained_by(self, index: int) -> int | None:
        """The stage of this job whose work an `evaluate` stage judges."""
        stage = self.job.stages[index]
        return None if isinstance(stage, OnPolicy) and stage.policy else self.job.policy_stage(index)

    def trainer(self, index: int) -> Training | None:
        stage = None if (found := self.trained_by(index)) is None else self.job.stages[found]
        return stage if isinstance(stage, Training) else None

    def training_rewards(self, index: int) -> list[AnyReward]:
        """What a stage learns from. For `evaluate`, what its policy learnt from, or else the newest reward model."""
        stage, trainer = self.job.stages[index], self.trained_by(index)
        if isinstance(stage, Evaluate) and trainer is not None and isinstance(self.job.stages[trainer], Reinforcing):
            return self.training_rewards(trainer)
        if isinstance(stage, Reinforcing) and stage.reward:
            return stage.reward
        if isinstance(stage, Reinforcing | Evaluate) and (newest := self.maker("reward", index)) is not None:
            return [StageReward(stage=newest + 1)]
        return []

    def rewards(self, index: int) -> list[AnyReward]:
        """All that a stage scores with: its training rewards, and then any judge's."""
        stage = self.job.stages[index]
        return self.training_rewards(index) + (stage.reward if isinstance(stage, Evaluate) else [])

    def reward_models(self, index: int) -> list[tuple[RewardModel, Learnt]]:
        return [(one, self._reward_model(one)) for one in self.rewards(index) if not isinstance(one, Rule)]

    def folder(self, source: Source, inputs: Inputs, job_folder: Path) -> Path:
        if source.stage is None:
            return Path(inputs.models[source.name])
        return job_folder / output_path(self.job, source.stage)

    def _before(self, index: int) -> Learnt:
        """The policy as its last training stage received it. If that was in another job, with no training at all."""
        after, trainer = self.made(index), self.trained_by(index)
        if trainer is not None:
            return self.start(trainer)
        if after.adapter:
            return replace(after, adapter=None)
        if after.base.name not in self.job.earlier():
            raise JobError("There is no policy to evaluate. Put a stage that trains one before it.")
        return replace(self._named(self.job.model_name), tokenizer=after.tokenizer)

    def _reward_model(self, one: RewardModel) -> Learnt:
        if isinstance(one, StageReward):
            return self.made(one.stage - 1)
        return self._named(one.model if isinstance(one, Classifier) else one.name("reward"))

    def _named(self, name: str) -> Learnt:
        if name in self.bases:
            return Learnt(base=Source(self.bases[name]), adapter=Source(name), tokenizer=name)
        return Learnt(base=Source(name), tokenizer=name)


def part_made(stage: Stage) -> Part | None:
    if isinstance(stage, Training):
        return "policy" if isinstance(stage, OnPolicy) else "reward"
    return "policy" if isinstance(stage, ApplyDelta) else None


def output_name(job: Job, index: int) -> str:
    stage = job.stages[index]
    if isinstance(stage, Evaluate):
        return "report"
    return "adapter" if isinstance(stage, Training) and not stage.full else "model"


def output_path(job: Job, index: int) -> str:
    """Within the job's folder, such as `1-sft/adapter`."""
    return f"{job.stage_name(index)}/{output_name(job, index)}"
