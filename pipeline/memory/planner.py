"""Picks the fastest plan that fits. Plain arithmetic on a model's shape: it imports no torch."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.footprint import GIB, MIB, Footprint
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.timing import Timing
from onecard.pipeline.memory.workload import Workload
from onecard.pipeline.protocol import Card

MOST_TOKENS = {"cuda": 17_000, "cpu": 2048}
"""A larger pass is no faster per token."""
LOGIT_BYTES = 128 * MIB
FEWEST_LOGIT_ROWS = 16
UNEVEN_BATCH = 1.5
"""Room for a batch of rows that are longer than the mean. A still longer one takes another pass."""
MOST_CELLS_PER_TOKEN = 2
SHORT_REPLY = 0.2
"""Of a row. Replies that go on from kept prompts are padded, which would cost longer ones more than is saved."""
MOST_FOLDED_BYTES = 512 * MIB
"""A larger model's adapters are too small a share of its work."""
HOST_PRICE = 0.02
"""The share of a step's time that a GiB of host memory has to save: the machine is someone's desktop too."""
POLITE_HOST_BYTES = 10 * GIB
"""Such machines often have 16 GiB. More than this is taken in order to fit, and never for speed."""
SHRINK = 0.85


def shortfall(device_bytes: int, host_bytes: int, card: Card) -> str | None:
    """In words, if the card or its host has too little."""
    if device_bytes > card.budget_bytes:
        return f"it needs {_gib(device_bytes, math.ceil)}, and the budget is {_gib(card.budget_bytes, math.floor)}."
    if card.device == "cuda" and card.host_bytes is not None and host_bytes > card.host_bytes:
        return f"it needs {_gib(host_bytes, math.ceil)} of host memory, and has {_gib(card.host_bytes, math.floor)}."
    return None


def _gib(size: int, rounded: Callable[[float], int]) -> str:
    return f"{rounded(size / GIB * 10) / 10} GiB"


@dataclass(frozen=True)
class Planner:
    work: Workload
    card: Card

    def footprint(self, plan: Plan) -> Footprint:
        return Footprint(self.work, plan, self.card)

    def seconds(self, plan: Plan) -> float:
        return Timing(self.work, plan, self.card).step_seconds()

    def fits(self, plan: Plan) -> bool:
        footprint = self.footprint(plan)
        return not shortfall(footprint.peak, footprint.host_bytes, self.card)

    def plan(self) -> Plan:
        if (plan := self.fastest()) is None:
            raise JobError(f"This stage does not fit: {self.shortfall()}")
        return plan

    def fastest(self) -> Plan | None:
        for residencies in (self._residencies(), self._streamings()):
            if plans := [plan for least in residencies if self.fits(least) for plan in self._enlarged(least)]:
                return self._folding(min(plans, key=self._cost))
        return None

    def can_fit(self, *, streaming: bool) -> bool:
        """Whether `fastest` would find a plan, in a hundredth of its time."""
        return any(map(self.fits, chain(self._residencies(), self._streamings() if streaming else ())))

    def smallest(self) -> Plan:
        """The plan that needs the least of the device, of those that the host has room for."""
        plans = [*self._residencies(), *self._streamings()]
        return min([plan for plan in plans if self._fits_the_host(plan)] or plans[:1], key=self._peak)

    def shortfall(self) -> str | None:
        footprint = self.footprint(self.smallest())
        return shortfall(footprint.peak, footprint.host_bytes, self.card)

    def shrink(self, plan: Plan) -> Plan | None:
        """A smaller plan, for when memory ran out all the same."""
        tighter = replace(self, card=self.card.model_copy(update={"budget_bytes": int(self._peak(plan) * SHRINK)}))
        smaller = tighter.fastest() or self.smallest()
        return smaller if smaller != plan and self._peak(smaller) <= self._peak(plan) else None

    def _cost(self, plan: Plan) -> tuple[bool, float]:
        footprint = self.footprint(plan)
        host = footprint.host_bytes + footprint.kept_prompt_bytes
        return host > POLITE_HOST_BYTES, self.seconds(plan) * (1 + HOST_PRICE * host / GIB)

    def _peak(self, plan: Plan) -> int:
        return self.footprint(plan).peak

    def _fits_the_host(self, plan: Plan) -> bool:
        return not shortfall(0, self.footprint(plan).host_bytes, self.card)

    def _residencies(self) -> Iterator[Plan]:
        """For each choice of what waits on the host, its smallest plan."""
        work, shape = self.work, self.work.shape
        plan = Plan(
            packed=shape.packable,
            tokens_per_pass=0,
            cells_per_pass=0,
            logit_rows=FEWEST_LOGIT_ROWS,
            recomputed_layers=shape.layers,
            rollout_rows=min(1, work.episodes),
            cache_tokens=work.lengths.longest_row * bool(work.episodes),
            prefill_tokens=work.lengths.longest_row * bool(work.episodes),
        )
        ladder = [self._with_passes_of(plan, 1)]
        if self.card.device == "cuda":
            # The driver moves a paged optimiser's state by itself.
            if work.optimizer != "paged_adamw_8bit":
                ladder.append(replace(ladder[-1], moments_on_host=True))
            # Embeddings that are also the output layer are needed on the device.
            if (shape.output_parameters or not work.needs_logits) and not work.full:
                ladder.append(replace(ladder[-1], embeddings_on_host=True))
            ladder.append(replace(ladder[-1], activations_on_host=True))
            ladder += [replace(plan, backbone_leaves=True) for plan in ladder if work.guests]
        yield from ladder

    def _streamings(self) -> Iterator[Plan]:
        layers = self.work.shape.layers
        if self.card.device == "cuda" and self.work.shape.packable and not self.work.full:
            plans = [plan for plan in self._residencies() if plan.activations_on_host]
            for count in sorted({math.ceil(layers * eighths / 8) for eighths in range(1, 9)}):
                yield from (replace(plan, streamed_layers=count) for plan in plans)

    def _enlarged(self, plan: Plan) -> Iterator[Plan]:
        """Ways to spend the memory that a smallest plan leaves: one for each size of pass."""
        work = self.work
        if work.episodes:
            prompt = work.lengths.longest_row
            plan = self._first_fit([*(self._with_cache_for(plan, rows) for rows in _even_shares(work.episodes)), plan])
            sizes = [
                rows * prompt for rows in _even_shares(plan.cache_tokens // prompt) if self._worthwhile(rows, prompt)
            ]
            plan = self._first_fit(replace(plan, prefill_tokens=size) for size in sizes)
        most_logits = max(FEWEST_LOGIT_ROWS, LOGIT_BYTES // (4 * work.shape.vocabulary))
        for examples in _even_shares(work.examples_per_optimiser_step):
            sized = self._with_passes_of(plan, examples)
            if self._worthwhile(examples, work.lengths.mean_example) and self.fits(sized):
                chunks = (max(FEWEST_LOGIT_ROWS, most_logits >> halvings) for halvings in range(32))
                sized = self._first_fit(replace(sized, logit_rows=rows) for rows in chunks)
                yield self._least_recomputed(sized)
                if self._may_keep_prompts and self.fits(
                    kept := replace(sized, recomputed_layers=0, keeps_prompts=True)
                ):
                    yield kept

    @property
    def _may_keep_prompts(self) -> bool:
        """Only on a CPU: a GPU would pay for twice the launches, and has better uses for the memory."""
        work = self.work
        short_replies = 0 < work.new_tokens <= SHORT_REPLY * work.lengths.mean_example
        one_backward_pass = work.trained_roles == 1 and not work.steps_twice
        # A full fine-tune's every pass would hold its own cast of the weights.
        on_adapters = work.shape.packable and not work.full
        return self.card.device == "cpu" and on_adapters and short_replies and one_backward_pass

    def _folding(self, plan: Plan) -> Plan:
        """With what memory is left. It is a CPU that pays for an adapter's thin matmuls."""
        work, folding = self.work, replace(plan, folds_adapters=True)
        exact = work.number_bytes == 4 and not work.storage.quantized and not work.full
        helps = self.card.device == "cpu" and work.matrix_bytes <= MOST_FOLDED_BYTES
        return folding if exact and helps and self.fits(folding) else plan

    def _least_recomputed(self, plan: Plan) -> Plan:
        def fits(count: int) -> bool:
            return self.fits(replace(plan, recomputed_layers=count))

        return replace(plan, recomputed_layers=bisect_left(range(plan.recomputed_layers), True, key=fits))

    def _first_fit(self, plans: Iterable[Plan]) -> Plan:
        """The last one is known to fit."""
        return next(filter(self.fits, plans))

    def _worthwhile(self, examples: int, tokens_each: float) -> bool:
        return examples == 1 or examples * tokens_each <= MOST_TOKENS[self.card.device]

    def _with_cache_for(self, plan: Plan, longest_rows: int) -> Plan:
        """The shorter that most rows are than the longest, the more of them may share it."""
        lengths = self.work.lengths
        times = math.ceil(2 * lengths.longest_row / lengths.mean_example - 1) if plan.packed else 1
        rows = min(self.work.episodes, longest_rows * max(1, times))
        return replace(plan, rollout_rows=rows, cache_tokens=longest_rows * lengths.longest_row)

    def _with_passes_of(self, plan: Plan, examples: int) -> Plan:
        lengths = self.work.lengths
        cells = examples * self.work.rows_per_example * lengths.longest_row
        usual = max(lengths.largest_example, math.ceil(examples * lengths.mean_example * UNEVEN_BATCH))
        tokens = min(usual, examples * lengths.largest_example)
        cells = min(cells, MOST_CELLS_PER_TOKEN * tokens)
        return replace(plan, tokens_per_pass=tokens if plan.packed else cells, cells_per_pass=cells)


def _even_shares(total: int) -> Sequence[int]:
    """The sizes that split a total into equal parts, as nearly as can be, from the largest down."""
    return sorted({math.ceil(total / parts) for parts in range(1, total + 1)}, reverse=True)
