"""Rollouts through transformers' own `generate`: the tests' oracle, and the path for models that cannot be packed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.model.backbone import Backbone
from onecard.pipeline.model.kept_prompts import KeptPrompts
from onecard.pipeline.model.roles import Head, Role
from onecard.pipeline.model.sampling import Reply, Sampling


class PaddedEngine:
    def __init__(self, backbone: Backbone, sampling: Sampling) -> None:
        self._backbone, self._sampling = backbone, sampling
        # Replaces the model's own, whose top-k, top-p and penalties would sample from another policy.
        backbone.model.generation_config = GenerationConfig(
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=sampling.stop_tokens,
            pad_token_id=sampling.stop_tokens[0],
            use_cache=True,
        )

    @torch.no_grad()
    def sample(
        self,
        policy: Role,
        prompts: Sequence[Ids],
        noise: Tensor,
        head: Head | None = None,
        kept: KeptPrompts | None = None,
    ) -> list[Reply]:
        plan = self._backbone.plan
        rows = max(1, min(plan.rollout_rows, plan.prefill_tokens // max(map(len, prompts))))
        waves = (slice(start, start + rows) for start in range(0, len(prompts), rows))
        return [reply for wave in waves for reply in self._sample_wave(policy, prompts[wave], noise[wave], head)]

    def _sample_wave(self, policy: Role, prompts: Sequence[Ids], noise: Tensor, head: Head | None) -> list[Reply]:
        backbone = self._backbone
        rows = [backbone.device.indices(prompt) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        states: list[Tensor] = []
        numbers: list[Tensor] = []

        def force_our_choice(so_far: Tensor, scores: Tensor) -> Tensor:
            state, drawn = states.pop(), noise[:, len(numbers), None].to(so_far.device)
            token, picked = self._sampling.pick(state, backbone.vocabulary.logits(state, policy), drawn, head)
            numbers.append(picked)
            return torch.zeros_like(scores).scatter_(1, token, 1.0)

        trunk_hook = backbone.vocabulary.linear.register_forward_pre_hook(lambda _, args: states.append(args[0][:, -1]))
        model: Any = backbone.model
        with trunk_hook, backbone.playing(policy):
            out = model.generate(input_ids=ids, attention_mask=mask, logits_processor=[force_our_choice])
        backbone.device.count("computed_tokens", out.numel())
        replies = out[:, ids.shape[1] :].cpu().numpy().astype(np.int32)
        stops = np.isin(replies, self._sampling.stop_tokens)
        lengths = np.where(stops.any(1), stops.argmax(1) + 1, replies.shape[1])
        lines = zip(replies, torch.stack(numbers, 1).cpu(), lengths, strict=True)
        return [Reply(reply[:length], *line[:length].T) for reply, line, length in lines]
