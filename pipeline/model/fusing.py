"""Modules that transformers spells out in eight kernels, and torch computes in one with less memory."""

from typing import Any

from torch import nn

_PLAIN_RMS_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


def fuse_modules(model: nn.Module) -> None:
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(name, nn.GELU("tanh"))
        elif type(module).__name__ in _PLAIN_RMS_NORMS:
            norm = nn.RMSNorm(len(module.weight), module.variance_epsilon, device="meta")
            norm.weight = module.weight
            model.set_submodule(name, norm)
