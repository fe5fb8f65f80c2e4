"""Counter-based random numbers on a GPU: one kernel launch fills a stack, with a seed per model."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# The block size determines which counter an element gets, so changing it changes every sample.
_BLOCK_SIZE = 256
_WORDS_PER_COUNTER = 4
_TWO_PI = tl.constexpr(2 * math.pi)


def fill_random(out: Tensor, seeds: Tensor, call_index: int, scales: Tensor | None) -> None:
    """Overwrite `out` with samples that depend only on the seed, `call_index` and the offset.

    Args:
        out: A contiguous (models, ...) tensor: float32, or float64 for uniform samples.
        seeds: At least (models,) int64 Philox keys.
        call_index: A different value for each call with the same `seeds`.
        scales: At least (models,) standard deviations of normal samples, or `None` for uniform
            samples from [0, 1).
    """
    if not out.numel():
        return
    sample_count = out.numel() // len(out)
    is_double = out.dtype == torch.float64
    samples_per_block = _BLOCK_SIZE * _WORDS_PER_COUNTER // (2 if is_double else 1)
    block_count = -(-sample_count // samples_per_block)
    with torch.cuda.device_of(out):  # type: ignore[no-untyped-call]
        _fill_blocks[(len(out) * block_count,)](
            out,
            seeds,
            scales,
            call_index,
            sample_count,
            block_count,
            is_double,
            _BLOCK_SIZE,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["call_index", "sample_count", "block_count"])
def _fill_blocks(
    out: tl.tensor,
    seeds: tl.tensor,
    scales: tl.tensor,
    call_index: tl.tensor,
    sample_count: tl.tensor,
    block_count: tl.tensor,
    is_double: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    model = tl.program_id(0) // block_count
    block = tl.program_id(0) % block_count
    lanes = tl.arange(0, block_size)
    counters = block * block_size + lanes
    zeros = lanes * 0
    word0, word1, word2, word3 = tl.philox(
        tl.load(seeds + model), counters, zeros + call_index, zeros, zeros
    )
    row = out + model.to(tl.int64) * sample_count
    if is_double:
        offsets = 2 * block * block_size + lanes
        _store(row, offsets, _to_double(word0, word1), sample_count)
        _store(row, offsets + block_size, _to_double(word2, word3), sample_count)
    else:
        if scales is None:
            value0 = _to_float(word0)
            value1 = _to_float(word1)
            value2 = _to_float(word2)
            value3 = _to_float(word3)
        else:
            scale = tl.load(scales + model)
            value0, value1 = _to_normal_pair(word0, word1, scale)
            value2, value3 = _to_normal_pair(word2, word3, scale)
        offsets = 4 * block * block_size + lanes
        _store(row, offsets, value0, sample_count)
        _store(row, offsets + block_size, value1, sample_count)
        _store(row, offsets + 2 * block_size, value2, sample_count)
        _store(row, offsets + 3 * block_size, value3, sample_count)


@triton.jit
def _store(row: tl.tensor, offsets: tl.tensor, values: tl.tensor, sample_count: tl.tensor) -> None:
    tl.store(row + offsets, values, mask=offsets < sample_count)


@triton.jit
def _to_float(word: tl.tensor) -> tl.tensor:
    return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _to_double(high_word: tl.tensor, low_word: tl.tensor) -> tl.tensor:
    bits = (high_word.to(tl.uint64) << 21) | (low_word >> 11).to(tl.uint64)
    return bits.to(tl.float64) * 2.0**-53


@triton.jit
def _to_normal_pair(
    radius_word: tl.tensor, angle_word: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Apply Box–Muller. Not `tl.randn`, which truncates the tails at 5.7 standard deviations."""
    uniform = (radius_word.to(tl.float32) + 0.5) * 2.0**-32
    radius = scale * tl.sqrt(-2 * tl.log(uniform))
    angle = _TWO_PI * _to_float(angle_word)
    return radius * tl.cos(angle), radius * tl.sin(angle)
