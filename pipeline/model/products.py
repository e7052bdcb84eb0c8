"""A matmul that is quick for a decode step's few rows on a CPU."""

import torch
from torch import Tensor

FEW_ROWS = 32


def through(matrix: Tensor, x: Tensor) -> Tensor:
    """x @ matrix.T. [outputs, inputs], [rows, inputs] -> [rows, outputs]"""
    # The BLAS repacks its right-hand side for each product, which for a few rows takes longer than the arithmetic.
    if x.is_cpu and len(x) <= FEW_ROWS and matrix.is_contiguous():
        return (matrix @ x.T).T.clone(memory_format=torch.contiguous_format)
    return x @ matrix.T
