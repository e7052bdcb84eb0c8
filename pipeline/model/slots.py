"""A rollout's state on the device: the KV cache, and each slot's reply so far."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.data.packing import split
from onecard.pipeline.data.tokens import Ids, Tokens
from onecard.pipeline.model.anatomy import kv_heads
from onecard.pipeline.model.attention import Decode, LayerCache
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.sampling import Reply, Sampling


class Slots:
    """The replies in progress. An empty or finished slot still computes, but stays where it is."""

    def __init__(
        self, backbone: Backbone, sampling: Sampling, policy: Role, head: Head | None, count: int, longest: int
    ) -> None:
        device = backbone.device
        self.count = count
        self._backbone, self._sampling, self._policy, self._head = backbone, sampling, policy, head
        zeros = partial(torch.zeros, device=device.place, dtype=torch.int64)

        heads, width = kv_heads(backbone.model.config)
        size = count, heads, longest + sampling.max_new_tokens, width
        self._caches = [
            LayerCache(zeros(size, dtype=device.dtype), zeros(size, dtype=device.dtype))
            for _ in range(backbone.layer_count)
        ]
        self._positions_seen = size[2]
        self._filled_last: tuple[int, Ids] = 0, np.empty(0, np.int32)
        self._stop_tokens = device.indices(sampling.stop_tokens)
        self._token, self._position, self._length = zeros(count, 1), zeros(count, 1), zeros(count, 1)
        self._running = zeros(count, 1, dtype=torch.bool)
        # The spare column takes the writes of a slot whose reply is full.
        self._reply = zeros(count, sampling.max_new_tokens + 1)
        self._noise = zeros(count, sampling.max_new_tokens + 1, dtype=torch.float32)
        self._numbers = zeros(count, sampling.max_new_tokens + 1, 2, dtype=torch.float32)

    def prefill(self, slots: list[int], prompts: list[Ids]) -> None:
        # Equal prompts arrive in a run, which is prefilled once. The last fill may have begun the first run.
        runs = [list(run) for _, run in groupby(zip(slots, prompts, strict=True), lambda pair: pair[1].tobytes())]
        if np.array_equal(self._filled_last[1], prompts[0]):
            self._copy_caches({slot: self._filled_last[0] for slot, _ in runs.pop(0)})
        self._filled_last = slots[-1], prompts[-1]
        rows, limit = [Tokens.read_at_end(run[0][1]) for run in runs], self._backbone.plan.prefill_tokens
        for indices in split([[row] for row in rows], limit, limit):
            store = partial(self.store, self._backbone.device.indices([runs[index][0][0] for index in indices]))
            self._backbone.prefill(self._policy, [rows[index].ids for index in indices], store)
        self._copy_caches({slot: run[0][0] for run in runs for slot, _ in run[1:]})

    def store(self, slots: Tensor, layer: int, prompts: LayerCache) -> None:
        cache = self._caches[layer]
        # A kept pass may be padded for a longer prompt, of another shift.
        width = min(prompts.keys.shape[2], cache.keys.shape[2])
        cache.keys[slots, :, :width] = prompts.keys[:, :, :width]
        cache.values[slots, :, :width] = prompts.values[:, :, :width]

    def begin(self, slots: list[int], prompts: list[Ids], noise: Tensor) -> None:
        """Once the prompts' keys and values are in the cache."""
        put = self._backbone.device.indices
        # The first step reads each prompt's last token again, so that all sampling happens in one place.
        chosen = put(slots)
        self._token[chosen, 0] = put([prompt[-1] for prompt in prompts])
        self._position[chosen, 0] = put([len(prompt) - 1 for prompt in prompts])
        self._length[chosen] = 0
        self._running[chosen] = True
        self._noise[chosen, :-1] = noise.to(self._noise.device)

    def _copy_caches(self, sources: dict[int, int]) -> None:
        """Into each slot, from its source. What follows the prompt there is overwritten before it is read."""
        if sources:
            into, source = map(self._backbone.device.indices, (list(sources), list(sources.values())))
            for cache in self._caches:
                # Each gathers a copy, beside a cache that fills the card, so one is freed before the next.
                cache.keys[into] = cache.keys[source]
                cache.values[into] = cache.values[source]

    def narrow(self, occupants: dict[int, int]) -> dict[int, int]:
        """From now on, computes only what the next step needs. Returns the occupants by their new slots.

        A slot is left empty only once no prompt waits, so none is ever needed again.
        """
        count = len(occupants)
        holes = [slot for slot in range(count) if slot not in occupants]
        moves = dict(zip(holes, (slot for slot in occupants if slot >= count), strict=True))
        self._copy_caches(moves)

        def kept(state: Tensor) -> Tensor:
            state[holes] = state[list(moves.values())]
            return state[:count]

        if count < self.count:
            self._token, self._position, self._length = map(kept, (self._token, self._position, self._length))
            self._running, self._reply = kept(self._running), kept(self._reply)
            self._noise, self._numbers = kept(self._noise), kept(self._numbers)
        self.count, self._positions_seen = count, int(self._position.max()) + 1
        return {slot: occupants[moves.get(slot, slot)] for slot in range(count)}

    def step(self, decode: type[Decode]) -> None:
        seen = slice(self.count), slice(None), slice(self._positions_seen)
        decodes = [
            decode(LayerCache(each.keys[seen], each.values[seen]), self._position[:, 0]) for each in self._caches
        ]
        states = self._backbone.run(self._policy, self._token, self._position, decodes)[:, 0]
        logits = self._backbone.vocabulary.logits(states, self._policy)
        tokens, numbers = self._sampling.pick(states, logits, self._noise.gather(1, self._length), self._head)
        self._token.copy_(tokens)
        self._numbers.scatter_(1, self._length[..., None].expand(-1, 1, 2), numbers[:, None])
        self._reply.scatter_(1, self._length, self._token)
        self._length += self._running
        stopped = (self._token == self._stop_tokens).any(1, keepdim=True)
        self._running &= ~stopped & (self._length < self._sampling.max_new_tokens)
        self._position += self._running

    def finished_replies(self, occupied: Iterable[int]) -> dict[int, Reply]:
        running, lengths = torch.cat([self._running, self._length], 1).T.tolist()
        if not (done := [slot for slot in occupied if not running[slot]]):
            return {}
        ids, numbers = self._reply.cpu().numpy(), self._numbers.cpu()
        return {
            slot: Reply(ids[slot, : lengths[slot]].astype(np.int32), *numbers[slot, : lengths[slot]].T.clone())
            for slot in done
        }
