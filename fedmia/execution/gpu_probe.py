"""Finds this machine's GPUs without initializing CUDA, which would not survive a fork."""

from dataclasses import dataclass, replace

import torch

from fedmia.core.process_pool import call_in_fork
from fedmia.training.device import choose_device

# Processes that share a GPU overlap their host work: 4 launch 2.8 times as many kernels as 1.
_MAX_PROCESSES_PER_GPU = 4
_MIN_BYTES_PER_PROCESS = 4 * 2**30


@dataclass(frozen=True)
class Gpus:
    """The CUDA devices of this machine."""

    count: int
    name: str
    max_process_count: int
    """The number of processes that may share each device."""
    is_forkable: bool = False
    """Whether a forked process can use them. It cannot once this process has."""


def find_gpus(device_name: str) -> Gpus | None:
    """Return the GPUs if `choose_device(device_name)` is CUDA.

    Raises:
        InputError: If `device_name` is "cuda" and no CUDA device is available.
    """
    if gpus := call_in_fork(_describe_gpus):
        return replace(gpus, is_forkable=True)
    return _describe_gpus() if choose_device(device_name).type == "cuda" else None


def _describe_gpus() -> Gpus | None:
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties(0)
    process_count = min(_MAX_PROCESSES_PER_GPU, properties.total_memory // _MIN_BYTES_PER_PROCESS)
    return Gpus(torch.cuda.device_count(), properties.name, max(1, process_count))
