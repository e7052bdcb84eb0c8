"""Shares and means, with their 95% intervals."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from onecard.pipeline.protocol import Metrics
from onecard.pipeline.train.losses import preference_loss


def finite(metrics: Metrics) -> Metrics:
    """JSON has no NaN. A training step that gave one shows in `skipped_steps`."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def share_won(first: Tensor, second: Tensor) -> float:
    """A tie counts as half."""
    return (torch.sign(first - second).float().mean().item() + 1) / 2


def judge_pairs(scores: Tensor) -> Metrics:
    """[pairs, 2], with the chosen side first."""
    return {"loss": preference_loss(*scores.T).mean().item(), "accuracy": share_won(*scores.T)}


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    weight = 1.96**2 / count
    centre, spread = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return (centre - spread) / (1 + weight), (centre + spread) / (1 + weight)


def mean_interval(numbers: Tensor, groups: Sequence[Hashable]) -> tuple[float, float, float]:
    """The mean and its bounds. Replies to one prompt go together, so each group counts as one draw.

    With one group, the bounds hold only for that one. Of one number they are infinite.
    """
    places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
    mean = numbers.double().mean()
    gaps = numbers - mean
    if len(places) > 1:
        gaps = gaps.new_zeros(len(places)).index_add(0, torch.tensor([places[group] for group in groups]), gaps)
    draws = len(gaps)
    if draws < 2:
        return mean.item(), -math.inf, math.inf
    student = 1.96 + 2.4 / (draws - 1) + 8.4 / (draws - 1) ** 2  # At or just above Student's t.
    spread = student * math.sqrt(gaps.square().sum().item() * draws / (draws - 1)) / len(numbers)
    return mean.item(), mean.item() - spread, mean.item() + spread
