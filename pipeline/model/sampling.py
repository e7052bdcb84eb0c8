"""Plain softmax sampling, whose noise depends on the episode and not on how episodes are batched."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    stop_tokens: list[int]

    def noise(self, seed: int, step: int, episodes: int) -> Tensor:
        """[episodes, max_new_tokens], uniform in [0, 1), keyed by seed, step, episode and position."""
        streams = (np.random.default_rng([seed, step, episode]) for episode in range(episodes))
        return torch.from_numpy(np.stack([stream.random(self.max_new_tokens, np.float32) for stream in streams]))

    def pick(self, logits: Tensor, noise: Tensor) -> Tensor:
        """[rows, vocabulary] and [rows, 1] to tokens, [rows, 1], by inverting the distribution function."""
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, noise * cumulative[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
