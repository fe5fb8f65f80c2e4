"""Device selection, and the stack and chunk sizes that fit a device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fedmia.core.errors import InputError
from fedmia.core.threads import use_single_blas_thread
from fedmia.models.mlp import ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.training.capacity import CPU_STACK_BYTES, count_stack_models


def choose_device(name: str) -> torch.device:
    """Return CUDA if it is available and `name` is not "cpu", otherwise the CPU.

    Raises:
        InputError: If `name` is "cuda" and no CUDA device is available.
    """
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(
            f"device: got 'cuda', but torch {torch.__version__} finds no CUDA device. "
            f"Set device to 'cpu'."
        )
    return torch.device("cpu")


def get_device_name(device: torch.device) -> str:
    """Return the model name of a GPU, or the type of any other device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _get_stack_bytes(device: torch.device) -> int:
    """Return one stack's working memory: a core's share of the cache, or 1/16 of GPU memory."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 16
    return CPU_STACK_BYTES


def get_stack_capacity(model_spec: ModelSpec, batch_size: float, device: torch.device) -> int:
    """Return the maximum number of models per stack, at `batch_size` records per model."""
    return count_stack_models(model_spec, batch_size, _get_stack_bytes(device))


def get_chunk_size(model_spec: ModelSpec, device: torch.device) -> int:
    """Return the number of records per forward pass of a single model."""
    if isinstance(model_spec, PretrainedSpec):
        return 4096  # The backend divides a chunk by sequence length.
    if not model_spec.is_stacked:
        return 256
    return max(64, _get_stack_bytes(device) // (8 * model_spec.activation_count))


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the global generators of the CPU and of `device` on exit."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def use_single_core() -> Iterator[None]:
    """Use one thread, for a fixed summation order, and flush slow subnormal numbers to zero."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        with use_single_blas_thread():
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(thread_count)


@contextmanager
def use_reproducible_kernels(device: torch.device, *, strict: bool) -> Iterator[None]:
    """On a GPU, use float32 convolutions that sum in a fixed order, in place of TF32 ones.

    Args:
        device: The training device.
        strict: Whether to also replace every other nondeterministic kernel, which is slower.
            fedmia uses none, but a user's code may.
    """
    if device.type != "cuda":
        yield
        return
    enables_mode = strict and not torch.are_deterministic_algorithms_enabled()
    if enables_mode:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        if enables_mode:
            torch.use_deterministic_algorithms(False)
