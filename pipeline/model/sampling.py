"""Plain softmax sampling, whose noise depends on the episode and not on how episodes are batched."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onecard.pipeline.data.tokens import Ids
from onecard.pipeline.model.roles import Head

NO_NUMBERS = torch.empty(0)


class Reply(NamedTuple):
    """With what sampling it computed anyway, which saves PPO a pass."""

    ids: Ids
    """With its stop token, if it reached one."""
    logprobs: Tensor = NO_NUMBERS
    values: Tensor = NO_NUMBERS
    """Of the state before each token, or zeros if no head read them."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    stop_tokens: list[int]

    def noise(self, seed: int, step: int, episodes: int) -> Tensor:
        """[episodes, max_new_tokens], uniform in [0, 1), keyed by seed, step, episode and position."""
        streams = (np.random.default_rng([seed, step, episode]) for episode in range(episodes))
        return torch.from_numpy(np.stack([stream.random(self.max_new_tokens, np.float32) for stream in streams]))

    def pick(self, states: Tensor, logits: Tensor, noise: Tensor, value_head: Head | None) -> tuple[Tensor, Tensor]:
        """Tokens, [rows, 1], by inverting the distribution function; and [rows, 2] of a `Reply`'s numbers."""
        logprobs = (logits / self.temperature).log_softmax(-1)
        cumulative = logprobs.exp().cumsum_(-1)
        tokens = torch.searchsorted(cumulative, noise * cumulative[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
        picked = logprobs.gather(1, tokens)[:, 0]
        return tokens, torch.stack([picked, value_head(states) if value_head else torch.zeros_like(picked)], 1)
