"""Picks the mechanics of a stage from a model's shape and a budget. Plain arithmetic: it imports no torch.

A plan never changes the maths. Any two give the same gradient, to rounding.
"""

import math
from dataclasses import dataclass, replace

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import Job

GIB = 2**30
CUDA_CONTEXT = GIB
"""What the driver and its libraries take, which torch's own cap does not count."""
NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
"""A weight, its share of a block's 8-bit scale, and of that scale's scale."""
TRAINED_BYTES = 16
"""An fp32 weight, its gradient and Adam's two moments."""
CELLS_PER_TOKEN = 2
"""How much larger than its stream of tokens a pass's attention grid may be."""
LOGIT_COPIES = 4
"""fp32 copies of a chunk of logits alive while its gradient is taken."""
SLACK = 0.95
"""The share of the budget that is planned. The rest goes to the allocator's rounding."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What the planner needs to know of a model."""

    layers: int
    hidden: int
    vocabulary: int
    positions: int | None
    kv_width: int
    """Keys and values that one layer caches for a token."""
    projections: tuple[tuple[int, int], ...]
    """Inputs and outputs of one layer's linear maps."""
    parameters: int
    packable: bool

    @property
    def layer_width(self) -> int:
        return sum(inputs + outputs for inputs, outputs in self.projections)

    def weight_bytes(self, number_bytes: int, *, quantized: bool) -> int:
        linear = self.layers * sum(inputs * outputs for inputs, outputs in self.projections)
        return int(linear * (NF4_BYTES if quantized else number_bytes)) + (self.parameters - linear) * number_bytes


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a stage asks of the backbone, at its worst."""

    longest: int
    """Tokens in the longest row."""
    largest_group: int
    """Tokens that cannot be split between passes."""
    batch_tokens: int
    trained_roles: int = 1
    frozen_roles: int = 0
    episodes: int = 0
    visitor_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Plan:
    tokens_per_pass: int
    recomputed_layers: int
    logit_rows: int
    """Positions whose logits exist at one time."""
    rollout_rows: int
    packed: bool

    @property
    def cells_per_pass(self) -> int:
        return self.tokens_per_pass * (CELLS_PER_TOKEN if self.packed else 1)


def number_bytes(job: Job) -> int:
    return 4 if job.precision == "fp32" else 2


def settle(job: Job, parameters: int, card: Card) -> Job:
    """Replace each `auto` that depends on the card, once for the whole job, since these do change the maths."""
    on_gpu = card.device == "cuda"
    # By capability: torch says that Turing supports bf16, and then emulates it.
    has_bf16 = (card.capability or (0, 0)) >= (8, 0)
    if job.precision == "bf16" and on_gpu and not has_bf16:
        raise JobError(f"{card.name} has no bf16. Use 'precision: fp16', or leave precision out.")
    settled = {}
    if job.precision == "auto":
        settled["precision"] = "bf16" if has_bf16 else "fp16" if on_gpu else "fp32"
    if job.quantization == "auto":
        settled["quantization"] = "nf4" if on_gpu and 2 * parameters > 0.4 * card.budget_bytes else "none"
    return job.model_copy(update=settled)


@dataclass(frozen=True)
class Planner:
    job: Job
    shape: Shape
    work: Workload
    card: Card

    def plan(self) -> Plan:
        """The fastest plan that fits."""
        work, on_gpu = self.work, self.card.device == "cuda"
        # Past these sizes a pass is no faster per token, and the memory is better spent on not recomputing.
        enough_tokens, logit_bytes = (4096, 64 * 2**20) if on_gpu else (2048, 64 * 2**20)
        plan = Plan(
            tokens_per_pass=max(work.largest_group, min(enough_tokens, work.batch_tokens)),
            recomputed_layers=0,
            logit_rows=max(16, logit_bytes // (4 * self.shape.vocabulary)),
            rollout_rows=work.episodes,
            packed=self.shape.packable,
        )
        while self.learning_bytes(plan) > self.room and plan.recomputed_layers < self.shape.layers:
            plan = replace(plan, recomputed_layers=plan.recomputed_layers + 1)
        while max(self.learning_bytes(plan), self.scoring_bytes(plan)) > self.room and self._can_split(plan):
            plan = replace(plan, tokens_per_pass=max(work.largest_group, plan.tokens_per_pass * 7 // 8))
        waves = 1
        while self.rollout_bytes(plan) > self.room and plan.rollout_rows > 1:
            waves += 1
            plan = replace(plan, rollout_rows=math.ceil(work.episodes / waves))
        if self.peak_bytes(plan) > self.card.budget_bytes:
            raise JobError(
                f"it needs {self.peak_bytes(plan) / GIB:.1f} GiB, and the budget is {self.card.budget_bytes / GIB:.1f} "
                f"GiB. Its longest row has {work.longest:,} tokens. Try a lower max_length, "
                + "'quantization: nf4', " * (self.job.quantization != "nf4")
                + "or a smaller model."
            )
        return plan

    def shrink(self, plan: Plan) -> Plan | None:
        """A smaller plan, for when memory ran out all the same."""
        smaller = replace(
            plan,
            tokens_per_pass=max(min(plan.tokens_per_pass, self.work.largest_group), plan.tokens_per_pass // 2),
            recomputed_layers=self.shape.layers,
            logit_rows=max(16, plan.logit_rows // 2),
            rollout_rows=math.ceil(plan.rollout_rows / 2),
        )
        return None if smaller == plan else smaller

    def _can_split(self, plan: Plan) -> bool:
        return plan.tokens_per_pass > self.work.largest_group

    @property
    def _context(self) -> int:
        return CUDA_CONTEXT if self.card.device == "cuda" else 0

    @property
    def room(self) -> float:
        """Bytes for a phase to use, beside what stays on the device throughout."""
        return (self.card.budget_bytes - self._context) * SLACK - self.resident_bytes

    def peak_bytes(self, plan: Plan) -> int:
        busiest = max(self.learning_bytes(plan), self.scoring_bytes(plan), self.rollout_bytes(plan))
        return self._context + int((self.resident_bytes + busiest) / SLACK)

    @property
    def resident_bytes(self) -> int:
        size, quantized = number_bytes(self.job), self.job.quantization == "nf4"
        adapter = self.shape.layers * self.shape.layer_width * self.job.lora.rank
        adapters = adapter * (self.work.trained_roles * TRAINED_BYTES + self.work.frozen_roles * size)
        unpacked_weight = quantized * size * max(inputs * outputs for inputs, outputs in self.shape.projections)
        return self.shape.weight_bytes(size, quantized=quantized) + adapters + unpacked_weight

    def _layer_bytes(self, plan: Plan) -> int:
        """What one layer keeps for its backward pass, which also bounds its scratch space."""
        return int(plan.tokens_per_pass * self.shape.layer_width * number_bytes(self.job) * 1.5)

    def _logit_bytes(self, rows: int) -> int:
        return rows * self.shape.vocabulary * 4 * LOGIT_COPIES

    def learning_bytes(self, plan: Plan) -> int:
        stream = plan.tokens_per_pass * self.shape.hidden * number_bytes(self.job)
        kept_layers = min(self.shape.layers, self.shape.layers - plan.recomputed_layers + 1)
        scratch = max(self._layer_bytes(plan), self._logit_bytes(plan.logit_rows))
        return stream * (plan.recomputed_layers + 6) + kept_layers * self._layer_bytes(plan) + scratch

    def scoring_bytes(self, plan: Plan) -> int:
        return self.work.visitor_bytes + self._layer_bytes(plan)

    def rollout_bytes(self, plan: Plan) -> int:
        per_token = self.shape.layers * self.shape.kv_width * number_bytes(self.job)
        cache = plan.rollout_rows * self.work.longest * per_token
        return cache + max(self._layer_bytes(plan), self._logit_bytes(plan.rollout_rows))
