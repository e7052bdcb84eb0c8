"""From hidden states to logits and log-probabilities, a chunk of positions at a time."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from onecard.pipeline.model.roles import EndRow


class Vocabulary:
    def __init__(self, model: PreTrainedModel) -> None:
        self.linear = cast(nn.Linear, model.get_output_embeddings())
        self.config = model.config.get_text_config()
        self.width = self.linear.in_features

    def logits(self, states: Tensor, end_row: EndRow | None) -> Tensor:
        """[positions, vocabulary], in fp32."""
        return self._logits(states, end_row, self._end_logit(states, end_row))

    def logprobs(
        self, states: Tensor, end_row: EndRow | None, targets: Tensor, temperature: float, rows: int
    ) -> Tensor:
        """[positions], in fp32. Logits exist for only `rows` positions at a time, in the backward pass too."""

        def chunk(states: Tensor, end_logit: Tensor, targets: Tensor) -> Tensor:
            logits = self._logits(states, end_row, end_logit)
            return -cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")

        parts = zip(states.split(rows), self._end_logit(states, end_row).split(rows), targets.split(rows), strict=True)
        if not states.requires_grad:
            return torch.cat([chunk(*part) for part in parts])
        return torch.cat([_RowByRow.apply(chunk, *part) for part in parts])  # type: ignore[no-untyped-call]

    def untrained_row(self, token: int) -> EndRow | None:
        """The token's output row, if the base has not learnt to end a text with it.

        Reserved tokens often have rows that are zero or all alike. No hidden state can then favour one of them.
        """
        weight, own_ends = self.linear.weight, self.config.eos_token_id
        norms = torch.linalg.vector_norm(weight, dim=1)
        lookalikes = (weight @ (weight[token] / norms[token]) / norms > 0.99).sum()
        trained = token in (own_ends if isinstance(own_ends, list) else [own_ends]) and lookalikes == 1
        return None if trained else EndRow(token, weight[token, None].detach().float())

    def _end_logit(self, states: Tensor, end_row: EndRow | None) -> Tensor:
        if end_row is None:
            return states.new_zeros(len(states))
        logit = states @ end_row.weight[0].to(states.dtype)
        return logit if self.linear.bias is None else logit + self.linear.bias[end_row.token]

    def _logits(self, states: Tensor, end_row: EndRow | None, end_logit: Tensor) -> Tensor:
        logits: Tensor = _WideProduct.apply(states, self.linear.weight)  # type: ignore[no-untyped-call]
        if self.linear.bias is not None:
            logits += self.linear.bias
        if end_row:
            logits[:, end_row.token] = end_logit
        # What some architectures do after the output layer. The reload check would catch one that is not here.
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits


class _WideProduct(torch.autograd.Function):
    """states @ frozen.T, in fp32. In bf16 a logit of 40 is a multiple of 0.25, which is noise in every ratio and KL."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, frozen: Tensor) -> Tensor:
        ctx.frozen = frozen
        if states.is_cuda and states.dtype != torch.float32:
            return torch.mm(states, frozen.T, out_dtype=torch.float32)
        return (states @ frozen.T).float()

    @staticmethod
    def backward(ctx: Any, by_logits: Tensor) -> tuple[Tensor, None]:
        return by_logits.to(ctx.frozen.dtype) @ ctx.frozen, None


class _RowByRow(torch.autograd.Function):
    """For a function whose every output depends on its own input row alone.

    The gradient of the outputs' sum is then the whole Jacobian. Taking it straight away frees the logits, and unlike
    recomputation it costs no second pass through the output layer.
    """

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], states: Tensor, end_logit: Tensor, targets: Tensor
    ) -> Tensor:
        inputs = states.detach().requires_grad_(), end_logit.detach().requires_grad_()
        with torch.enable_grad():
            out = function(*inputs, targets)
            ctx.save_for_backward(*torch.autograd.grad(out.sum(), inputs, materialize_grads=True))
        return out.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor, None]:
        by_state, by_end_logit = ctx.saved_tensors
        return None, upstream[:, None] * by_state, upstream * by_end_logit, None
