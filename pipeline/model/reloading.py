"""Artifacts loaded back the way that users will load them, with stock transformers and peft, and compared."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from onecard.pipeline.data.tokens import Tokens
from onecard.pipeline.errors import JobError
from onecard.pipeline.memory.device import Device
from onecard.pipeline.model.adapter_files import SCORE, WEIGHTS, read_config, read_offset
from onecard.pipeline.model.loading import load_stock, load_tokenizer
from onecard.pipeline.protocol import Record

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
"""The mean gap that rounding alone explains, between two ways to compute the same log-probabilities or scores."""


class Probe(Record):
    """A few rows, and what the model made of them: every token's log-probability, or a score for each row."""

    rows: list[list[int]]
    outputs: list[float]

    def predicting(self) -> list[Tokens]:
        return [Tokens.predicting(np.array(row, np.int32), 1) for row in self.rows]

    def gap(self, outputs: Tensor) -> float:
        return (outputs.float().cpu() - torch.tensor(self.outputs)).abs().mean().item()

    def verify(self, outputs: Tensor, tolerance: float, what: str) -> float:
        if not (gap := self.gap(outputs)) <= tolerance:
            raise JobError(
                f"Reloaded with stock libraries, {what} differs from the trained model by {gap:.3g}, where rounding "
                f"explains {tolerance:.3g}. It was not published. This architecture may need support in onecard."
            )
        return gap


def with_adapter(folder: Path, base: str, placement: dict[str, Any]) -> PeftModel:
    if read_config(folder, base).task_type == "SEQ_CLS":
        options = {"num_labels": 1, "pad_token_id": load_tokenizer(str(folder)).pad_token_id, **placement}
        model = load_stock(AutoModelForSequenceClassification, base, fresh=(f"{SCORE}.weight",), **options)
    else:
        model = load_stock(AutoModelForCausalLM, base, **placement)
    return PeftModel.from_pretrained(model, folder)


@torch.no_grad()
def stock_logprobs(model: nn.Module, probe: Probe, device: Device) -> Tensor:
    def logprobs(ids: Tensor) -> Tensor:
        logits: Tensor = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(1, ids[1:, None].to(logits.device))[:, 0]

    return torch.cat([logprobs(device.indices(row)) for row in probe.rows])


@torch.no_grad()
def verify_adapter(folder: Path, base: str, placement: dict[str, Any], probe: Probe, device: Device) -> float:
    """The mean gap between the reloaded adapter's outputs and the probe's."""
    model = with_adapter(folder, base, placement)
    # A small update hides within the outputs' rounding, so the tensors themselves are compared too.
    loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
    for name, saved in load_file(folder / WEIGHTS).items():
        if name not in loaded or not torch.allclose(loaded[name].float().cpu(), saved, rtol=2**-7, atol=1e-6):
            raise JobError(f"Stock peft did not load {name} from the saved adapter. It was not published.")
    if model.active_peft_config.task_type == "SEQ_CLS":
        scores = [model(input_ids=device.indices(row)[None], use_cache=False).logits[0] for row in probe.rows]
        outputs = torch.cat(scores).float() + read_offset(folder)
    else:
        outputs = stock_logprobs(model, probe, device)
    size = max(1.0, float(np.abs(probe.outputs).mean()) / 4)
    return probe.verify(outputs, TOLERANCE[device.dtype] * size, "the adapter")
