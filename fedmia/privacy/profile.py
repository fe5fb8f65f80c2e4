"""The privacy profile δ(x) of a mechanism, tabulated once from its privacy loss distribution."""

from functools import lru_cache

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.privacy.accounting import get_accountant
from fedmia.privacy.mechanism import Mechanism
from fedmia.privacy.shift_bound import PrivacyProfile

# Interpolation adds about 2e-4 to a bound at most, and the constant tail less than 1e-7.
_EPSILON_GRID = np.append(0, np.geomspace(1e-4, 17, 200))


@lru_cache(maxsize=4096)
def compute_privacy_profile(mechanism: Mechanism) -> PrivacyProfile:
    """Return an upper bound on the replace-one profile of `mechanism`.

    δ is convex and non-increasing in e^x, so linear interpolation in e^x never understates it.
    """
    if mechanism.noise_multiplier == 0:
        return np.ones_like
    accountant = get_accountant(mechanism, "replace_one")
    deltas = np.array([accountant.get_delta(epsilon) for epsilon in _EPSILON_GRID]).clip(0, 1)
    exp_grid = np.exp(_EPSILON_GRID)

    def compute_deltas(epsilons: FloatArray) -> FloatArray:
        return np.asarray(np.interp(np.exp(epsilons.clip(max=_EPSILON_GRID[-1])), exp_grid, deltas))

    return compute_deltas
