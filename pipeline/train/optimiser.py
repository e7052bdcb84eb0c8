"""The optimiser of a stage's fp32 weights, with its schedule, gradient clipping and, for fp16, loss scaling."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from bitsandbytes.optim.adamw import AdamW8bit
from torch import Tensor
from transformers.optimization import Adafactor

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.moves import HostCopy
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Training

MOST_BOOST, UNBOOSTED_WIDTH = 20, 12_000
FIRST_LOSS_SCALE = 2.0**12
MOST_SKIPS_IN_A_ROW = 12
"""By then the loss scale has fallen from its first value to 1, so overflow is not the cause."""


def learning_rate(stage: Training, step: int, steps: int) -> float:
    """For steps 1 to `steps`. It is never 0, so that even the only step of a tiny run learns."""
    warm_up = max(1, math.ceil(round(stage.warmup_steps(steps), 6)))
    if step <= warm_up:
        return stage.peak_rate * step / warm_up
    done = (step - warm_up) / (steps - warm_up + 1)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return stage.peak_rate * shares[stage.schedule]


def _groups(weights: Sequence[Tensor], rows: Sequence[Tensor], stage: Training) -> list[dict[str, Any]]:
    rest = [weight for weight in weights if not any(weight is own for own in rows)]
    return [
        {"params": [weight for weight in rest if weight.ndim > 1], "weight_decay": stage.weight_decay, "boost": 1},
        {"params": [weight for weight in rest if weight.ndim <= 1], "weight_decay": 0.0, "boost": 1},
        *({"params": [own], "weight_decay": 0.0, "boost": _boost(own.shape[1])} for own in rows),
    ]


def _boost(hidden: int) -> float:
    """A token's row starts from nothing, and a step moves its logit in proportion to the row's width."""
    return min(MOST_BOOST, max(1, UNBOOSTED_WIDTH / hidden))


def _build(groups: list[dict[str, Any]], stage: Training, eps: float, momentum: float) -> torch.optim.Optimizer:
    adam: dict[str, Any] = {"lr": 0.0, "eps": eps, "betas": (momentum, 0.999)}
    match stage.optimizer:
        case "adamw":
            return torch.optim.AdamW(groups, **adam, fused=True)
        case "adafactor":
            # torch's scales each step by the weight's own size, so an adapter that starts at zero would stay there.
            return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)
    return AdamW8bit(groups, **adam, min_8bit_size=1, is_paged=stage.optimizer == "paged_adamw_8bit")


class Optimiser:
    def __init__(
        self,
        weights: Sequence[Tensor],
        stage: Training,
        device: Device,
        *,
        eps: float = 1e-8,
        momentum: float = 0.9,
        rows: Sequence[Tensor] = (),
    ) -> None:
        """`rows` are those of the weights that stand for tokens, and are to learn faster."""
        self.weights = list(weights)
        self._stage, self._device = stage, device
        self._moments: HostCopy | None = None
        self._inner = _build(_groups(self.weights, rows, stage), stage, eps, momentum)
        self._scaler = torch.amp.GradScaler(device.place.type, FIRST_LOSS_SCALE, enabled=device.dtype == torch.float16)
        self.applied = self.skipped = self._skips_in_a_row = 0
        self._grad_norm, self._unscaled = 0.0, False
        self._allocate_state()

    def _allocate_state(self) -> None:
        """By a step that changes nothing. Running out of memory could leave a real first step half done."""
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        self._inner.step()
        self._inner.zero_grad()
        for state in self._inner.state.values():
            state["step"] *= 0

    def keep_moments_on_host(self) -> None:
        if self._moments is None:
            state = [each for weight in self.weights for each in self._inner.state[weight].values()]
            self._moments = HostCopy([each for each in state if torch.is_tensor(each) and each.ndim], self._device)
            self._moments.leave()

    def schedule(self, step: int, steps: int) -> None:
        for group in self._inner.param_groups:
            group["lr"] = group["boost"] * learning_rate(self._stage, step, steps)

    def accumulate(self, loss: Tensor) -> Tensor:
        self._scaler.scale(loss).backward()
        return loss.detach()

    def discard_gradients(self) -> None:
        self._inner.zero_grad()
        # Or, if it had unscaled them already, it would refuse to unscale the next.
        if self._unscaled:
            self._scaler.update(self._scaler.get_scale())
        self._unscaled = False

    def step(self) -> None:
        """Apply what has accumulated, unless it overflowed."""
        with self._moments.visiting(changing=True) if self._moments else nullcontext():
            self._step()

    def _step(self) -> None:
        self._unscaled = True
        self._scaler.unscale_(self._inner)
        self._grad_norm = torch.nn.utils.clip_grad_norm_(self.weights, self._stage.max_grad_norm).item()
        if math.isfinite(self._grad_norm):
            self._scaler.step(self._inner)
            self.applied, self._skips_in_a_row = self.applied + 1, 0
        else:
            self.skipped, self._skips_in_a_row = self.skipped + 1, self._skips_in_a_row + 1
        self._scaler.update()
        self._unscaled = False
        self.discard_gradients()
        if self._skips_in_a_row > MOST_SKIPS_IN_A_ROW:
            raise self.divergence()

    def divergence(self) -> JobError:
        return JobError(
            f"The gradients were NaN or infinite for {self._skips_in_a_row} steps in a row. "
            "Lower learning_rate, or use a wider precision."
        )

    def metrics(self) -> Metrics:
        rate = self._inner.param_groups[0]["lr"]
        return {"learning_rate": rate, "grad_norm": self._grad_norm, "skipped_steps": self.skipped}

    def state(self) -> dict[str, Any]:
        """A copy on the host, with the weights."""
        return {
            "weights": list(map(_on_host, self.weights)),
            "states": [{key: _on_host(each) for key, each in self._inner.state[w].items()} for w in self.weights],
            "scaler": self._scaler.state_dict(),
            "counts": (self.applied, self.skipped, self._skips_in_a_row),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for weight, saved, saved_state in zip(self.weights, state["weights"], state["states"], strict=True):
            weight.copy_(saved)
            own = self._inner.state[weight]
            for key, each in saved_state.items():
                own[key] = own[key].copy_(each) if torch.is_tensor(each) else each
        self._scaler.load_state_dict(state["scaler"])
        self.applied, self.skipped, self._skips_in_a_row = state["counts"]


def _on_host(value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
