"""Gradient canaries: synthetic one-coordinate contributions that an audit injects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fedmia.core.arrays import IntArray

# A canary's norm divided by the clip. It is large so that an audit detects missing clipping.
CANARY_CLIP_MULTIPLE = 100.0


def get_round_sign(round_number: int, sign_duration: int = 1) -> int:
    """Return the canaries' sign, which changes every `sign_duration` rounds.

    It alternates so that reused noise and data drift cancel.
    """
    return -1 if (round_number - 1) // sign_duration % 2 else 1


@dataclass(frozen=True)
class Canaries:
    """The canaries that are members in one round.

    Attributes:
        coordinates: Each canary's index in the weight vector.
        value: The gradient at that index, before clipping.
    """

    coordinates: IntArray
    value: float

    def sample_coordinates(self, sampling_rate: float, rng: np.random.Generator) -> IntArray:
        """Return the coordinates of a Poisson sample of the canaries."""
        return self.coordinates[rng.random(len(self.coordinates)) < sampling_rate]
