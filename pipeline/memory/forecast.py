"""A whole job's memory, disk and time, before it runs; and if it does not fit, changes that would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from onecard.pipeline.lineage import Lineage
from onecard.pipeline.memory.facts import Facts, Shape, Storage
from onecard.pipeline.memory.footprint import MIB, PROCESS, Usage, checking
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.planner import Planner, shortfall
from onecard.pipeline.memory.settling import settle
from onecard.pipeline.memory.workload import adapter_of, max_length, new_tokens, number_bytes, workload_of
from onecard.pipeline.protocol import Card
from onecard.pipeline.record import Record
from onecard.pipeline.spec import ApplyDelta, Classifier, Evaluate, Job, Ppo, Reading, Reinforcing, Training

SHARD_BYTES = 10**9
"""Of a merged model, how much is in memory at one time."""
MERGE_CONTEXT = {"cuda": 850 * MIB, "cpu": PROCESS["cpu"]}
"""A merge loads far fewer kernels than training does, and leaves no gaps."""
DISK_SPEED = 5e8
TOKEN_BYTES = 8
START_SECONDS = 10


class StageForecast(Record):
    name: str
    kind: str
    fits: bool
    peak_bytes: int
    """On the device, with the context. For a stage that does not fit, the least that it could do with."""
    phases: dict[str, Usage]
    plan: Plan | None
    host_bytes: int
    disk_bytes: int
    steps: int
    seconds: float
    measured_lengths: bool
    """False if every row was taken to have `max_length` tokens."""
    problem: str | None


class Forecast(Record):
    fits: bool
    budget_bytes: int
    precision: str
    quantization: str
    stages: list[StageForecast]
    host_bytes: int
    disk_bytes: int
    seconds: float
    changes: list[str]
    """Each one alone makes the whole job fit."""
    problem: str | None
    """Why it does not fit, and the changes, in words."""


def forecast(job: Job, facts: Facts, card: Card, pace: Mapping[str, float] | None = None) -> Forecast:
    """`pace` is, by stage kind, this card's measured seconds over the planner's own guess."""
    job = settle(job, facts, card)
    stages = [_stage(job, index, facts, card, pace or {}) for index in range(len(job.stages))]
    problems = [f"Stage {stage.name} does not fit: {stage.problem}" for stage in stages if stage.problem]
    changes = list(_changes_that_fit(job, facts, card)) if problems else []
    remedy = (
        f"It fits with {', or with '.join(changes)}."
        if changes
        else "No one setting makes it fit. Try a smaller model."
    )
    return Forecast(
        fits=not problems,
        budget_bytes=card.budget_bytes,
        precision=job.precision,
        quantization=job.quantization,
        stages=stages,
        host_bytes=max(stage.host_bytes for stage in stages),
        disk_bytes=sum(stage.disk_bytes for stage in stages),
        seconds=sum(stage.seconds for stage in stages),
        changes=changes,
        problem="\n".join([*problems, remedy]) if problems else None,
    )


def least_card(job: Job, index: int, facts: Facts, card: Card) -> tuple[int, int]:
    """The device and host bytes of a settled job's stage under its smallest plan, with the card's `host_bytes`."""
    if not isinstance(job.stages[index], Reading):
        stage = _rewriting(job, index, facts, card)
        return stage.peak_bytes, stage.host_bytes
    planner = Planner(workload_of(job, index, facts), card)
    footprint = planner.footprint(planner.smallest())
    return footprint.peak, footprint.host_bytes


def _stage(job: Job, index: int, facts: Facts, card: Card, pace: Mapping[str, float]) -> StageForecast:
    stage = job.stages[index]
    if not isinstance(stage, Reading):
        return _rewriting(job, index, facts, card)
    work = workload_of(job, index, facts)
    planner = Planner(work, card)
    fastest = planner.fastest()
    plan = fastest or planner.smallest()
    footprint = planner.footprint(plan)
    output = work.role_parameters * (work.shape.stored_bytes if work.full else 4) * bool(work.trained_roles)
    tokens = int(work.lengths.examples * work.rows_per_example * work.lengths.mean_example)
    return StageForecast(
        name=job.stage_name(index),
        kind=stage.kind,
        fits=fastest is not None,
        peak_bytes=footprint.peak,
        phases=footprint.phases,
        plan=plan,
        host_bytes=footprint.host_bytes if card.device == "cuda" else footprint.peak,
        # Its output; two checkpoints and the one being written; their models and the best one's; and its tokens.
        disk_bytes=5 * output + 3 * footprint.checkpoint_bytes + tokens * TOKEN_BYTES,
        steps=work.steps,
        seconds=_file_seconds(work.shape, 2) + work.steps * planner.seconds(plan) * pace.get(stage.kind, 1),
        measured_lengths=index in facts.lengths,
        problem=None if fastest else planner.shortfall(),
    )


def _rewriting(job: Job, index: int, facts: Facts, card: Card) -> StageForecast:
    """A stage that writes a whole model, a shard at a time."""
    stage, start = job.stages[index], Lineage(job, facts.bases).start(index)
    shape = facts.shape(stage.delta if isinstance(stage, ApplyDelta) else start.base.name)
    shape = shape.with_tokens(max(facts.new_tokens.values(), default=len(job.added_tokens)))
    adapter = shape.adapter_parameters(adapter_of(job, start, facts)) if start.adapter else 0
    size = shape.parameters * shape.stored_bytes
    usage = replace(
        checking(shape, number_bytes(job), shape.stored_as or Storage()), context=MERGE_CONTEXT[card.device]
    )
    host = PROCESS[card.device] + min(size, SHARD_BYTES) + 24 * shape.largest_matrix + 8 * adapter
    host += (shape.embedding_parameters + shape.output_parameters) * shape.stored_bytes  # If tokens have trained rows.
    problem = shortfall(usage.total, host, card)
    return StageForecast(
        name=job.stage_name(index),
        kind=stage.kind,
        fits=problem is None,
        peak_bytes=usage.total,
        phases={"check": usage},
        plan=None,
        host_bytes=host,
        disk_bytes=size,
        steps=0,
        seconds=_file_seconds(shape, 5),
        measured_lengths=True,
        problem=problem,
    )


def _file_seconds(shape: Shape, times: int) -> float:
    """To start, and to read or write the whole model this many times."""
    return START_SECONDS + times * shape.parameters * shape.stored_bytes / DISK_SPEED


def _fits(job: Job, facts: Facts, card: Card) -> bool:
    return not any(shortfall(*least_card(job, index, facts, card), card) for index in range(len(job.stages)))


def _changes_that_fit(job: Job, facts: Facts, card: Card) -> Iterator[str]:
    """Of each kind of change, the mildest that is enough."""
    kinds = _quantized(job), _narrower(job), _shorter(job, facts), _one_role(job), _lower_rank(job), _lighter(job)
    for kind in kinds:
        yield from next(([words] for words, changed in kind if _fits(changed, facts, card)), [])


Changes = Iterator[tuple[str, Job]]


def _quantized(job: Job) -> Changes:
    if job.quantization in ("none", "int8"):
        yield "quantization nf4", job.model_copy(update={"quantization": "nf4"})

    def in_four_bits(stage: Reinforcing | Evaluate) -> Reading:
        change = {"quantization": "nf4"}
        rewards = [one.model_copy(update=change) if isinstance(one, Classifier) else one for one in stage.reward]
        return stage.model_copy(update={"reward": rewards})

    stages = [in_four_bits(stage) if isinstance(stage, Reinforcing | Evaluate) else stage for stage in job.stages]
    yield (
        "quantization nf4 for the job and its classifier",
        job.model_copy(update={"quantization": "nf4", "stages": stages}),
    )


def _narrower(job: Job) -> Changes:
    if job.precision == "fp32":
        yield "precision fp16", job.model_copy(update={"precision": "fp16"})


def _shorter(job: Job, facts: Facts) -> Changes:
    training = {index: stage for index, stage in enumerate(job.stages) if isinstance(stage, Reading)}
    now = {index: max_length(stage, workload_of(job, index, facts).shape) for index, stage in training.items()}
    shortest = max([64, *(2 * new_tokens(stage) for stage in training.values())])
    length = 2 ** (max(now.values(), default=1) - 1).bit_length()
    while (length := length // 2) >= shortest:
        stages = [
            stage.model_copy(update={"max_length": min(length, now[index])}) if index in now else stage
            for index, stage in enumerate(job.stages)
        ]
        yield f"max_length {length}", job.model_copy(update={"stages": stages})


def _one_role(job: Job) -> Changes:
    stages = [stage.model_copy(update={"critic": "head"}) if isinstance(stage, Ppo) else stage for stage in job.stages]
    yield "critic head", job.model_copy(update={"stages": stages})


def _lighter(job: Job) -> Changes:
    for field, value in (("optimizer", "adamw_8bit"), ("optimizer", "adafactor"), ("finetune", "lora")):
        stages = [
            stage.model_copy(update={field: value}) if isinstance(stage, Training) and stage.full else stage
            for stage in job.stages
        ]
        yield f"{field} {value}", job.model_copy(update={"stages": stages})


def _lower_rank(job: Job) -> Changes:
    rank = job.lora.rank
    while (rank := rank // 2) >= 4:
        yield f"lora rank {rank}", job.model_copy(update={"lora": job.lora.model_copy(update={"rank": rank})})
