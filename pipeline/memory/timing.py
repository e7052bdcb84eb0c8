"""How long a plan's step takes. Good enough to rank plans; a card's own past runs correct it for people."""

import math
from dataclasses import dataclass

from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.workload import Workload
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import Reinforcing

RECOMPUTED_SHARE = 0.8
"""Of a layer's forward pass: its last matmul is not needed again."""
SLOT_OVER_MEAN = 1.5


@dataclass(frozen=True, kw_only=True)
class Speeds:
    flops: float
    bandwidth: float
    link: float = 12e9
    launch: float = 4.4e-3
    """Seconds for Python to launch one layer's forward pass."""
    replay: float = 1.7e-4
    """The least seconds for one layer's decode step in a graph."""


CPU = Speeds(flops=1e11, bandwidth=2e10, launch=1e-3, replay=1e-3)
BY_CAPABILITY = {
    (7, 5): Speeds(flops=35e12, bandwidth=5e11),
    (8, 0): Speeds(flops=180e12, bandwidth=14e11, link=24e9),
    (8, 6): Speeds(flops=25e12, bandwidth=35e10, link=24e9),
    (9, 0): Speeds(flops=470e12, bandwidth=26e11, link=50e9),
}
"""Only the H100's (9, 0) are measured. The others are rough shares of the makers' figures for a typical card."""
OTHER_GPU = Speeds(flops=50e12, bandwidth=45e10, link=24e9)


@dataclass(frozen=True)
class Timing:
    work: Workload
    plan: Plan
    card: Card

    @property
    def speeds(self) -> Speeds:
        return CPU if self.card.device == "cpu" else BY_CAPABILITY.get(self.card.capability or (0, 0), OTHER_GPU)

    def step_seconds(self) -> float:
        work = self.work
        optimiser_steps = math.ceil(work.batch_size / work.examples_per_optimiser_step)
        moments = 2 * 8 * work.role_parameters * self.plan.moments_on_host / self.speeds.link
        learning = optimiser_steps * work.trained_roles * (self._learning() + moments)
        learning *= work.stage.ppo_epochs if isinstance(work.stage, Reinforcing) else 1
        # Each reward model, the reference, a critic of its own, and a policy that steps twice on one rollout.
        readers = len(work.judges) + work.has_reference + (work.trained_roles == 2) + work.steps_twice
        reading = readers * self._passes(work.batch_size, self.plan.tokens_per_pass)
        policies = 1 if work.trained_roles else 2  # `evaluate` samples the one before, and the one after.
        return policies * ((self._rollout() + self._visit() if work.episodes else 0) + reading) + learning

    def _learning(self) -> float:
        work, plan, examples = self.work, self.plan, self.work.examples_per_optimiser_step
        forwards = (3 if work.full else 2.1) + RECOMPUTED_SHARE * plan.recomputed_layers / work.shape.layers
        tokens = examples * work.lengths.mean_example
        saved = plan.recomputed_layers * tokens * work.shape.hidden * work.number_bytes * plan.activations_on_host
        read = min(tokens, examples * work.lengths.most_read) * work.needs_logits
        logits = 4 * read * work.shape.vocabulary * work.shape.hidden / self.speeds.flops
        return forwards * self._passes(examples, plan.tokens_per_pass) + logits + 2 * saved / self.speeds.link

    def _passes(self, examples: int, tokens_per_pass: int, share: float = 1) -> float:
        tokens = examples * self.work.lengths.mean_example * share
        passes, shape = math.ceil(tokens / tokens_per_pass), self.work.shape
        lookups = tokens * shape.hidden * self.work.number_bytes * self.plan.embeddings_on_host / self.speeds.link
        busy = self._arithmetic(tokens) + passes * self._weights(unpacked=self.work.storage.quantized) + lookups
        return max(busy, passes * shape.layers * self.speeds.launch)

    def _rollout(self) -> float:
        work, plan, shape = self.work, self.plan, self.work.shape
        prompt_share = max(0.0, 1 - work.new_tokens / work.lengths.mean_example)
        # A shift's slots are all as long as its longest row, which is above the mean.
        slot = min(work.lengths.longest_row, SLOT_OVER_MEAN * work.lengths.mean_example)
        rows = min(plan.rollout_rows, plan.cache_tokens // slot)
        cached = rows * work.lengths.mean_example * (1 + prompt_share) / 2
        cache = cached * shape.layers * 2 * shape.kv_heads * shape.head_width * work.number_bytes
        busy = self._arithmetic(rows) + self._weights(unpacked=False) + cache / self.speeds.bandwidth
        graphed = plan.packed and not plan.streamed_layers
        step = busy + shape.layers * (self.speeds.replay if graphed else self.speeds.launch)
        waves = math.ceil(work.episodes / rows)
        prefill = 0 if plan.keeps_prompts else self._passes(work.episodes, plan.prefill_tokens, prompt_share)
        return prefill + waves * work.new_tokens * step

    def _visit(self) -> float:
        work = self.work
        moved = sum(guest.shape.weight_bytes(work.number_bytes, guest.storage) for guest in work.guests)
        moved += work.shape.weight_bytes(work.number_bytes, work.storage) * self.plan.backbone_leaves
        return moved / self.speeds.link

    def _arithmetic(self, tokens: float) -> float:
        return 2 * tokens * self.work.shape.layers * self.work.shape.layer_parameters / self.speeds.flops

    def _weights(self, *, unpacked: bool) -> float:
        """Seconds to get at every frozen matrix once."""
        work = self.work
        stored = work.shape.layer_parameters * work.storage.weight_bytes(work.number_bytes)
        moved = stored + work.shape.layer_parameters * work.number_bytes * unpacked
        return work.shape.layers * moved / self.speeds.bandwidth + self.plan.streamed_layers * stored / self.speeds.link
