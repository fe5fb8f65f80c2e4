"""Conversions that make the arrays of a split compact and safe to share."""

import numpy as np
from numpy.typing import NDArray

from fedmia.core.arrays import IntArray


def narrow_integers(values: IntArray) -> IntArray:
    """Copy `values`, which are at least −1, to the smallest signed dtype that holds them.

    NumPy's stable sort of 8-bit and 16-bit integers is a radix sort.
    """
    return values.astype(np.min_scalar_type(-int(values.max(initial=0)) - 1))


def make_read_only[Scalar: np.generic](array: NDArray[Scalar]) -> NDArray[Scalar]:
    """Return a view of `array` that raises `ValueError` on assignment."""
    view = array.view()
    view.flags.writeable = False
    return view
