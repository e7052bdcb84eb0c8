"""All that can be known of a stage without its weights: its examples, its steps and its plan.

The check at submission and the stage itself both come through here, so what was accepted is what runs.
"""

import math
from dataclasses import dataclass
from itertools import chain, islice

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.examples import Example, Examples, tokenize
from onecard.pipeline.data.splits import hold_out, unseen
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.planner import Plan, Planner, Shape, Workload, number_bytes
from onecard.pipeline.model.anatomy import shape_of
from onecard.pipeline.model.classifier import find_label
from onecard.pipeline.model.loading import load_config, load_tokenizer, skeleton
from onecard.pipeline.protocol import Order
from onecard.pipeline.spec import Ppo, Reward, Training

DEFAULT_MAX_LENGTH = 1024
SMALLEST_QUANTIZED_CLASSIFIER = 10**9
"""Parameters. A smaller one would lose accuracy for little memory."""


@dataclass(frozen=True, kw_only=True)
class Guest:
    """A reward model that is not on the stage's backbone."""

    location: str
    quantized: bool
    bytes: int
    label: int = 0


@dataclass(frozen=True, kw_only=True)
class Prepared:
    base: str
    chat: Chat
    train: list[Example]
    held_out: list[Example]
    steps: int
    """0 if that takes rows that were not read."""
    guest: Guest | None
    planner: Planner
    plan: Plan
    notes: list[str]


def base_of(order: Order, index: int) -> str:
    stage = order.job.stages[index]
    return order.inputs.models[stage.model if isinstance(stage, Reward) and stage.model else order.job.model]


def causal_shape(location: str) -> Shape:
    config = load_config(location)
    if getattr(config, "quantization_config", None):
        raise JobError(f"{location} is already quantised. Name the 16-bit model; onecard quantises it as it loads.")
    model = skeleton(AutoModelForCausalLM, config)
    # transformers will wrap an encoder as a causal model, in which every token can see the next.
    if not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size"):
        raise JobError(f"{location} is an encoder, not a causal language model.")
    return shape_of(model)


def prepare(order: Order, stage: Training, most_rows: int | None = None) -> Prepared:
    """With `most_rows`, a larger dataset is judged by its start, and planned for as if a row had `max_length`."""
    base = base_of(order, order.index)
    shape, chat = causal_shape(base), Chat(load_tokenizer(base), order.job.template)
    if len(chat.tokenizer) > shape.vocabulary:
        raise JobError(f"{base} has {len(chat.tokenizer):,} tokens, and embeddings for only {shape.vocabulary:,}.")
    if isinstance(stage, Reward):
        skeleton(AutoModelForSequenceClassification, load_config(base))  # Or its adapter would never load.
    limit = _row_limit(stage, shape, chat)

    def read(names: list[str]) -> Examples:
        rows = chain.from_iterable(read_rows(order.inputs.datasets[name], stage.data_kind) for name in names)
        examples = tokenize(islice(rows, most_rows), chat, limit)
        if names and not examples.kept:
            files = ", ".join(order.inputs.datasets[name].name for name in names)
            raise JobError(f"no row of {files} can be used: {'; '.join(examples.losses())}.")
        return examples

    data, eval_data = read(stage.data), read(stage.eval_data)
    whole = all(len(part.kept) + part.skipped.total() != most_rows for part in (data, eval_data))
    train, held_out = data.kept, eval_data.kept
    if isinstance(stage, Reward) and not held_out:
        train, held_out = hold_out(train, stage.seed)
    elif not isinstance(stage, Ppo):
        held_out = unseen(held_out, train)
        if repeated := len(eval_data.kept) - len(held_out):
            eval_data.skipped["also in the training data"] = repeated

    guest = _guest(order, stage) if isinstance(stage, Ppo) else None
    work = _workload(stage, train + held_out, chat, 0 if whole else limit, guest)
    planner = Planner(order.job, shape, work, order.card)
    scope = "" if whole else f" (first {most_rows:,} rows)"
    parts = {"data": data, "eval_data": eval_data}
    return Prepared(
        base=base,
        chat=chat,
        train=train,
        held_out=held_out,
        steps=stage.steps or (_steps(stage, len(train)) if whole else 0),
        guest=guest,
        planner=planner,
        plan=planner.plan(),
        notes=[f"{name}{scope}: {'; '.join(part.losses())}." for name, part in parts.items() if part.losses()],
    )


def _row_limit(stage: Training, shape: Shape, chat: Chat) -> int:
    """The most tokens that a row from the data may have."""
    positions = shape.positions or math.inf
    max_length = stage.max_length or int(min(DEFAULT_MAX_LENGTH, positions))
    if max_length > positions:
        raise JobError(f"max_length is {max_length:,}, and the model has {positions:,} positions.")
    if not isinstance(stage, Ppo):
        return max_length
    # A reply that was cut off is closed before it is scored.
    limit = int(min(max_length, positions - len(chat.closing))) - stage.max_new_tokens
    if limit < 1:
        raise JobError(f"max_new_tokens is {stage.max_new_tokens:,}, which leaves no prompt within {max_length:,}.")
    return limit


def _steps(stage: Training, examples: int) -> int:
    per_epoch = examples / stage.batch_size
    return math.ceil(round((stage.epochs or 1) * (per_epoch if isinstance(stage, Ppo) else math.ceil(per_epoch)), 6))


def _guest(order: Order, stage: Ppo) -> Guest | None:
    job, label = order.job, 0
    if stage.reward:
        location = order.inputs.models[stage.reward.model]
        label = find_label(load_config(location), stage.reward.label)
        load_tokenizer(location)
    else:
        location = base_of(order, order.source(("reward",)))
        if location == base_of(order, order.index):
            return None
    shape = shape_of(skeleton(AutoModelForSequenceClassification, load_config(location)))
    # An adapter has to meet its base as it was trained on it.
    quantized = job.quantization == "nf4" and (not stage.reward or shape.parameters >= SMALLEST_QUANTIZED_CLASSIFIER)
    size = shape.weight_bytes(number_bytes(job), quantized=quantized)
    return Guest(location=location, quantized=quantized, bytes=size, label=label)


def _workload(stage: Training, examples: list[Example], chat: Chat, at_least: int, guest: Guest | None) -> Workload:
    longest = max(at_least, *(len(row.ids) for example in examples for row in example.rows))
    if not isinstance(stage, Ppo):
        group = longest * (2 if isinstance(stage, Reward) else 1)
        return Workload(longest=longest, largest_group=group, batch_tokens=group * stage.batch_size)
    longest += stage.max_new_tokens + len(chat.closing)
    return Workload(
        longest=longest,
        largest_group=longest,
        batch_tokens=longest * stage.batch_size,
        trained_roles=2 if stage.critic == "adapter" else 1,
        frozen_roles=2 if guest else 3,  # The reference, the rollout's copy of the policy, and the reward.
        episodes=stage.batch_size,
        visitor_bytes=guest.bytes if guest else 0,
    )
