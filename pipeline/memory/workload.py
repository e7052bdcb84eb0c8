"""What a stage asks of the card at its worst, worked out from the job alone and what is known of its inputs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from onecard.pipeline.errors import JobError
from onecard.pipeline.lineage import Learnt, Lineage, RewardModel
from onecard.pipeline.memory.facts import AdapterShape, Facts, Lengths, Shape, Storage, is_target
from onecard.pipeline.spec import (
    Classifier,
    Evaluate,
    Job,
    Ppo,
    Quantization,
    Reading,
    Reinforcing,
    Reward,
    Sft,
    Training,
)

DEFAULT_MAX_LENGTH = 1024
FEWEST_UPDATES = 32
REPLIES_A_STEP = 64
"""Of `evaluate`, from each policy. It saves its work and can give way after each step."""


@dataclass(frozen=True, kw_only=True)
class Judge:
    """One of a stage's reward models."""

    reward: RewardModel
    learnt: Learnt
    shape: Shape
    storage: Storage
    adapter_parameters: int
    guest: bool
    """If it is not an adapter on the stage's own backbone, it visits the device."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    stage: Reading
    shape: Shape
    lengths: Lengths
    number_bytes: int
    storage: Storage
    full: bool
    """Whether the policy or reward model has every weight of its own."""
    adapter: AdapterShape
    """The one that the stage receives or starts. In a full fine-tune only a reference has it."""
    dropout: bool
    judges: tuple[Judge, ...]

    def __post_init__(self) -> None:
        if isinstance(self.stage, Training) and self.stage.warmup_steps(self.steps) > self.steps:
            raise JobError(
                f"The warmup of {self.stage.kind} is {self.stage.warmup:,g} steps, and the stage has only "
                f"{self.steps:,}. Give it as a share, such as 0.03."
            )

    @property
    def steps(self) -> int:
        stage = self.stage
        if not isinstance(stage, Training):
            assert isinstance(stage, Evaluate)
            return math.ceil(stage.replies / REPLIES_A_STEP)
        if isinstance(stage, Reinforcing):
            per_epoch = self.lengths.examples / stage.prompts_per_step
            # A few prompts are not a little data, as every reply to them is new.
            per_epoch = per_epoch if stage.epochs else max(per_epoch, FEWEST_UPDATES)
        else:
            per_epoch = math.ceil(self.lengths.examples / stage.batch_size)
        return stage.steps or max(1, math.ceil(round((stage.epochs or 1) * per_epoch, 6)))

    @property
    def batch_size(self) -> int:
        assert isinstance(self.stage, Training | Evaluate)
        return self.stage.batch_size if isinstance(self.stage, Training) else min(self.stage.replies, REPLIES_A_STEP)

    @property
    def optimizer(self) -> str | None:
        return self.stage.optimizer if isinstance(self.stage, Training) else None

    @property
    def rows_per_example(self) -> int:
        return 2 if self.stage.data_kind == "preference" else 1

    @property
    def needs_logits(self) -> bool:
        return not isinstance(self.stage, Reward)

    @property
    def has_reference(self) -> bool:
        return not isinstance(self.stage, Sft | Reward)

    @property
    def episodes(self) -> int:
        return self.batch_size if self.new_tokens else 0

    @property
    def new_tokens(self) -> int:
        return new_tokens(self.stage)

    @property
    def examples_per_optimiser_step(self) -> int:
        minibatch = self.stage.minibatch_size if isinstance(self.stage, Reinforcing) else None
        return min(self.batch_size, minibatch or self.batch_size)

    @property
    def steps_twice(self) -> bool:
        """Whether the optimiser steps more than once on a rollout."""
        several = self.examples_per_optimiser_step < self.batch_size
        return isinstance(self.stage, Reinforcing) and (several or self.stage.ppo_epochs > 1)

    @property
    def trained_roles(self) -> int:
        return 2 if isinstance(self.stage, Ppo) and self.stage.critic == "adapter" else int(bool(self.optimizer))

    @property
    def matrix_bytes(self) -> int:
        """Of all the layers, unquantised."""
        return self.shape.layers * self.shape.layer_parameters * self.number_bytes

    @cached_property
    def guests(self) -> list[Judge]:
        return [judge for judge in self.judges if judge.guest]

    @cached_property
    def role_parameters(self) -> int:
        """Of the role that the stage is run for."""
        return self.shape.parameters if self.full else self.shape.adapter_parameters(self.adapter)

    @cached_property
    def trained_parameters(self) -> int:
        """A critic starts as a copy of the policy or of a reward adapter."""
        critic = max([self.role_parameters, *self._reward_adapters])
        return sum([self.role_parameters, critic][: self.trained_roles])

    @cached_property
    def frozen_parameters(self) -> int:
        """The reference, the reward adapters, and a policy that is only evaluated."""
        reference = self.shape.adapter_parameters(self.adapter) * self.has_reference
        return reference + sum(self._reward_adapters) + self.role_parameters * (not self.trained_roles)

    @property
    def _reward_adapters(self) -> list[int]:
        return [judge.adapter_parameters for judge in self.judges if not judge.guest]


def number_bytes(job: Job) -> int:
    return 4 if job.precision == "fp32" else 2


def storage_of(job: Job, shape: Shape, stated: str | None = None) -> Storage:
    kind = stated or job.quantization
    return shape.stored_as or Storage(cast(Quantization, kind), job.double_quantization)


def adapter_of(job: Job, learnt: Learnt, facts: Facts) -> AdapterShape:
    """Its own, if it came with one. Otherwise the one that this job gives it."""
    if isinstance(given := facts.shapes[learnt.newest.name], AdapterShape):
        return given
    names = *given.projection_names, *given.other_projection_names
    if unknown := [target for target in job.lora.targets if not any(is_target(name, [target]) for name in names)]:
        raise JobError(
            f"The layers of {learnt.base.name} have no {unknown[0]!r} to adapt. They have {', '.join(names)}."
        )
    return AdapterShape(rank=job.lora.rank, targets=() if given.other_projection_names else tuple(job.lora.targets))


def new_tokens(stage: Reading) -> int:
    """Of a settled stage's longest reply, or 0 if it samples none."""
    return stage.max_new_tokens or 0 if isinstance(stage, Reinforcing | Evaluate) else 0


def max_length(stage: Reading, shape: Shape) -> int:
    length = stage.max_length or min(DEFAULT_MAX_LENGTH, shape.positions or DEFAULT_MAX_LENGTH)
    if shape.positions and length > shape.positions:
        raise JobError(f"max_length of {stage.kind} is {length:,}, and the model has {shape.positions:,} positions.")
    if new_tokens(stage) >= length:
        raise JobError(f"max_new_tokens is {new_tokens(stage):,}, which leaves no prompt within {length:,}.")
    return length


def require_rows_to_train_on(stage: Training, held_out: int, rows: int) -> None:
    """`rows` is 0 where they have not been counted."""
    if held_out >= rows > 0:
        raise JobError(
            f"The eval_size of {stage.kind} would hold out {held_out:,} of {rows:,} rows, and leave none to train on. "
            "Lower it."
        )


def workload_of(job: Job, index: int, facts: Facts) -> Workload:
    """For a job whose `auto` settings are settled."""
    stage, lineage = job.stages[index], Lineage(job, facts.bases)
    assert isinstance(stage, Reading)
    start, made = lineage.start(index), lineage.made(index)
    unseen, full = facts.new_tokens.get(index, len(job.added_tokens)), made.adapter is None
    shape = facts.shape(start.base.name).with_tokens(unseen)
    adapter = AdapterShape(rank=0) if full and not start.adapter else adapter_of(job, start if full else made, facts)
    storage = Storage() if full else storage_of(job, shape)
    rows = sum(facts.rows.get(name, 0) for name in stage.data)
    return Workload(
        stage=stage,
        shape=shape,
        lengths=_lengths(stage, shape, facts.lengths.get(index), min(rows, stage.max_rows or rows)),
        number_bytes=number_bytes(job),
        storage=storage,
        full=full,
        adapter=replace(adapter, token_rows=max(adapter.token_rows, unseen * (2 if shape.output_parameters else 1))),
        dropout=job.lora.dropout > 0 and isinstance(stage, Sft | Reward),
        judges=tuple(_judge(job, *model, start, facts) for model in lineage.reward_models(index)),
    )


def _lengths(stage: Reading, shape: Shape, known: Lengths | None, rows: int) -> Lengths:
    """What is known, within the stage's own limit; or else that limit throughout."""
    longest = max_length(stage, shape)
    largest = longest * (2 if stage.data_kind == "preference" else 1)
    read = 2 if isinstance(stage, Reward) else new_tokens(stage) or largest
    if known is None:
        if isinstance(stage, Training) and isinstance(stage.eval_size, float):
            require_rows_to_train_on(stage, int(stage.eval_size), rows)
        return Lengths(
            examples=rows, longest_row=longest, largest_example=largest, mean_example=largest, most_read=read
        )
    return Lengths(
        examples=known.examples,
        longest_row=min(longest, known.longest_row),
        largest_example=min(largest, known.largest_example),
        mean_example=min(largest, known.mean_example),
        most_read=min(read, known.most_read),
    )


def _judge(job: Job, reward: RewardModel, learnt: Learnt, policy: Learnt, facts: Facts) -> Judge:
    shape = facts.shape(learnt.base.name)
    # An adapter has to meet its base as it was trained on it, and a full fine-tune was trained unquantised.
    stated = reward.quantization if isinstance(reward, Classifier) else None if learnt.adapter else "none"
    return Judge(
        reward=reward,
        learnt=learnt,
        shape=shape,
        storage=storage_of(job, shape, stated),
        adapter_parameters=shape.adapter_parameters(adapter_of(job, learnt, facts)) if learnt.adapter else 0,
        guest=learnt.adapter is None or learnt.base != policy.base,
    )
