"""Independent random streams, keyed by seed, stream ID, trial and stream index."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from fedmia.core.arrays import IntArray


class StreamId(IntEnum):
    """Identifies the consumer of a random stream.

    The integer values seed every published result: append new ones and never renumber.
    """

    KMEANS = 0
    RANDOM_GROUPS = 1
    MEMBER_GROUPS = 2
    MEMBERSHIP_SPLIT = 3
    CONTROL = 4
    INITIAL_WEIGHTS = 5
    CLIENT_SAMPLING = 6
    LOCAL_TRAINING = 7
    ATTACK = 8
    CANDIDATES = 9
    TARGET_CLIENTS = 10
    INPUT_TRANSFORM = 11
    TRANSFORM_ESTIMATE = 12
    STRATEGY = 13
    MOD = 14
    AUDIT = 15
    QUERIES = 16
    LEARNING_CURVES = 17
    MEMORY = 18
    SERVICE = 19
    CLIP_QUANTILE = 21
    DISCRETIZATION = 22
    PERSONALIZATION = 23
    INVERSION = 24
    AUXILIARY_ROWS = 25
    REFERENCE_MODELS = 26


def create_rng(
    seed: int, stream_id: StreamId, trial: int = 0, stream_index: int = 0
) -> np.random.Generator:
    """Create the generator of one stream. Equal arguments give equal sequences.

    Args:
        seed: The scenario's seed.
        stream_id: The consumer of the stream.
        trial: The trial number, which is negative for warm-up trials.
        stream_index: Distinguishes streams within a trial, such as a round or a client.
    """
    spawn_key = (int(stream_id), trial % 2**32, stream_index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


class SeedSeries:
    """One indexable sequence of distinct 32-bit seeds per generator in `rngs`.

    Torch's CPU generator uses only 32 bits of a seed, so independent random seeds would collide
    and give two clients of a large federation the same noise. An odd stride has period 2**32.
    """

    def __init__(self, rngs: Iterable[np.random.Generator]) -> None:
        parameters = [(rng.integers(2**32), 2 * rng.integers(2**31) + 1) for rng in rngs]
        self._starts, self._strides = np.transpose(parameters)

    def get_seeds(self, series_indices: IntArray, indices: IntArray) -> IntArray:
        """Return element `indices[i]` of sequence `series_indices[i]`. An index may be negative."""
        # An overflow of the product wraps at 2**64, which does not change the remainder.
        offsets = indices * self._strides[series_indices]
        return np.asarray((self._starts[series_indices] + offsets) % 2**32)


@contextmanager
def seed_python_rngs(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators of `random` and NumPy from `rng`, and restore them on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    random.seed(int(rng.integers(2**63)))
    np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def get_python_rng_state() -> tuple[object, ...]:
    """Return a comparable snapshot of the global `random` and NumPy generators."""
    return random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002
