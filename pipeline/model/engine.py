"""The rollout engine: a fixed number of slots over a preallocated KV cache, refilled as replies finish.

A decode step keeps all its state on the device, so that a GPU replays it as one graph. The CPU runs the same step.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from subprocess import CalledProcessError
from typing import Protocol

import torch
from torch import Tensor

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.model.attention import Decode
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.graphs import CudaRecorder, Recorder, Step, run_eagerly
from onecard.pipeline.model.kept_prompts import KeptPrompts
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.sampling import Reply, Sampling
from onecard.pipeline.model.shifts import shifts
from onecard.pipeline.model.slots import Slots

GPU_STEPS_BETWEEN_LOOKS = 8
"""Looking for finished replies stalls a GPU, and each refill costs it a pass."""
FEWEST_STEPS_TO_FOLD = 6
"""Folding an adapter writes every matrix once, which fewer decode steps would not repay."""


class Sampler(Protocol):
    def sample(
        self,
        policy: Role,
        prompts: Sequence[Ids],
        noise: Tensor,
        head: Head | None = None,
        kept: KeptPrompts | None = None,
    ) -> list[Reply]:
        """A reply to each prompt. `head` reads its values, and `kept` may spare it the prefill."""


class Engine:
    def __init__(self, backbone: Backbone, sampling: Sampling, record: Recorder | None = None) -> None:
        self._backbone, self._sampling = backbone, sampling
        on_gpu = backbone.device.is_gpu
        self._record = record or (CudaRecorder() if on_gpu else run_eagerly)
        self._most_slots = 0
        self._stride = min(GPU_STEPS_BETWEEN_LOOKS, sampling.max_new_tokens) if on_gpu else 1
        # A graph's shapes are fixed. A CPU's are not, and it pays for every row and position that it computes.
        self._narrows = backbone.device.place.type == "cpu" and record is None
        # fp16 is the path of cards that Triton does not support.
        self._decode = _use_kernels(backbone) if on_gpu and backbone.device.dtype == torch.bfloat16 else Decode

    @torch.no_grad()
    def sample(
        self,
        policy: Role,
        prompts: Sequence[Ids],
        noise: Tensor,
        head: Head | None = None,
        kept: KeptPrompts | None = None,
    ) -> list[Reply]:
        backbone, new_tokens = self._backbone, self._sampling.max_new_tokens
        folds = backbone.plan.folds_adapters and new_tokens >= FEWEST_STEPS_TO_FOLD
        policy = backbone.folded(policy) if folds else policy.frozen(backbone.device.place, backbone.device.dtype)
        replies: dict[int, Reply] = {}
        # With no graph to replay, autograd's bookkeeping is a tenth of a small model's step.
        with torch.inference_mode() if self._narrows else nullcontext():
            for count, episodes in shifts(prompts, new_tokens, backbone.plan):
                # The cache is this shift's alone: the next shift or phase needs its bytes. A graph holds raw
                # addresses, so it lives no longer than the cache does, and every shift records its own.
                slots = Slots(backbone, self._sampling, policy, head, count, len(prompts[episodes[0]]))
                replies |= self._work_through(slots, deque(episodes), prompts, noise, kept)
                del slots
        return [replies[episode] for episode in range(len(prompts))]

    def _work_through(
        self, slots: Slots, waiting: deque[int], prompts: Sequence[Ids], noise: Tensor, kept: KeptPrompts | None
    ) -> dict[int, Reply]:
        # Uploads are counted as they are made, which a replay would not do.
        record = run_eagerly if self._backbone.residency.streams else self._record
        replay: Step | None = None
        occupants: dict[int, int] = {}
        replies: dict[int, Reply] = {}
        while waiting or occupants:
            free = [slot for slot in range(slots.count) if slot not in occupants][: len(waiting)]
            if episodes := [waiting.popleft() for _ in free]:
                entering = [prompts[episode] for episode in episodes]
                if kept:
                    kept.copy_out(episodes, free, slots.store)
                else:
                    slots.prefill(free, entering)
                slots.begin(free, entering, noise[episodes])
                occupants.update(zip(free, episodes, strict=True))
            if self._narrows:
                occupants = slots.narrow(occupants)
            for _ in range(self._stride):
                if replay:
                    replay()
                else:
                    self._make_room_to_record(slots.count)
                    replay = record(partial(slots.step, self._decode))
            self._backbone.device.count("computed_tokens", self._stride * slots.count)
            for slot, reply in slots.finished_replies(occupants).items():
                replies[occupants.pop(slot)] = reply
        return replies

    def _make_room_to_record(self, slots: int) -> None:
        """Graphs share a pool of scratch space. More slots make it grow, and nothing can be freed during a capture."""
        if slots > self._most_slots:
            torch.cuda.empty_cache()
            self._most_slots = slots


def _use_kernels(backbone: Backbone) -> type[Decode]:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, CalledProcessError) as error:
        print(f"Rollouts are slower without Triton, which needs a C compiler and Python's headers: {error}")
        return Decode
    from onecard.pipeline.model.kernels import cache_attention, nf4_matmul

    for projection in backbone.projections.values():
        if nf4_matmul.supports(projection.frozen):
            projection.decode_kernel = nf4_matmul.project
    return cache_attention.KernelDecode
