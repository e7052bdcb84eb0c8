"""Adds an adapter into its base's own 16- or 32-bit weights, one shard at a time.

Never into 4-bit weights: requantising would erase nearly all of a small update.
"""

import json
from pathlib import Path

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from onecard.pipeline.memory.forecast import SHARD_BYTES
from onecard.pipeline.model.roles import Role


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
        return weight.float().addmm(first, second, alpha=role.scale).to(weight.dtype)
    if role.end_row and weight.data_ptr() == base.get_output_embeddings().weight.data_ptr():
        weight = weight.clone()
        weight[role.end_row.token] = role.end_row.weight[0]
    return weight
