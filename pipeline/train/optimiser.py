"""AdamW over fp32 weights, with its schedule, gradient clipping and, for fp16, loss scaling."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.device import Device
from onecard.pipeline.memory.moves import HostCopy
from onecard.pipeline.protocol import Metrics
from onecard.pipeline.spec import Training

MOMENTS = "exp_avg", "exp_avg_sq"
WARM_UP_SHARE = 0.03
FIRST_LOSS_SCALE = 2.0**12
MOST_SKIPS_IN_A_ROW = 12
"""By then the loss scale has fallen from its first value to 1, so overflow is not the cause."""


def learning_rate(peak: float, step: int, steps: int) -> float:
    """For steps 1 to `steps`. It is never 0, so that even the only step of a tiny run learns."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    return peak * min(step / warm_up, (steps - step + 1) / (steps - warm_up + 1))


class Optimiser:
    def __init__(self, weights: Sequence[Tensor], stage: Training, device: Device, *, eps: float = 1e-8) -> None:
        self.weights = list(weights)
        self._stage, self._device = stage, device
        self._moments: HostCopy | None = None
        self._adam = torch.optim.AdamW(self.weights, eps=eps, weight_decay=0.0, fused=True)
        self._scaler = torch.amp.GradScaler(device.place.type, FIRST_LOSS_SCALE, enabled=device.dtype == torch.float16)
        self.applied = self.skipped = self._skips_in_a_row = 0
        self._grad_norm, self._unscaled = 0.0, False
        # Adam would allocate these in its first step, which running out of memory could then leave half done.
        for weight in self.weights:
            moments = {name: torch.zeros_like(weight) for name in MOMENTS}
            self._adam.state[weight] = {"step": weight.new_zeros(()), **moments}

    def keep_moments_on_host(self) -> None:
        if self._moments is None:
            moments = [self._adam.state[weight][name] for weight in self.weights for name in MOMENTS]
            self._moments = HostCopy(moments, self._device)
            self._moments.leave()

    def schedule(self, step: int, steps: int) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate(self._stage.learning_rate, step, steps)

    def accumulate(self, loss: Tensor) -> Tensor:
        self._scaler.scale(loss).backward()
        return loss.detach()

    def discard_gradients(self) -> None:
        self._adam.zero_grad()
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
        self._scaler.unscale_(self._adam)
        self._grad_norm = torch.nn.utils.clip_grad_norm_(self.weights, self._stage.max_grad_norm).item()
        if math.isfinite(self._grad_norm):
            self._scaler.step(self._adam)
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
        rate = self._adam.param_groups[0]["lr"]
        return {"learning_rate": rate, "grad_norm": self._grad_norm, "skipped_steps": self.skipped}

    def state(self) -> dict[str, Any]:
        """A copy on the host, with the weights."""
        return {
            "tensors": [tensor.detach().to("cpu", copy=True) for tensor in self._tensors()],
            "scaler": self._scaler.state_dict(),
            "counts": (self.applied, self.skipped, self._skips_in_a_row),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip(self._tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)
        self._scaler.load_state_dict(state["scaler"])
        self.applied, self.skipped, self._skips_in_a_row = state["counts"]

    def _tensors(self) -> list[Tensor]:
        return [tensor for weight in self.weights for tensor in (weight, *self._adam.state[weight].values())]
