"""Rényi DP accounting of the Skellam mechanism (Agarwal, Kairouz and Liu 2021)."""

import math
from typing import cast

import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant

from fedmia.core.arrays import FloatArray
from fedmia.privacy.components import Discretization
from fedmia.privacy.mechanism import Adjacency, Mechanism
from fedmia.privacy.sensitivity import compute_composed_sensitivity

# The divergence bound holds for integer orders only.
_ORDERS = np.unique(np.geomspace(2, 2**16, 150).round())


def compute_skellam_divergences(
    orders: FloatArray, variance: float, l2_sensitivity: float, l1_sensitivity: float
) -> FloatArray:
    """Return upper bounds on one release's Rényi divergences at the integer `orders`."""
    excesses = np.minimum(
        ((2 * orders - 1) * l2_sensitivity**2 + 6 * l1_sensitivity) / (4 * variance**2),
        3 * l1_sensitivity / (2 * variance),
    )
    return np.asarray(orders * l2_sensitivity**2 / (2 * variance) + excesses)


class SkellamAccountant:
    """The (ε, δ) curve of a mechanism with `discretization`. The modulus is post-processing."""

    def __init__(self, mechanism: Mechanism, adjacency: Adjacency) -> None:
        dimension = cast(Discretization, mechanism.discretization).dimension
        l2_norm = mechanism.max_rounded_norm
        l1_norm = l2_norm * min(math.sqrt(dimension), l2_norm)
        factor = 2 if adjacency == "replace_one" else 1
        deviation = mechanism.noise_deviation * mechanism.scale
        variance = deviation**2 * mechanism.unknown_noise_fraction
        round_count = compute_composed_sensitivity(mechanism) ** 2
        self._divergences = round_count * compute_skellam_divergences(
            _ORDERS, variance, factor * l2_norm, factor * l1_norm
        )

    def get_epsilon(self, delta: float) -> float:
        """Return an upper bound on ε at `delta`."""
        return float(rdp_privacy_accountant.compute_epsilon(_ORDERS, self._divergences, delta)[0])

    def get_delta(self, epsilon: float) -> float:
        """Return an upper bound on δ at `epsilon`."""
        return float(rdp_privacy_accountant.compute_delta(_ORDERS, self._divergences, epsilon)[0])
