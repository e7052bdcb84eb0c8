"""How many bytes a plan takes, phase by phase and item by item."""

from dataclasses import dataclass, replace
from functools import cached_property

from onecard.pipeline.memory.activations import Activations
from onecard.pipeline.memory.facts import Shape, Storage
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.memory.workload import Judge, Workload
from onecard.pipeline.protocol import Card
from onecard.pipeline.spec import Reinforcing

MIB, GIB = 2**20, 2**30
CUDA_CONTEXT = 900 * MIB
"""What the driver and its libraries take, which torch's own cap does not count."""
CUDA_WORKSPACES = 128 * MIB
PROCESS = {"cuda": 1792 * MIB, "cpu": 600 * MIB}
"""Host memory of Python, torch and their libraries."""
ROUNDING = 0.03
"""What the allocator holds beyond the live tensors, as a share of them."""
LEAST_ROUNDING = 256 * MIB
"""Loading leaves gaps between the weights, whatever the model's size."""
PROBE_ROWS, PROBE_TOKENS = 4, 128
"""The rows on which a reloaded artifact is compared."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Bytes on the device at one phase's peak."""

    weights: int = 0
    adapters: int = 0
    optimiser: int = 0
    """Gradients and the optimiser's state."""
    kv_cache: int = 0
    activations: int = 0
    logits: int = 0
    context: int = 0
    """The CUDA context, its workspaces and the allocator's rounding; on a CPU, the process."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def with_context(self, card: Card) -> "Usage":
        if card.device == "cpu":
            return replace(self, context=PROCESS["cpu"])
        return replace(self, context=CUDA_CONTEXT + CUDA_WORKSPACES + max(int(self.total * ROUNDING), LEAST_ROUNDING))


@dataclass(frozen=True)
class Footprint:
    work: Workload
    plan: Plan
    card: Card

    @cached_property
    def phases(self) -> dict[str, Usage]:
        work = self.work
        phases: dict[str, Usage] = {}
        if work.episodes:
            phases |= {"rollout": self.rollout(), "score": self.score()}
        if work.has_reference:
            phases |= {"estimate": self.estimate()}
        if work.trained_roles:
            check = checking(work.shape, work.number_bytes, work.storage).with_context(self.card)
            phases |= {"learn": self.learn(), "step": self.step(), "check": check}
        return phases

    @property
    def peak(self) -> int:
        return max(usage.total for usage in self.phases.values())

    def rollout(self) -> Usage:
        work, plan, size = self.work, self.plan, self.work.number_bytes
        prefill = self._activations(plan.prefill_tokens, plan.prefill_tokens)
        return self._beside_resident(
            # A graph cannot look tokens up on the host.
            weights=self._embedding_bytes * plan.embeddings_on_host,
            adapters=work.role_parameters * size + work.matrix_bytes * plan.folds_adapters,
            # Stock generation copies its cache as it grows, and may expand it to every head.
            kv_cache=plan.cache_tokens * self._cache_bytes_a_token * (1 if plan.packed else 2),
            activations=prefill.forward,
            logits=0 if self._graph_bytes else self._sampling_bytes,
        )

    def score(self) -> Usage:
        visits = [self._visit(guest) for guest in self.work.guests]
        if any(not judge.guest for judge in self.work.judges):
            visits.append(self._beside_resident(activations=self._pass.forward))
        return max(visits, key=lambda usage: usage.total, default=self._beside_resident())

    def _visit(self, guest: Judge) -> Usage:
        tokens, size = self.plan.tokens_per_pass, self.work.number_bytes
        visiting = Activations(guest.shape, size, tokens, tokens, self.work.lengths.longest_row, guest.shape.packable)
        weights = self._guest_bytes(guest) + max(0, _unpacked(guest.shape, size, guest.storage) - self._unpacked_bytes)
        # Its stock modules keep more temporaries than the backbone's fused ones.
        activations = visiting.forward + 2 * visiting.stream
        return self._beside_resident(
            weights=weights - self._backbone_bytes * self.plan.backbone_leaves, activations=activations
        )

    def estimate(self) -> Usage:
        reading = self._beside_resident(
            adapters=self._cast_bytes(self._vocabulary_parameters),
            activations=self._read_bytes(self.work.number_bytes + 4),
            logits=self._logit_bytes(2),
        )
        casts = self._cast_bytes(self._vocabulary_parameters + self.work.shape.layer_parameters)
        return _larger(self._beside_resident(adapters=casts, activations=self._pass.forward), reading)

    def learn(self) -> Usage:
        work, plan, layer = self.work, self.plan, self._pass
        inputs = 0 if plan.activations_on_host else plan.recomputed_layers * layer.stream
        kept_layers = work.shape.layers - plan.recomputed_layers
        held = inputs + kept_layers * self._kept_by(layer) * (not plan.keeps_prompts) + layer.stream + layer.positions
        # The states that are read, their Jacobian, and fp32 copies for a head or for the way back.
        reading = self._read_bytes(2 * work.number_bytes + 8 if work.episodes else 2 * work.number_bytes + 2)
        # A full fine-tune makes each matrix's gradient anew before it is added up, and a tied one's twice.
        fresh = work.full * (8 + self._cast_bytes(2))
        at_output = self._beside_resident(
            optimiser=self._gradient_bytes + fresh * self._vocabulary_parameters,
            activations=held + reading,
            logits=self._logit_bytes(3),
        )
        in_layer = held + layer.backward + (0 if kept_layers else self._kept_by(layer)) + layer.mask * work.dropout
        in_layer += self._read_bytes(work.number_bytes) * bool(work.episodes)
        gradients = self._gradient_bytes + fresh * self._largest_trained
        return _larger(at_output, self._beside_resident(optimiser=gradients, activations=in_layer))

    def _kept_by(self, layer: Activations) -> int:
        """Its activations, what is trained in the matmuls' type, and what that made of each token."""
        work = self.work
        if work.full:
            return layer.kept + self._cast_bytes(work.shape.layer_parameters) + 2 * layer.stream
        numbers = work.shape.adapted_width(work.adapter) + len(work.shape.projections) * layer.tokens
        return layer.kept + work.adapter.rank * work.number_bytes * numbers

    @cached_property
    def kept_prompt_bytes(self) -> int:
        """Held from the prefill until learning is done."""
        if not self.plan.keeps_prompts:
            return 0
        work, tokens = self.work, self.work.episodes * self.work.lengths.longest_row
        # Each prompt's keys and values, a copy that its reply is added to, and their gradients.
        caches = 3 * tokens * self._cache_bytes_a_token
        masks = work.shape.layers * tokens * work.new_tokens * work.number_bytes
        return work.shape.layers * self._kept_by(self._activations(tokens, tokens)) + caches + masks

    @property
    def _cache_bytes_a_token(self) -> int:
        shape = self.work.shape
        return shape.layers * 2 * shape.kv_heads * shape.head_width * self.work.number_bytes

    def step(self) -> Usage:
        # torch's AdamW works in place. The others write out a tensor's update first.
        scratch = 0 if self.work.optimizer == "adamw" else 16 * self._largest_trained
        visiting = self._moment_bytes * self.plan.moments_on_host
        return self._beside_resident(optimiser=self._gradient_bytes + visiting + scratch)

    @property
    def checkpoint_bytes(self) -> int:
        return self._gradient_bytes + self._moment_bytes + self._guarded_bytes

    @property
    def _guarded_bytes(self) -> int:
        """The last good policy, which the guard against a collapse holds on the host."""
        stage = self.work.stage
        return 4 * self.work.role_parameters if isinstance(stage, Reinforcing) and stage.guards else 0

    @property
    def host_bytes(self) -> int:
        """Beside a GPU. Weights that are only mapped from their files are not counted: the system can drop them."""
        work, plan = self.work, self.plan
        examples = work.lengths.examples * int(1000 + 20 * work.rows_per_example * work.lengths.mean_example)
        # Pinned blocks are rounded up to a power of two, unless they are packed into slabs as weights are.
        activations = 2 * plan.recomputed_layers * self._pass.stream * plan.activations_on_host
        waiting = (
            sum(map(self._guest_bytes, work.guests))
            + self._backbone_bytes * plan.backbone_leaves
            + self._moment_bytes * plan.moments_on_host
            + self._embedding_bytes * plan.embeddings_on_host
            + self._streamed_bytes
        )
        # One copy is being written while a step that may have to be redone holds another.
        copies = self.checkpoint_bytes * (1 + work.steps_twice) + self._guarded_bytes
        return PROCESS[self.card.device] + examples + activations + int(1.05 * waiting) + copies

    def _beside_resident(self, **extra: int) -> Usage:
        return Usage(**{item: size + extra.get(item, 0) for item, size in vars(self._resident).items()}).with_context(
            self.card
        )

    @cached_property
    def _resident(self) -> Usage:
        work = self.work
        return Usage(
            weights=self._backbone_bytes + self._unpacked_bytes,
            adapters=self._gradient_bytes + work.frozen_parameters * work.number_bytes,
            optimiser=0 if self.plan.moments_on_host else self._moment_bytes,
            activations=self.kept_prompt_bytes,
            logits=self._graph_bytes,
        )

    @cached_property
    def _backbone_bytes(self) -> int:
        work = self.work
        absent = self._embedding_bytes * self.plan.embeddings_on_host + self._streamed_bytes
        absent += 0 if work.needs_logits else work.shape.output_parameters * work.number_bytes
        return work.shape.weight_bytes(work.number_bytes, work.storage) - absent

    @property
    def _unpacked_bytes(self) -> int:
        work = self.work
        arriving = work.shape.largest_matrix * self._weight_size * bool(self.plan.streamed_layers)
        folded = work.shape.largest_matrix * work.number_bytes * self.plan.folds_adapters
        return _unpacked(work.shape, work.number_bytes, work.storage) + int(arriving) + folded

    @property
    def _weight_size(self) -> float:
        return self.work.storage.weight_bytes(self.work.number_bytes)

    @property
    def _streamed_bytes(self) -> int:
        return int(self.plan.streamed_layers * self.work.shape.layer_parameters * self._weight_size)

    @property
    def _embedding_bytes(self) -> int:
        return self.work.shape.embedding_parameters * self.work.number_bytes

    def _guest_bytes(self, guest: Judge) -> int:
        size = self.work.number_bytes
        weights = guest.shape.weight_bytes(size, guest.storage) - guest.shape.output_parameters * size
        return weights + 4 * guest.adapter_parameters

    @property
    def _gradient_bytes(self) -> int:
        return 4 * self.work.trained_parameters

    @cached_property
    def _moment_bytes(self) -> int:
        work = self.work
        # Adafactor keeps a number for each row and column, and bitsandbytes a byte and a share of a block's scale.
        factored = 4 * (4 / work.shape.hidden + (0 if work.full else 1 / work.adapter.rank))
        each = {"adamw": 8, "adafactor": factored}.get(work.optimizer or "adamw", 2 * (1 + 4 / 256))
        return int(each * work.trained_parameters)

    @property
    def _vocabulary_parameters(self) -> int:
        return self.work.shape.vocabulary * self.work.shape.hidden

    @cached_property
    def _largest_trained(self) -> int:
        shape, adapter = self.work.shape, self.work.adapter
        if self.work.full:
            return max(shape.largest_matrix, self._vocabulary_parameters)
        return max(adapter.rank * max(map(max, shape.projections)), adapter.token_rows * shape.hidden)

    def _cast_bytes(self, parameters: int) -> int:
        """Of a full fine-tune's fp32 weights, copied in the matmuls' type."""
        return 2 * parameters if self.work.full and self.work.number_bytes == 2 else 0

    @property
    def _sampling_bytes(self) -> int:
        return 3 * 4 * self.plan.rollout_rows * self.work.shape.vocabulary

    @property
    def _graph_bytes(self) -> int:
        """A graph's scratch space is set aside for as long as the stage runs."""
        if self.card.device != "cuda" or not self.plan.packed or not self.work.episodes or self.plan.streamed_layers:
            return 0
        return max(self._sampling_bytes, self._unpacked_bytes) + 32 * MIB

    @cached_property
    def _pass(self) -> Activations:
        return self._activations(self.plan.tokens_per_pass, self.plan.cells_per_pass)

    def _activations(self, tokens: int, cells: int) -> Activations:
        work = self.work
        return Activations(work.shape, work.number_bytes, tokens, cells, work.lengths.longest_row, self.plan.packed)

    @property
    def _read_positions(self) -> int:
        whole_batch = self.work.lengths.most_read * self.work.batch_size
        # Kept prompts are split into passes before their replies' lengths are known.
        return whole_batch if self.plan.keeps_prompts else min(self.plan.cells_per_pass, whole_batch)

    def _read_bytes(self, each: int) -> int:
        return self._read_positions * self.work.shape.hidden * each

    def _logit_bytes(self, fp32_copies: int) -> int:
        rows = min(self.plan.logit_rows, self._read_positions) * self.work.needs_logits
        return rows * self.work.shape.vocabulary * 4 * fp32_copies


def checking(shape: Shape, number_bytes: int, storage: Storage) -> Usage:
    """The comparison of a reloaded artifact, whose parts visit the device one at a time. Without the context."""
    tokens = PROBE_ROWS * PROBE_TOKENS
    layer = Activations(shape, number_bytes, tokens, tokens, PROBE_TOKENS, shape.packable)
    in_layer = shape.layer_parameters * number_bytes + 2 * _unpacked(shape, number_bytes, storage)
    logits = shape.vocabulary * tokens * number_bytes
    return _larger(
        Usage(weights=in_layer, activations=layer.forward + layer.stream),
        Usage(weights=shape.embedding_parameters * number_bytes, activations=layer.stream, logits=logits),
    )


def _unpacked(shape: Shape, number_bytes: int, storage: Storage) -> int:
    """The largest quantised matrix, and its scales, written out for a matmul."""
    return int(shape.largest_matrix * (number_bytes + 8 / 64)) * storage.quantized


def _larger(first: Usage, second: Usage) -> Usage:
    return first if first.total > second.total else second
