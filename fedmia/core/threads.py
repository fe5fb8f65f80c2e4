"""Limits the threads of NumPy's matrix products."""

from contextlib import AbstractContextManager
from functools import cache
from typing import cast

from threadpoolctl import ThreadpoolController


def use_single_blas_thread() -> AbstractContextManager[object]:
    """Use one thread, which fixes the summation order and leaves the other cores to workers."""
    return cast(AbstractContextManager[object], _get_controller().limit(limits=1, user_api="blas"))


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()
