"""Rows times a matrix, outside autograd.

torch gives a CPU's fp32 matmuls to MKL, which leaves AVX-512 unused on AMD. oneDNN, which comes with torch too, is over
twice as fast there.
"""

import torch
from torch import Tensor

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
SMALLEST_MATRIX, FEWEST_MULTIPLICATIONS = 2**17, 2**21
"""oneDNN compiles a kernel for each shape, and a call has more overhead. A smaller product would not repay that."""


def product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ matrix.T + bias"""
    if not _suits_onednn(x, matrix):
        return torch.nn.functional.linear(x, matrix, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return out


def add_product(out: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """out += x @ matrix.T"""
    return out.add_(product(x, matrix)) if _suits_onednn(x, matrix) else out.addmm_(x, matrix.T)


def _suits_onednn(x: Tensor, matrix: Tensor) -> bool:
    if not (HAS_AVX512 and x.is_cpu and x.dtype == torch.float32):
        return False
    return matrix.numel() >= SMALLEST_MATRIX and len(x) * matrix.numel() >= FEWEST_MULTIPLICATIONS
