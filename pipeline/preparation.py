"""All that can be known of a stage without its weights: its examples, its steps and its plan.

The check at submission and the stage itself both come through here, so what was accepted is what runs.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.examples import Example, Examples, tokenize
from onecard.pipeline.data.packing import fresh_tokens
from onecard.pipeline.data.splits import hold_out, unseen
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.facts import Facts, Lengths, Shape
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner
from onecard.pipeline.memory.workload import base_name, max_length, workload_of
from onecard.pipeline.model.anatomy import shape_of
from onecard.pipeline.model.classifier import find_label, is_classifier
from onecard.pipeline.model.loading import load_config, load_tokenizer, skeleton
from onecard.pipeline.protocol import Order
from onecard.pipeline.spec import Ppo, Reward, Training

MOST_ROWS = 10_000
"""Of a stage's data, how many rows are tokenised at submission, while the user waits."""


@dataclass(frozen=True, kw_only=True)
class StageData:
    base: str
    chat: Chat
    train: list[Example]
    held_out: list[Example]
    lengths: Lengths | None
    """None if some rows were not read."""
    rows_read: int
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Prepared(StageData):
    planner: Planner
    plan: Plan


def prepare(order: Order, stage: Training) -> Prepared:
    shapes = read_shapes(order.inputs.models)
    data = read_data(order, stage, shapes)
    assert data.lengths
    facts = Facts(shapes=shapes, lengths={order.index: data.lengths})
    planner = Planner(workload_of(order.job, order.index, facts), order.card)
    return Prepared(**vars(data), planner=planner, plan=planner.plan())


def read_shapes(locations: Mapping[str, str]) -> dict[str, Shape]:
    shapes = {}
    for name, location in locations.items():
        config = load_config(location)
        if getattr(config, "quantization_config", None):
            raise JobError(f"{name} is already quantised. Name the 16-bit model; onecard quantises it as it loads.")
        auto_class = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
        shapes[name] = shape_of(skeleton(auto_class, config))
    return shapes


def read_data(order: Order, stage: Training, shapes: Mapping[str, Shape], most_rows: int | None = None) -> StageData:
    name = base_name(order.job, order.index)
    base, shape = order.inputs.models[name], shapes[name]
    _check_models(order, stage, base)
    chat = Chat(load_tokenizer(base), order.job.template)
    if len(chat.tokenizer) > shape.vocabulary:
        raise JobError(f"{name} has {len(chat.tokenizer):,} tokens, and embeddings for only {shape.vocabulary:,}.")
    limit, added = max_length(stage, shape), 0
    if isinstance(stage, Ppo):
        # A reply that was cut off is closed before it is scored, and that must fit the model too.
        added = stage.max_new_tokens + len(chat.closing)
        limit = min(limit - stage.max_new_tokens, (shape.positions or limit + added) - added)

    def read(names: list[str]) -> Examples:
        rows = chain.from_iterable(read_rows(order.inputs.datasets[name], stage.data_kind) for name in names)
        examples = tokenize(islice(rows, most_rows), chat, limit)
        if names and not examples.kept:
            files = ", ".join(order.inputs.datasets[name].name for name in names)
            raise JobError(f"no row of {files} can be used: {'; '.join(examples.losses())}.")
        return examples

    data, eval_data = read(stage.data), read(stage.eval_data)
    rows_read = max(len(part.kept) + part.skipped.total() for part in (data, eval_data))
    whole = rows_read != most_rows
    train, held_out = data.kept, eval_data.kept
    if isinstance(stage, Reward) and not held_out:
        train, held_out = hold_out(train, stage.seed)
    elif not isinstance(stage, Ppo):
        held_out = unseen(held_out, train)
        if repeated := len(eval_data.kept) - len(held_out):
            eval_data.skipped["also in the training data"] = repeated
    scope = "" if whole else f" (first {most_rows:,} rows)"
    parts = {"data": data, "eval_data": eval_data}
    return StageData(
        base=base,
        chat=chat,
        train=train,
        held_out=held_out,
        lengths=_measure(train, held_out, added) if whole else None,
        rows_read=rows_read,
        notes=[f"{name}{scope}: {'; '.join(part.losses())}." for name, part in parts.items() if part.losses()],
    )


def _check_models(order: Order, stage: Training, base: str) -> None:
    config = load_config(base)
    # transformers would wrap an encoder as a causal model, in which every token can see the next.
    if is_classifier(config) or any(kind.endswith("ForMaskedLM") for kind in config.architectures or []):
        raise JobError(f"{base} is not a causal language model.")
    if isinstance(stage, Reward):
        skeleton(AutoModelForSequenceClassification, config)  # Without one, its adapter could never be loaded.
    if isinstance(stage, Ppo) and stage.reward:
        location = order.inputs.models[stage.reward.model]
        find_label(load_config(location), stage.reward.label)
        load_tokenizer(location)


def _measure(train: list[Example], held_out: list[Example], added: int) -> Lengths:
    examples = train + held_out
    sizes = [fresh_tokens(example.rows) + added for example in examples]
    return Lengths(
        examples=len(train),
        longest_row=max(len(row.inputs) for example in examples for row in example.rows) + added,
        largest_example=max(sizes),
        mean_example=statistics.fmean(sizes),
        most_read=added or max(sum(len(row.read) for row in example.rows) for example in examples),
    )
