"""Adds an adapter into its base's own 16- or 32-bit weights, one shard at a time.

Never into 4-bit weights: requantising would erase nearly all of a small update.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from onecard.pipeline.memory.forecast import SHARD_BYTES
from onecard.pipeline.model.roles import Role

FLOAT_EXPONENT = 0x7F800000
MATRICES_COMPARED = 30


def write_merged_weights(base: PreTrainedModel, role: Role, folder: Path) -> None:
    """`base` is on the host, where its weights stay mapped from their files. Only one shard is ever copied."""
    tied_copies = dict(base.named_parameters(remove_duplicate=False)).keys() - dict(base.named_parameters()).keys()
    weights = {name: tensor for name, tensor in base.state_dict().items() if name not in tied_copies}
    shards = split_torch_state_dict_into_shards(weights, max_shard_size=SHARD_BYTES)
    for file, names in shards.filename_to_tensors.items():
        merged = {name: _merged(base, role, name, weights[name]).contiguous() for name in names}
        save_file(merged, folder / file, metadata={"format": "pt"})
        del merged
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _merged(base: PreTrainedModel, role: Role, name: str, weight: Tensor) -> Tensor:
    module = name.removesuffix(".weight")
    if module in role.updates:
        down, up = role.updates[module]
        first, second = (down.T, up.T) if isinstance(base.get_submodule(module), Conv1D) else (up, down)
        return _rounded(weight.float().addmm(first, second, alpha=role.scale), weight.dtype)
    if role.end_row and weight.data_ptr() == base.get_output_embeddings().weight.data_ptr():
        weight = weight.clone()
        weight[role.end_row.token] = role.end_row.weight[0]
    return weight


def _rounded(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Up or down at random, so that it is right on average.

    A fine-tune's change to a weight is often under half of bf16's step, and rounding to the nearest would undo it.
    """
    if dtype == torch.float32:
        return exact
    step = (exact.view(torch.int32) & FLOAT_EXPONENT).view(torch.float32).mul_(torch.finfo(dtype).eps)
    return exact.addcmul_(_noise(exact.shape), step).to(dtype)


@cache
def _noise(shape: torch.Size) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).sub_(0.5)


def share_kept(adapted: PreTrainedModel, merged: PreTrainedModel) -> float:
    """How much of peft's own update the merged weights hold, along its direction, in a sample of the matrices."""
    modules: list[tuple[str, Any]] = [named for named in adapted.named_modules() if isinstance(named[1], LoraLayer)]
    held = whole = 0.0
    for name, module in modules[:: 1 + len(modules) // MATRICES_COMPARED]:
        update = module.get_delta_weight("default").float()
        change = merged.get_parameter(f"{name}.weight").float() - module.base_layer.weight
        held, whole = held + (change * update).sum().item(), whole + update.square().sum().item()
    return held / whole if whole else 1.0
