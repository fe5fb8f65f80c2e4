"""The GPU's random numbers, against a NumPy implementation of Philox4x32-10."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from fedmia.training.streams import NoiseStreams, RandomStreams, has_philox_kernel

pytest.importorskip("triton")

SEEDS = [0, 7, 2**32 - 1]
SAMPLE_COUNT = 1500


def compute_philox(key, counters):
    """Return the (4, n) words for a 32-bit `key` and (4, n) `counters` (Salmon et al. 2011)."""
    words = np.array(counters, dtype=np.uint64)
    mask = 2**32 - 1
    for round_index in range(10):
        first = words[0] * 0xD2511F53
        second = words[2] * 0xCD9E8D57
        low_key = (key + round_index * 0x9E3779B9) & mask
        high_key = (round_index * 0xBB67AE85) & mask
        words = np.array(
            [
                (second >> 32) ^ words[1] ^ low_key,
                second & mask,
                (first >> 32) ^ words[3] ^ high_key,
                first & mask,
            ]
        )
    return words


def compute_expected_samples(seed, call_index):
    """Return the float32 uniform, float64 uniform and normal samples of one model."""
    counters = np.zeros((4, 1024), dtype=np.uint64)
    counters[0] = np.arange(1024)
    counters[1] = call_index
    words = compute_philox(seed, counters)
    uniform = (words >> 8) / 2**24
    doubles = (words[::2] << 21 | words[1::2] >> 11) / 2**53
    radii = np.sqrt(-2 * np.log((words[::2] + 0.5) / 2**32))
    angles = 2 * np.pi * uniform[1::2]
    normal = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1).reshape(4, -1)
    return [
        values.reshape(len(values), -1, 256).swapaxes(0, 1).ravel()[:SAMPLE_COUNT]
        for values in (uniform, doubles, normal)
    ]


def check_kernel(device):
    from fedmia.training.philox import fill_random

    seeds = torch.tensor(SEEDS, device=device)
    outputs = [
        torch.full((3, SAMPLE_COUNT), torch.nan, dtype=dtype, device=device)
        for dtype in (torch.float32, torch.float64, torch.float32)
    ]
    for out, scales in zip(
        outputs, (None, None, torch.full((3,), 2.0, device=device)), strict=True
    ):
        fill_random(out, seeds, 5, scales)
    for model, seed in enumerate(SEEDS):
        uniform, doubles, normal = compute_expected_samples(seed, 5)
        np.testing.assert_array_equal(outputs[0][model].cpu(), uniform)
        np.testing.assert_array_equal(outputs[1][model].cpu(), doubles)
        np.testing.assert_allclose(outputs[2][model].cpu(), 2 * normal, atol=1e-4)


def test_reference_matches_the_published_test_vector():
    words = compute_philox(0, np.zeros((4, 1)))[:, 0].tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_interpreted_kernel_matches_the_reference():
    code = "from tests.training.test_philox import check_kernel; check_kernel('cpu')"
    process = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


def test_kernel_compiles_for_a_gpu(tmp_path, monkeypatch):
    """The interpreter accepts Python that the compiler rejects."""
    import triton
    from triton.backends.compiler import GPUTarget

    from fedmia.training.philox import _fill_blocks

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"is_double": False, "block_size": 256}
    signature = {"out": "*fp32", "seeds": "*i64", "scales": "*fp32"}
    signature |= dict.fromkeys(["call_index", "sample_count", "block_count"], "i32")
    source = triton.compiler.ASTSource(
        _fill_blocks, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True})
    assert kernel.asm["cubin"]


@pytest.mark.gpu
def test_gpu_kernel_matches_the_reference():
    assert has_philox_kernel(torch.device("cuda"))
    check_kernel("cuda")


@pytest.mark.gpu
def test_gpu_noise_is_gaussian_and_independent_between_models_and_calls():
    streams = NoiseStreams([1, 2], [1.0, 1.0], torch.device("cuda"))
    noise = torch.empty(2, 2, 2**22, device="cuda")
    for out in noise:
        streams.fill(out)
    samples = noise.view(4, -1).cpu().double().numpy()
    assert stats.kstest(samples[0], "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(samples) - np.eye(4)).max() < 5 / 2**11
    assert np.mean(np.abs(samples) > 4) == pytest.approx(2 * stats.norm.sf(4), rel=0.15)


@pytest.mark.gpu
def test_gpu_samples_do_not_depend_on_the_stack_or_its_padding():
    stacked = torch.empty(3, 900, 7, device="cuda")
    alone = torch.empty(1, 500, 7, device="cuda")
    RandomStreams([4, 5, 6], stacked.device).fill_normal(stacked, [])
    RandomStreams([5], alone.device).fill_normal(alone, [])
    assert stacked[1, :500].equal(alone[0])
