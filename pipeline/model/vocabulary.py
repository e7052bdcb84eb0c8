"""From hidden states to logits and log-probabilities, a chunk of positions at a time."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from onecard.pipeline.model import anatomy
from onecard.pipeline.model.products import product
from onecard.pipeline.model.roles import Role


class Vocabulary:
    def __init__(self, model: PreTrainedModel) -> None:
        self.linear = cast(nn.Linear, model.get_output_embeddings())
        self.config = model.config.get_text_config()
        self.width = self.linear.in_features
        _, self._name = anatomy.vocabulary_names(model)
        self._bias_name = f"{anatomy.name_of(model, self.linear)}.bias"

    def logits(self, states: Tensor, role: Role) -> Tensor:
        """[positions, vocabulary], in fp32."""
        return self._logits(states, role, self._own_logits(states, role))

    def logprobs(self, states: Tensor, role: Role, targets: Tensor, temperature: float, rows: int) -> Tensor:
        """[positions], in fp32. Logits exist for only `rows` positions at a time, in the backward pass too."""

        def chunk(states: Tensor, own_logits: Tensor, targets: Tensor) -> Tensor:
            logits = self._logits(states, role, own_logits)
            return -cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")

        parts = zip(states.split(rows), self._own_logits(states, role).split(rows), targets.split(rows), strict=True)
        if not states.requires_grad:
            return torch.cat([chunk(*part) for part in parts])
        if role.weights:  # The output layer's gradient cannot be taken before the loss's is known.
            return torch.cat([checkpoint(chunk, *part, use_reentrant=False) for part in parts])
        return torch.cat([_RowByRow.apply(chunk, *part) for part in parts])  # type: ignore[no-untyped-call]

    def _own_logits(self, states: Tensor, role: Role) -> Tensor:
        """Of the tokens that the role has rows for."""
        if (rows := role.rows.get(self._name)) is None:
            return states.new_zeros(len(states), 0)
        return states @ rows.weight.to(states.dtype).T

    def _logits(self, states: Tensor, role: Role, own_logits: Tensor) -> Tensor:
        weight = role.weights.get(f"{self._name}.weight", self.linear.weight).to(states.dtype)
        logits: Tensor = _WideProduct.apply(states, weight)  # type: ignore[no-untyped-call]
        if rows := role.rows.get(self._name):
            logits.index_copy_(1, rows.tokens, own_logits.float())
        if self.linear.bias is not None:
            logits += role.weights.get(self._bias_name, self.linear.bias)
        # What some architectures do after the output layer. The reload check would catch one that is not here.
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits


class _WideProduct(torch.autograd.Function):
    """states @ weight.T, in fp32. In bf16 a logit of 40 is a multiple of 0.25, which is noise in every ratio and KL."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states, weight)
        if states.is_cuda and states.dtype != torch.float32:
            return torch.mm(states, weight.T, out_dtype=torch.float32)
        return product(states, weight).float()

    @staticmethod
    def backward(ctx: Any, by_logits: Tensor) -> tuple[Tensor, Tensor | None]:
        states, weight = ctx.saved_tensors
        by_logits = by_logits.to(weight.dtype)
        return product(by_logits, weight.T), by_logits.T @ states if ctx.needs_input_grad[1] else None


class _RowByRow(torch.autograd.Function):
    """For a function whose every output depends on its own input row alone.

    The gradient of the outputs' sum is then the whole Jacobian. Taking it straight away frees the logits, and unlike
    recomputation it costs no second pass through the output layer.
    """

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], states: Tensor, own_logits: Tensor, targets: Tensor
    ) -> Tensor:
        inputs = states.detach().requires_grad_(), own_logits.detach().requires_grad_()
        with torch.enable_grad():
            out = function(*inputs, targets)
            ctx.save_for_backward(*torch.autograd.grad(out.sum(), inputs, materialize_grads=True))
        return out.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor, None]:
        by_state, by_own_logits = ctx.saved_tensors
        return None, upstream[:, None] * by_state, upstream[:, None] * by_own_logits, None
