"""Keeps autograd usable in forked workers on a machine with a GPU.

There the first backward pass starts a thread per device, even for CPU tensors, and torch then
refuses a backward pass in any forked process.
"""

import sys
from collections.abc import Callable

import torch

from fedmia.core.process_pool import call_in_fork
from fedmia.training.device import use_single_core


def call_with_autograd[Result](function: Callable[[], Result]) -> Result:
    """Call `function`, which must have no side effects, without starting those threads."""

    def call_on_one_core() -> list[Result]:
        with use_single_core():  # OpenMP's threads do not survive a fork either.
            _run_backward_pass()  # Raises if those threads exist already.
            return [function()]

    results = call_in_fork(call_on_one_core) if torch.cuda.device_count() else None
    # If it failed in the other process, this call raises the error with its traceback.
    return results[0] if results else function()


def can_fork_autograd() -> bool:
    """Return whether a forked process can run a backward pass."""
    is_affected = sys.platform == "linux" and torch.cuda.device_count() > 0
    return not is_affected or bool(call_in_fork(_run_backward_pass))


def _run_backward_pass() -> bool:
    with torch.enable_grad():
        value = torch.ones((), requires_grad=True)
        return bool(torch.autograd.grad(value * value, value))
