"""Batched float32 matrix products, by the fastest of the CPU libraries that torch and NumPy bring.

MKL, which implements `bmm`, is not tuned for AMD processors: with AVX-512 oneDNN is twice as fast,
and without it OpenBLAS is a third faster. Both have more overhead per call, so they compute only
large products. The threshold is fixed, because a choice by timing would make the rounding of
results depend on the machine's load.
"""

import os

import numpy as np
import torch
from torch import Tensor

# By default oneDNN and torch each cache the kernels of 1,024 shapes, which exceeds 1 GB.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "256")

_HAS_AVX512_KERNELS = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
)
_MIN_MULTIPLICATIONS_PER_MODEL = 2_000_000
_MIN_DIMENSION = 16
# NumPy cannot add a product in place, and the extra pass outweighs its speed for a shorter sum.
_MIN_NUMPY_SUM_LENGTH = 128


def compute_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return (models, m, k) times (models, k, n), plus a (models, 1, n) or (models, m, 1) bias."""
    if not _is_large_cpu_product(left, right):
        return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)
    if not _HAS_AVX512_KERNELS:
        result = _multiply_with_numpy(left, right)
        return result if bias is None else result.add_(bias)
    is_bias_fused = bias is not None and bias.shape[1] == 1
    biases = [None] * len(left) if bias is None or not is_bias_fused else bias[:, 0]
    products = list(map(_multiply_with_onednn, left, right, biases))
    result = torch.stack(products) if len(products) > 1 else products[0][None]
    return result if bias is None or is_bias_fused else result.add_(bias)


def add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add (models, m, k) `left` times (models, k, n) `right` to `out` in place."""
    is_shallow = left.shape[2] < _MIN_NUMPY_SUM_LENGTH and not _HAS_AVX512_KERNELS
    if is_shallow or not _is_large_cpu_product(left, right):
        out.baddbmm_(left, right)
    elif not _HAS_AVX512_KERNELS:
        out.add_(_multiply_with_numpy(left, right))
    else:
        for out_matrix, left_matrix, right_matrix in zip(out, left, right, strict=True):
            out_matrix.add_(_multiply_with_onednn(left_matrix, right_matrix, None))


def _is_large_cpu_product(left: Tensor, right: Tensor) -> bool:
    _, m, k = left.shape
    n = right.shape[2]
    is_large = m * k * n >= _MIN_MULTIPLICATIONS_PER_MODEL and min(m, k, n) >= _MIN_DIMENSION
    return is_large and left.is_cpu


def _multiply_with_numpy(left: Tensor, right: Tensor) -> Tensor:
    # Non-finite weights are reported once per round, as a divergence.
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.matmul(left.numpy(), right.numpy()))


def _multiply_with_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return result
