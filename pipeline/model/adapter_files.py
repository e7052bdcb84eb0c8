"""Roles on disk, as folders that stock peft loads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.errors import JobError
from onecard.pipeline.model.anatomy import name_of
from onecard.pipeline.model.roles import EndRow, Head, LowRank, Role

WEIGHTS = "adapter_model.safetensors"
OFFSET = "score_offset.json"
"""Stock heads have no bias, so what centres the scores is saved beside the weights."""
SCORE = "score"

_ROOT = "base_model.model."
_DOWN, _UP, _END_ROW = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class SavedAdapter:
    role: Role
    head: Head | None


def save_adapter(folder: Path, model: PreTrainedModel, base: str, role: Role, head: Head | None) -> None:
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in role.updates.items():
        tensors |= {name + _DOWN: down, name + _UP: up}
    rank = len(next(iter(role.updates.values())).down)
    config = LoraConfig(
        base_model_name_or_path=base,
        task_type="SEQ_CLS" if head else "CAUSAL_LM",
        r=rank,
        lora_alpha=round(role.scale * rank),
        target_modules=sorted({name.rpartition(".")[2] for name in role.updates}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        inference_mode=True,
    )
    if role.end_row:
        tied = model.config.tie_word_embeddings
        name = name_of(model, model.get_input_embeddings() if tied else model.get_output_embeddings())
        config.trainable_token_indices = {name: [role.end_row.token]}
        tensors[name + _END_ROW] = role.end_row.weight
    if head:
        config.modules_to_save = [SCORE]
        tensors[f"{SCORE}.weight"] = head.weight
    config.save_pretrained(str(folder))
    save_file({_ROOT + name: tensor.detach().cpu() for name, tensor in tensors.items()}, folder / WEIGHTS)
    if head:
        (folder / OFFSET).write_text(json.dumps({"offset": head.offset.item()}))


def read_offset(folder: Path) -> float:
    return float(json.loads((folder / OFFSET).read_text())["offset"])


def read_config(folder: Path, base: str) -> LoraConfig:
    config = LoraConfig.from_pretrained(str(folder))
    if config.base_model_name_or_path != base:
        raise JobError(f"{folder} was trained on {config.base_model_name_or_path}, and cannot be put on {base}.")
    return config


def load_adapter(folder: Path, base: str) -> SavedAdapter:
    config = read_config(folder, base)
    tensors = {name.removeprefix(_ROOT): tensor for name, tensor in load_file(folder / WEIGHTS).items()}
    names = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
    updates = {name: LowRank(tensors[name + _DOWN], tensors[name + _UP]) for name in names}
    end_row = head = None
    for name, (token,) in cast(dict[str, list[int]], config.trainable_token_indices or {}).items():
        end_row = EndRow(token, tensors[name + _END_ROW])
    if config.task_type == "SEQ_CLS":
        head = Head(tensors[f"{SCORE}.weight"], torch.tensor([read_offset(folder)]))
    return SavedAdapter(Role(updates, config.lora_alpha / config.r, end_row), head)
