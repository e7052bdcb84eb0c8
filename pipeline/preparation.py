"""All that can be known of a training stage without its weights: its examples, its steps and its plan.

The check at submission and the stage itself both come through here, so what was accepted is what runs.
"""

import statistics
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from onecard.pipeline.checks import DataReport, SkippedRow, gather_facts
from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.examples import Example, Examples, tokenize
from onecard.pipeline.data.packing import fresh_tokens
from onecard.pipeline.data.rendering import rendered
from onecard.pipeline.data.rows import Prompt, Row
from onecard.pipeline.data.splits import asked, held_out_count, hold_out, subset, unseen
from onecard.pipeline.data.token_cache import cache_name, tokenize_once
from onecard.pipeline.errors import JobError
from onecard.pipeline.lineage import Learnt, Lineage
from onecard.pipeline.memory.facts import AdapterShape, Lengths, Shape
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner
from onecard.pipeline.memory.workload import max_length, new_tokens, workload_of
from onecard.pipeline.model.loading import load_tokenizer
from onecard.pipeline.model.new_tokens import find_new_tokens
from onecard.pipeline.protocol import Order
from onecard.pipeline.rules.running import try_rule
from onecard.pipeline.spec import Reading, Reinforcing, Reward, Rule, Training
from onecard.pipeline.suitability import read_shapes

MOST_ROWS = 10_000
"""Of a stage's data, how many rows are tokenised at submission, while the user waits."""


@dataclass(frozen=True, kw_only=True)
class StageData:
    start: Learnt
    chat: Chat
    train: list[Example]
    held_out: list[Example]
    report: DataReport
    rows_read: int
    seen_in_training: bool
    """Whether `evaluate` has only prompts that an earlier stage trained on."""
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Prepared(StageData):
    planner: Planner
    plan: Plan


def prepare(order: Order, stage: Reading, cache: Path | None = None) -> Prepared:
    """Tokens are kept in the folder `cache`, for the stage's later turns, and for `evaluate`."""
    shapes = read_shapes(order.inputs.with_weights(order.job))
    data = read_data(order, stage, shapes, cache=cache)
    try_rules(order, data)
    facts = gather_facts(shapes, order.inputs, {order.index: data.report})
    planner = Planner(workload_of(order.job, order.index, facts), order.card)
    return Prepared(**vars(data), planner=planner, plan=planner.plan())


def read_data(
    order: Order,
    stage: Reading,
    shapes: Mapping[str, Shape | AdapterShape],
    most_rows: int | None = None,
    cache: Path | None = None,
) -> StageData:
    job, inputs = order.job, order.inputs
    start = Lineage(job, inputs.bases).start(order.index)
    shape = shapes[start.base.name]
    assert isinstance(shape, Shape)
    tokenizer_folder = inputs.tokenizer_folder(job, start.tokenizer)
    chat = Chat(load_tokenizer(tokenizer_folder), job.template, job.added_tokens)
    new = find_new_tokens(chat, inputs.tokenizer_folder(job, start.base.name), shape.vocabulary)
    limit, added = max_length(stage, shape), 0
    if reply := new_tokens(stage):
        # A reply that was cut off is closed before it is scored, and that must fit the model too.
        added = reply + len(chat.closing)
        limit = min(limit - reply, (shape.positions or limit + added) - added)

    def read_files(names: list[str], max_rows: int | None = None, only: Container[Hashable] | None = None) -> Examples:
        files = [inputs.datasets[name] for name in names]
        rows: Iterable[Row | SkippedRow] = chain.from_iterable(read_rows(file, stage.data_kind) for file in files)
        if only is not None:
            rows = (row for row in rows if isinstance(row, Prompt) and row.messages in only)
        rows = islice(subset(rows, max_rows, stage.seed) if max_rows else rows, most_rows)
        as_tokens = partial(tokenize, chat=chat, limit=limit, scored=isinstance(stage, Reward))
        if cache and only is None:
            picked = stage.kind, [(file.name, file.columns) for file in files], max_rows, stage.seed
            sources = [*(file.path for file in files), *sorted(tokenizer_folder.glob("*.*"))]
            name = cache_name(sources, [picked, limit, job.template, job.added_tokens])
            examples = tokenize_once(list(rows), as_tokens, cache / name)
        else:
            examples = as_tokens(rows)
        if files and not examples.kept:
            origin = ", ".join(file.name for file in files)
            raise JobError(f"no row of {origin} can be used: {'; '.join(examples.losses())}.")
        return examples

    whole, seen = True, False
    if isinstance(stage, Training):
        parts = {"data": read_files(stage.data, stage.max_rows), "eval_data": read_files(stage.eval_data)}
    else:
        earlier = _earlier_data(order, shapes, most_rows, cache)
        names, only = (stage.data, None) if stage.data else _trainers_prompts(order, earlier)
        parts = {"data": read_files(names, stage.max_rows, only)}
        seen = not _drop_seen(parts["data"], earlier.values())
        whole = bool(stage.data) or all(each.report.lengths for each in earlier.values())
    rows_read = max(part.rows_read for part in parts.values())
    whole &= rows_read != most_rows or rows_read == stage.max_rows
    train, held_out = (
        _divide(stage, parts["data"], parts["eval_data"], whole=whole)
        if isinstance(stage, Training)
        else (parts["data"].kept, [])
    )
    scope = "" if whole else f" (first {most_rows:,} rows)"
    report = DataReport(
        used=len(train),
        held_out=len(held_out),
        cut=sum(example.cut for example in train + held_out),
        skipped=sum((part.skipped for part in parts.values()), Counter()),
        example=rendered(train[0], chat),
        lengths=_measure(train, held_out, added) if whole else None,
        new_tokens=len(new),
    )
    notes = ["no prompt is held out, so it samples new replies to the training ones."] * seen
    notes += [f"{name}{scope}: {'; '.join(part.losses())}." for name, part in parts.items() if part.losses()]
    return StageData(
        start=start,
        chat=chat,
        train=train,
        held_out=held_out,
        report=report,
        rows_read=rows_read,
        seen_in_training=seen,
        notes=notes,
    )


def try_rules(order: Order, data: StageData) -> None:
    prompts = [example.source for example in data.train + data.held_out if isinstance(example.source, Prompt)]
    for reward in Lineage(order.job, order.inputs.bases).rewards(order.index):
        if isinstance(reward, Rule):
            try_rule(reward, order.inputs.rules, prompts)


def _earlier_data(
    order: Order, shapes: Mapping[str, Shape | AdapterShape], most_rows: int | None, cache: Path | None
) -> dict[int, StageData]:
    return {
        index: read_data(order.model_copy(update={"index": index}), stage, shapes, most_rows, cache)
        for index, stage in enumerate(order.job.stages[: order.index])
        if isinstance(stage, Training)
    }


def _trainers_prompts(order: Order, earlier: Mapping[int, StageData]) -> tuple[list[str], set[Hashable]]:
    """The prompts that the policy's stage held out, or else all of its own; and the files that have their columns."""
    index = order.job.policy_stage(order.index)
    assert index is not None  # The schema has made sure.
    stage, data = order.job.stages[index], earlier[index]
    assert isinstance(stage, Training)
    prompts = set(filter(None, map(asked, data.held_out))) or set(filter(None, map(asked, data.train)))
    if not prompts:
        raise JobError(f"the data of stage {index + 1} has no prompts to sample replies to. Give this stage 'data'.")
    return stage.datasets, {*prompts}


def _drop_seen(prompts: Examples, earlier: Iterable[StageData]) -> bool:
    """Whether any is left. If none would be, all stay."""
    seen = {asked(example) for data in earlier for example in data.train}
    if not (fresh := [example for example in prompts.kept if asked(example) not in seen]):
        return False
    if dropped := len(prompts.kept) - len(fresh):
        prompts.kept, prompts.skipped["an earlier stage trains on it"] = fresh, dropped
    return True


def _divide(stage: Training, data: Examples, given: Examples, *, whole: bool) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to evaluate on."""
    if given.kept:
        # Sampled replies are new, whatever the prompt.
        held_out = given.kept if isinstance(stage, Reinforcing) else unseen(given.kept, data.kept)
        if repeated := len(given.kept) - len(held_out):
            given.skipped["also in the training data"] = repeated
        return data.kept, held_out
    count, seed = held_out_count(stage, data.kept), None if stage.eval_size == "auto" else stage.seed
    if whole and stage.eval_size != "auto" and count >= len(data.kept):
        raise JobError(f"eval_size would hold out {count:,} of {len(data.kept):,} rows, and leave none to train on.")
    train, held_out = hold_out(data.kept, count, seed) if count else (data.kept, [])
    if repeated := len(data.kept) - len(train) - len(held_out):
        data.skipped["held out, and the same as a training row"] = repeated
    return train, held_out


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
