"""The one frozen model that every role runs through.

A role is an argument of each call. There is no active adapter to switch, so a layer that is recomputed in the backward
pass always runs with the role of its own forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.data.packing import Group, pack, split
from onecard.pipeline.data.tokens import Ids, Tokens
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.facts import Storage
from onecard.pipeline.memory.moves import saving_on_host
from onecard.pipeline.memory.plan import Plan
from onecard.pipeline.model import anatomy
from onecard.pipeline.model.attention import (
    IMPLEMENTATION,
    Attend,
    Continue,
    Decode,
    LayerCache,
    Packed,
    Prefill,
    Prefilled,
)
from onecard.pipeline.model.fusing import fuse_modules
from onecard.pipeline.model.projection import Dropout, Projection, Use
from onecard.pipeline.model.residency import Residency
from onecard.pipeline.model.roles import Role
from onecard.pipeline.model.stand_ins import StandIns
from onecard.pipeline.model.vocabulary import Vocabulary


class _Layer(NamedTuple):
    number: int
    forward: Callable[..., Any]
    projections: dict[str, Projection]
    stand_ins: StandIns


class Backbone:
    def __init__(self, model: PreTrainedModel, device: Device, plan: Plan, storage: Storage, *, logits: bool) -> None:
        """Takes over a stock model that is on the host."""
        self.model, self.device, self.plan = model, device, plan
        self.residency = Residency(model, device, plan, storage, logits=logits)
        self.vocabulary = Vocabulary(model)
        self.projections: dict[str, Projection] = {}
        self.noise = torch.Generator()
        """Behind dropout. A stage seeds it for each step."""
        self._passing: tuple[Role, Sequence[Attend] | None]
        self._embeddings_name, _ = anatomy.vocabulary_names(model)
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        if plan.packed:
            model.set_attn_implementation(IMPLEMENTATION)
            fuse_modules(model)
        layers = anatomy.layers(model)
        inside = {module for layer in layers.values() for module in layer.modules()}
        self._stand_ins = StandIns((module for module in model.base_model.modules() if module not in inside), names)
        self.layer_count = 0
        for name, layer in layers.items():
            self._adopt(name, layer, StandIns(layer.modules(), names))
        self._adopt_embeddings(model.get_input_embeddings())

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        self.residency.follow(plan)

    @torch.no_grad()
    def folded(self, role: Role) -> Role:
        """The same role with a matrix of its own for each update, so that a projection is one matmul."""
        weights = dict(role.weights)
        for name, update in role.updates.items():
            projection = self.projections[name]
            matrix = projection.folded(update, role.scale)
            weights[f"{name}.weight"] = matrix.T if isinstance(projection.frozen, Conv1D) else matrix
        return replace(role, updates={}, weights=weights)

    def passes(self, groups: Sequence[Group]) -> Iterator[tuple[list[int], list[Tokens]]]:
        """The groups split to the plan's size: each pass's indices, and its rows."""
        for indices in split(groups, self.plan.tokens_per_pass, self.plan.cells_per_pass):
            yield indices, [row for index in indices for row in groups[index]]

    def states(self, role: Role, rows: Sequence[Tokens]) -> Tensor:
        """One pass. The last hidden states at the positions that the rows read, row after row: [read, hidden]."""
        if not self.plan.packed:
            return self._padded_states(role, rows)
        if self.plan.keeps_prompts:
            return self.states_after(role, rows, self.caches(role, [row.ids[: row.read[0] + 1] for row in rows]))
        return self._packed_states(role, rows, lambda packed: [packed] * self.layer_count)

    def prefill(self, role: Role, prompts: Sequence[Ids], store: Callable[[int, LayerCache], None]) -> None:
        """One pass, which hands each layer's number and its keys and values to `store`."""

        def attends(packed: Packed) -> list[Prefill]:
            layers = range(self.layer_count)
            return [Prefill(packed, partial(store, layer), last=layer == layers[-1]) for layer in layers]

        with suppress(Prefilled):
            self._packed_states(role, [Tokens.read_at_end(prompt) for prompt in prompts], attends)

    def caches(self, role: Role, prompts: Sequence[Ids]) -> list[LayerCache]:
        caches: list[LayerCache] = []
        self.prefill(role, prompts, caches.insert)
        return caches

    def states_after(self, role: Role, rows: Sequence[Tokens], caches: Sequence[LayerCache]) -> Tensor:
        """As `states`, given the caches of the rows up to the first position that each reads."""
        put, starts = self.device.indices, np.array([row.read[0] for row in rows])
        steps = np.arange(max(row.read[-1] - row.read[0] for row in rows) + 1)
        # A shorter row repeats its last token, at places that none of its real ones sees.
        positions = np.stack([np.minimum(row.read[0] + steps, row.read[-1]) for row in rows])
        ids = np.stack([row.ids[line] for row, line in zip(rows, positions, strict=True)])
        self.device.count("computed_tokens", ids.size)
        places = put(starts[:, None] + steps)
        hidden = self.run(role, put(ids), put(positions), [Continue(cache, places) for cache in caches])
        return self._picked(hidden, [row.read - row.read[0] for row in rows])

    def logprobs(self, role: Role, rows: Sequence[Tokens], states: Tensor, temperature: float = 1.0) -> Tensor:
        """Of the token after each position that is read: [read]."""
        targets = self.device.indices(np.concatenate([row.targets for row in rows]))
        return self.vocabulary.logprobs(states, role, targets, temperature, self.plan.logit_rows)

    @torch.no_grad()
    def measure(
        self, role: Role, rows: Sequence[Tokens], read: Callable[[list[Tokens], Tensor], Tensor]
    ) -> list[Tensor]:
        """What `read` makes of each row's states, on the host, in as many passes as it takes."""
        results: dict[int, Tensor] = {}
        for indices, batch in self.passes([[row] for row in rows]):
            numbers = read(batch, self.states(role, batch)).cpu()
            results.update(zip(indices, numbers.split([len(row.read) for row in batch], -1), strict=True))
        return [results[index] for index in range(len(rows))]

    def reply_logprobs(self, role: Role, rows: Sequence[Tokens], temperature: float = 1.0) -> Tensor:
        """Of each whole reply, on the host: [rows]."""
        by_token = self.measure(role, rows, partial(self.logprobs, role, temperature=temperature))
        return torch.stack([reply.sum() for reply in by_token])

    def run(self, role: Role, ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        with self.playing(role, attends):
            hidden: Tensor = self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False)[0]
        return hidden

    @contextmanager
    def playing(self, role: Role, attends: Sequence[Attend] | None = None) -> Iterator[None]:
        """Calls to the stock model within this block run as the role."""
        self._passing = role, attends
        try:
            with self._stand_ins(role.weights, self.device.dtype):
                yield
        finally:
            del self._passing

    def _packed_states(
        self, role: Role, rows: Sequence[Tokens], attends: Callable[[Packed], Sequence[Attend]]
    ) -> Tensor:
        layout, put = pack(rows), self.device.indices
        self.device.count("computed_tokens", len(layout.ids))
        packed = Packed(put(layout.grid), put(layout.cells))
        hidden = self.run(role, put(layout.ids)[None], put(layout.positions)[None], attends(packed))
        return hidden[0].index_select(0, put(layout.read))

    def _padded_states(self, role: Role, rows: Sequence[Tokens]) -> Tensor:
        inputs = [self.device.indices(row.inputs) for row in rows]
        ids = pad_sequence(inputs, batch_first=True)
        mask = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
        self.device.count("computed_tokens", ids.numel())
        with self.playing(role):
            hidden: Tensor = self.model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        return self._picked(hidden, [row.read for row in rows])

    def _picked(self, lines: Tensor, columns: Sequence[NDArray[np.int64]]) -> Tensor:
        cells = np.concatenate([line * lines.shape[1] + own for line, own in enumerate(columns)])
        return lines.flatten(0, 1).index_select(0, self.device.indices(cells))

    def _adopt(self, layer_name: str, layer: nn.Module, stand_ins: StandIns) -> None:
        projections = {}
        for name, linear in anatomy.linears(layer).items():
            projections[f"{layer_name}.{name}"] = projection = Projection(linear)
            layer.set_submodule(name, projection)
        layer.forward = partial(self._run_layer, _Layer(self.layer_count, layer.forward, projections, stand_ins))
        self.projections |= projections
        self.layer_count += 1

    def _run_layer(self, layer: _Layer, *args: Any, **kwargs: Any) -> Any:
        role, attends = self._passing
        if attends is not None:
            kwargs["attend"] = attends[layer.number]
        dropping = role.dropout > 0 and torch.is_grad_enabled()
        seed = int(torch.randint(2**62, (), generator=self.noise)) if dropping else 0
        decoding = isinstance(kwargs.get("attend"), Decode)
        may_fold = self.plan.folds_adapters and not dropping
        streamed_to = self.device if self.residency.streamed(layer.number) else None

        def run_as_role(*args: Any) -> Any:
            for place, (name, projection) in enumerate(layer.projections.items()):
                update = role.updates.get(name)
                dropout = Dropout(role.dropout, seed + place) if dropping and update else None
                projection.use = Use(update, role.scale, dropout, decoding, may_fold, streamed_to)
            with layer.stand_ins(role.weights, self.device.dtype):
                return layer.forward(*args, **kwargs)

        if torch.is_grad_enabled() and layer.number < self.plan.recomputed_layers:
            with saving_on_host(self.device) if self.plan.activations_on_host else nullcontext():
                return checkpoint(run_as_role, *args, use_reentrant=False, preserve_rng_state=False)
        return run_as_role(*args)

    def _adopt_embeddings(self, embeddings: Any) -> None:
        # Another job's reward adapter may bring rows for tokens past the end of these.
        look_up, last = embeddings.forward, len(embeddings.weight) - 1
        embeddings.forward = lambda ids: look_up(ids.clamp(max=last))
        embeddings.register_forward_hook(self._embed_own_rows)

    def _embed_own_rows(self, embeddings: nn.Module, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        if (rows := self._passing[0].rows.get(self._embeddings_name)) is None:
            return embedded
        ids = args[0].to(embedded.device).contiguous()
        places = torch.searchsorted(rows.tokens, ids).clamp_(max=len(rows.tokens) - 1)
        own = nn.functional.embedding(places, rows.weight).to(embedded.dtype) * getattr(embeddings, "embed_scale", 1)
        return torch.where((rows.tokens[places] == ids)[..., None], own.to(embedded.dtype), embedded)
