"""All that can be known of a training stage without its weights: its examples, its steps and its plan.

The check at submission and the stage itself both come through here, so what was accepted is what runs.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onecard.pipeline.checks import DataReport, gather_facts
from onecard.pipeline.data.chat import Chat
from onecard.pipeline.data.examples import Example, Examples
from onecard.pipeline.data.packing import fresh_tokens
from onecard.pipeline.data.rendering import rendered
from onecard.pipeline.data.rows import Messages, Prompt
from onecard.pipeline.data.splits import asked, held_out_count, hold_out, unseen
from onecard.pipeline.errors import JobError
from onecard.pipeline.lineage import Learnt, Lineage
from onecard.pipeline.memory.facts import Lengths
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner
from onecard.pipeline.memory.workload import require_rows_to_train_on, workload_of
from onecard.pipeline.protocol import Order
from onecard.pipeline.rules.running import try_rule
from onecard.pipeline.spec import Reading, Reinforcing, Rule, Training
from onecard.pipeline.suitability import read_shapes
from onecard.pipeline.tokenizing import Shapes, Tokenizing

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


@dataclass(frozen=True, kw_only=True)
class _Chosen:
    parts: dict[str, Examples]
    """All that was read, by the field that names its files."""
    train: list[Example]
    held_out: list[Example]
    whole: bool
    seen_in_training: bool = False


def prepare(order: Order, stage: Reading, cache: Path | None = None) -> Prepared:
    """Tokens are kept in the folder `cache`, for the stage's later turns, and for `evaluate`."""
    shapes = read_shapes(order.inputs.with_weights(order.job))
    data = read_data(order, stage, shapes, cache=cache)
    try_rules(order, data)
    facts = gather_facts(shapes, order.inputs, {order.index: data.report})
    planner = Planner(workload_of(order.job, order.index, facts), order.card)
    return Prepared(**vars(data), planner=planner, plan=planner.plan())


def read_data(
    order: Order, stage: Reading, shapes: Shapes, most_rows: int | None = None, cache: Path | None = None
) -> StageData:
    files = Tokenizing(order, stage, shapes, most_rows, cache)
    if isinstance(stage, Training):
        chosen = _for_training(stage, files)
    else:
        chosen = _for_evaluation(order, stage, files, _earlier_data(order, shapes, most_rows, cache))
    train, held_out, parts = chosen.train, chosen.held_out, chosen.parts
    report = DataReport(
        used=len(train),
        held_out=len(held_out),
        cut=sum(example.cut for example in train + held_out),
        skipped=sum((part.skipped for part in parts.values()), Counter()),
        example=rendered(train[0], files.chat),
        lengths=_measure(train, held_out, files.reply_room) if chosen.whole else None,
        new_tokens=len(files.new_tokens),
    )
    scope = "" if chosen.whole else f" (first {most_rows:,} rows)"
    notes = ["no prompt is held out, so it samples new replies to the training ones."] * chosen.seen_in_training
    notes += [f"{name}{scope}: {'; '.join(part.losses())}." for name, part in parts.items() if part.losses()]
    return StageData(
        start=files.start,
        chat=files.chat,
        train=train,
        held_out=held_out,
        report=report,
        rows_read=max(part.rows_read for part in parts.values()),
        seen_in_training=chosen.seen_in_training,
        notes=notes,
    )


def try_rules(order: Order, data: StageData) -> None:
    prompts = [example.source for example in data.train + data.held_out if isinstance(example.source, Prompt)]
    for reward in Lineage(order.job, order.inputs.bases).rewards(order.index):
        if isinstance(reward, Rule):
            try_rule(reward, order.inputs.rules, prompts)


def _for_training(stage: Training, files: Tokenizing) -> _Chosen:
    data, given = files.read(stage.data, stage.max_rows), files.read(stage.eval_data)
    whole = files.is_whole(max(data.rows_read, given.rows_read))
    train, held_out = _divide(stage, data, given, whole=whole)
    return _Chosen(parts={"data": data, "eval_data": given}, train=train, held_out=held_out, whole=whole)


def _for_evaluation(order: Order, stage: Reading, files: Tokenizing, earlier: Mapping[int, StageData]) -> _Chosen:
    names, only = (stage.data, None) if stage.data else _trainers_prompts(order, earlier)
    prompts = files.read(names, stage.max_rows, only)
    seen = not _drop_seen(prompts, earlier.values())
    all_offered = bool(stage.data) or all(each.report.lengths for each in earlier.values())
    whole = all_offered and files.is_whole(prompts.rows_read)
    return _Chosen(parts={"data": prompts}, train=prompts.kept, held_out=[], whole=whole, seen_in_training=seen)


def _earlier_data(order: Order, shapes: Shapes, most_rows: int | None, cache: Path | None) -> dict[int, StageData]:
    return {
        index: read_data(order.model_copy(update={"index": index}), stage, shapes, most_rows, cache)
        for index, stage in enumerate(order.job.stages[: order.index])
        if isinstance(stage, Training)
    }


def _trainers_prompts(order: Order, earlier: Mapping[int, StageData]) -> tuple[list[str], set[Messages]]:
    """The prompts that the policy's stage held out, or else all of its own; and the files that have their columns."""
    index = order.job.policy_stage(order.index)
    assert index is not None  # The schema has made sure.
    stage, data = order.job.stages[index], earlier[index]
    assert isinstance(stage, Training)
    prompts = set(filter(None, map(asked, data.held_out))) or set(filter(None, map(asked, data.train)))
    if not prompts:
        raise JobError(f"the data of stage {index + 1} has no prompts to sample replies to. Give this stage 'data'.")
    return stage.datasets, prompts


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
    if whole and stage.eval_size != "auto":
        require_rows_to_train_on(stage, count, len(data.kept))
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
