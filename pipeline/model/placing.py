"""From a stock model whose weights are mapped from their files to one that runs on the device.

One matrix is converted at a time, so neither side ever holds the whole model in 16 bits.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, cast

from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn.modules import Linear4bit, Params4bit
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from onecard.pipeline.memory.device import Device
from onecard.pipeline.model import anatomy


def place(module: nn.Module, device: Device, *, leave_out: Collection[nn.Module] = ()) -> None:
    """Moves what is not there yet. Buffers keep their type: rotary frequencies need their fp32."""
    for part in module.modules():
        if part not in leave_out:
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                tensor.data = _converted(tensor, device)


def quantize_layer(layer: nn.Module, device: Device) -> None:
    """To NF4 with double quantisation, exactly as transformers would load it."""
    for name, linear in anatomy.linears(layer).items():
        quantized = Linear4bit(*anatomy.features(linear), False, device.dtype, quant_type="nf4", device="meta")
        weight: Any = Params4bit(_matrix(linear, device), quant_type="nf4", module=quantized)
        quantized.weight, quantized.bias = weight.to(device.place), cast(Any, linear.bias)
        # On some CPUs the layer would repack itself in its first rollout, and pass no gradient from then on.
        quantized.support_avx512bf16_for_cpu = False
        layer.set_submodule(name, quantized.eval())


def place_whole(model: PreTrainedModel, device: Device, *, quantized: bool) -> None:
    for layer in anatomy.layers(model).values() if quantized else ():
        quantize_layer(layer, device)
    place(model, device)


def stream(model: PreTrainedModel, device: Device, *, quantized: bool) -> None:
    """Each large part visits the device for its own forward pass, so a model of any size can run, slowly."""
    layers = list(anatomy.layers(model).values())
    parts = [
        part for part in (*layers, model.get_input_embeddings(), model.get_output_embeddings()) if part is not None
    ]
    place(model, device, leave_out={module for part in parts for module in part.modules()})
    for part in parts:
        tensors = [*part.parameters(), *part.buffers()]
        rounded = list(anatomy.linears(part).values()) if quantized and part in layers else []
        part.register_forward_pre_hook(partial(_arrive, tensors, rounded, device))
        part.register_forward_hook(partial(_leave, [(tensor, tensor.data) for tensor in tensors]))


def _arrive(tensors: list[Tensor], rounded: list[nn.Linear | Conv1D], device: Device, *_: object) -> None:
    for tensor in tensors:
        tensor.data = _converted(tensor, device)
    for linear in rounded:
        matrix = dequantize_4bit(*quantize_4bit(_matrix(linear, device), quant_type="nf4", compress_statistics=True))
        linear.weight.data = matrix.T if isinstance(linear, Conv1D) else matrix


def _leave(homes: list[tuple[Tensor, Tensor]], *_: object) -> None:
    for tensor, home in homes:
        tensor.data = home


def _converted(tensor: Tensor, device: Device) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    return tensor.data.to(device.place, device.dtype if is_weight else tensor.dtype)


def _matrix(linear: nn.Linear | Conv1D, device: Device) -> Tensor:
    """[outputs, inputs]"""
    weight = _converted(linear.weight, device)
    return weight.T.contiguous() if isinstance(linear, Conv1D) else weight
