"""What a stage asks of the card at its worst, worked out from the job alone and what is known of its inputs."""

import math
from dataclasses import dataclass

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.facts import Facts, Lengths, Shape
from onecard.pipeline.spec import Job, Ppo, Reward, Training

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Guest:
    """A reward model that is not on the stage's backbone."""

    name: str
    shape: Shape
    quantized: bool
    adapted: bool
    """Whether it is a reward stage's adapter on that base."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    stage: Training
    shape: Shape
    lengths: Lengths
    number_bytes: int
    quantized: bool
    rank: int
    guest: Guest | None

    @property
    def steps(self) -> int:
        per_epoch = self.lengths.examples / self.stage.batch_size
        per_epoch = per_epoch if isinstance(self.stage, Ppo) else math.ceil(per_epoch)
        return self.stage.steps or max(1, math.ceil(round((self.stage.epochs or 1) * per_epoch, 6)))

    @property
    def rows_per_example(self) -> int:
        return 2 if isinstance(self.stage, Reward) else 1

    @property
    def needs_logits(self) -> bool:
        return not isinstance(self.stage, Reward)

    @property
    def episodes(self) -> int:
        return self.stage.batch_size if isinstance(self.stage, Ppo) else 0

    @property
    def new_tokens(self) -> int:
        return self.stage.max_new_tokens if isinstance(self.stage, Ppo) else 0

    @property
    def examples_per_optimiser_step(self) -> int:
        minibatch = self.stage.minibatch_size if isinstance(self.stage, Ppo) else None
        return min(self.stage.batch_size, minibatch or self.stage.batch_size)

    @property
    def trained_roles(self) -> int:
        return 2 if isinstance(self.stage, Ppo) and self.stage.critic == "adapter" else 1

    @property
    def frozen_roles(self) -> int:
        """PPO's reference, and its reward unless that is a guest."""
        return 0 if not self.episodes else 1 if self.guest else 2

    @property
    def adapter_parameters(self) -> int:
        return self.shape.adapter_parameters(self.rank)


def number_bytes(job: Job) -> int:
    return 4 if job.precision == "fp32" else 2


def base_name(job: Job, index: int) -> str:
    stage = job.stages[index]
    return stage.model if isinstance(stage, Reward) and stage.model else job.model


def max_length(stage: Training, shape: Shape) -> int:
    length = stage.max_length or min(DEFAULT_MAX_LENGTH, shape.positions or DEFAULT_MAX_LENGTH)
    if shape.positions and length > shape.positions:
        raise JobError(f"max_length of {stage.kind} is {length:,}, and the model has {shape.positions:,} positions.")
    if isinstance(stage, Ppo) and stage.max_new_tokens >= length:
        raise JobError(f"max_new_tokens is {stage.max_new_tokens:,}, which leaves no prompt within {length:,}.")
    return length


def workload_of(job: Job, index: int, facts: Facts) -> Workload:
    """For a job whose `auto` settings are settled."""
    stage, shape = job.stages[index], facts.shapes[base_name(job, index)]
    assert isinstance(stage, Training)
    return Workload(
        stage=stage,
        shape=shape,
        lengths=_lengths(stage, shape, facts.lengths.get(index), sum(facts.rows.get(name, 0) for name in stage.data)),
        number_bytes=number_bytes(job),
        quantized=job.quantization == "nf4",
        rank=job.lora.rank,
        guest=_guest(job, index, stage, facts) if isinstance(stage, Ppo) else None,
    )


def _lengths(stage: Training, shape: Shape, known: Lengths | None, rows: int) -> Lengths:
    """What is known, within the stage's own limit; or else that limit throughout."""
    longest = max_length(stage, shape)
    largest = longest * (2 if isinstance(stage, Reward) else 1)
    read = 2 if isinstance(stage, Reward) else stage.max_new_tokens if isinstance(stage, Ppo) else longest
    if known is None:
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


def _guest(job: Job, index: int, stage: Ppo, facts: Facts) -> Guest | None:
    if reward := stage.reward:
        quantized = reward.quantization == "nf4"
        return Guest(name=reward.model, shape=facts.shapes[reward.model], quantized=quantized, adapted=False)
    quantized = job.quantization == "nf4"
    name = base_name(job, job.source(("reward",), before=index))
    # An adapter has to meet its base as it was trained on it.
    return None if name == job.model else Guest(name=name, shape=facts.shapes[name], quantized=quantized, adapted=True)
