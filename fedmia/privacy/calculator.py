"""`fedmia bound`: every bound for a budget or a mechanism, and the budget for a given bound."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.core.bisection import find_max_value
from fedmia.core.errors import InputError
from fedmia.core.group_weights import check_group_weights
from fedmia.privacy.bounds import compute_closed_form_bounds
from fedmia.privacy.mechanism import (
    MAX_NOISE,
    MAX_STEPS,
    MIN_NOISE,
    Mechanism,
    check_delta,
    check_epsilon,
    check_noise_multiplier,
)
from fedmia.privacy.shift_bound import (
    PrivacyProfile,
    compute_shift,
    compute_shift_bound,
    create_worst_case_profile,
)

GroupWeights = Mapping[str, float] | Sequence[float]

_MAX_SEARCHED_VALUE = 64.0  # The bound rounds to 1 at this ε or μ.
_BISECTION_STEPS = 40
_LOG_NOISE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Mixtures:
    """The (groups,) weights of the members and of the non-members."""

    member_weights: FloatArray
    non_member_weights: FloatArray

    @property
    def shift(self) -> float:
        return compute_shift(self.member_weights, self.non_member_weights)

    def compute_bound(self, profile: PrivacyProfile) -> float:
        return compute_shift_bound(self.member_weights, self.non_member_weights, profile)


def compute_bounds(
    epsilon: float | None = None,
    delta: float = 1e-5,
    *,
    noise_multiplier: float | None = None,
    sampling_rate: float | None = None,
    steps: int | None = None,
    members: int | None = None,
    shift: float | None = None,
    member_weights: GroupWeights | None = None,
    non_member_weights: GroupWeights | None = None,
    max_advantage: float | None = None,
) -> dict[str, float | None]:
    """Compute the bounds on an attacker's advantage, or the largest ε that meets a target.

    Give exactly one of `epsilon`, `noise_multiplier` and `max_advantage`. With `sampling_rate` and
    `steps` the results are those of DP-SGD, and otherwise those of any (ε, δ)-DP mechanism.

    Example:
        ```python
        fedmia.compute_bounds(0.5, member_weights=[0.8, 0.2], non_member_weights=[0.5, 0.5])
        fedmia.compute_bounds(max_advantage=0.4, shift=0.3)["max_epsilon"]
        ```

    Args:
        epsilon: ε, for replace-one neighbors.
        delta: δ.
        noise_multiplier: The noise of DP-SGD. It requires `sampling_rate` and `steps`.
        sampling_rate: The Poisson sampling rate: the batch size over the client's members.
        steps: The number of steps over all rounds.
        members: The number of members, for `bound_group`.
        shift: The total variation distance between the members' and the non-members' weights.
            It means two groups with the weights (1 ± shift) / 2, as in the shifted game.
        member_weights: Instead of `shift`, the members' share in each group, as a list or by
            name. A name that only one side lists has weight 0 on the other.
        non_member_weights: The non-members' share in each group.
        max_advantage: The target for `bound_shift`. It requires `shift` or the weights.

    Returns:
        The values that the arguments determine, keyed as the summary's columns: `bound_yeom`,
        `bound_erlingsson`, `bound_tight`, `bound_mechanism`, `bound_group`, `epsilon`,
        `noise_multiplier`, `epsilon_add_remove`, `shift` and `bound_shift`. With `max_advantage`
        they are instead `shift` and `max_epsilon`, which is None if no positive ε meets the
        target, and for DP-SGD `min_noise_multiplier`. With `shift`, each result that depends on
        the weights also has a key ending in `_any_weights`, which holds for any number of groups
        and any weights at that distance.

    Raises:
        InputError: An argument is out of range, or is missing or in conflict with another.
    """
    _require(
        [epsilon, noise_multiplier, max_advantage].count(None) == 2,
        "set exactly one of epsilon, noise_multiplier and max_advantage",
    )
    _require(0 <= delta < 1, f"delta: must be at least 0 and less than 1, got {delta:g}")
    _require(members is None or members >= 1, f"members: must be at least 1, got {members}")
    mixtures_by_suffix = _create_mixtures(shift, member_weights, non_member_weights)
    mechanism = _create_base_mechanism(sampling_rate, steps, delta)
    if max_advantage is not None:
        _require(members is None, "members: has no effect with max_advantage")
        return _invert_bounds(max_advantage, delta, mechanism, mixtures_by_suffix)
    _require(
        epsilon is None or epsilon > 0, f"epsilon: must be greater than 0, got {epsilon or 0:g}"
    )
    values: dict[str, float | None] = {}
    if mechanism is not None:
        epsilon, profile, values = _account_for_mechanism(
            mechanism, epsilon, delta, noise_multiplier
        )
    elif epsilon is not None:
        profile = create_worst_case_profile(epsilon, delta)
    else:
        raise InputError("noise_multiplier: requires sampling_rate and steps")
    closed_form_bounds = compute_closed_form_bounds(epsilon, delta, members)
    values = {**{f"bound_{name}": bound for name, bound in closed_form_bounds.items()}, **values}
    for suffix, mixtures in mixtures_by_suffix.items():
        values["shift"] = mixtures.shift
        values[f"bound_shift{suffix}"] = mixtures.compute_bound(profile)
    return values


def _create_mixtures(
    shift: float | None,
    member_weights: GroupWeights | None,
    non_member_weights: GroupWeights | None,
) -> dict[str, _Mixtures]:
    """Return the pairs of mixtures to evaluate, by the suffix of their result keys."""
    if member_weights is None and non_member_weights is None:
        if shift is None:
            return {}
        _require(0 <= shift <= 1, f"shift: must be from 0 to 1, got {shift:g}")
        two_groups = np.array([1 + shift, 1 - shift]) / 2
        # δ is largest at 0, so the worst case has all of its overlap in a balanced stratum.
        worst_case = np.array([shift, 1 - shift, 0])
        return {
            "": _Mixtures(two_groups, two_groups[::-1]),
            "_any_weights": _Mixtures(worst_case, worst_case[::-1]),
        }
    _require(shift is None, "set shift or member_weights and non_member_weights, not both")
    if member_weights is None or non_member_weights is None:
        raise InputError("member_weights and non_member_weights: set both")
    is_named = isinstance(member_weights, Mapping)
    _require(
        is_named == isinstance(non_member_weights, Mapping),
        "member_weights and non_member_weights: name the groups in both or in neither",
    )
    _require(
        is_named or len(member_weights) == len(non_member_weights),
        f"member_weights and non_member_weights: must have the same length, got "
        f"{len(member_weights)} and {len(non_member_weights)}",
    )
    sides = [
        _parse_weights("member_weights", member_weights),
        _parse_weights("non_member_weights", non_member_weights),
    ]
    names = {**sides[0], **sides[1]}
    weights = np.array([[side.get(name, 0.0) for name in names] for side in sides])
    return {"": _Mixtures(*weights / weights.sum(axis=1, keepdims=True))}


def _parse_weights(key: str, raw_weights: GroupWeights) -> dict[str, float]:
    items = raw_weights.items() if isinstance(raw_weights, Mapping) else enumerate(raw_weights)
    try:
        weights = {str(name): float(weight) for name, weight in items}
        check_group_weights(weights)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key}: {error}") from None
    return weights


def _create_base_mechanism(
    sampling_rate: float | None, steps: int | None, delta: float
) -> Mechanism | None:
    if sampling_rate is None and steps is None:
        return None
    if sampling_rate is None or steps is None:
        raise InputError("sampling_rate and steps: the mechanism bound requires both")
    _require(
        1e-9 <= sampling_rate <= 1, f"sampling_rate: must be from 1e-9 to 1, got {sampling_rate:g}"
    )
    _require(
        1 <= steps <= MAX_STEPS and steps == int(steps),
        f"steps: must be an integer from 1 to {MAX_STEPS:,}, got {steps}",
    )
    _validate_argument("delta", check_delta, delta)
    return Mechanism(clip=1, sampling_rate=sampling_rate, steps_per_round=int(steps))


def _account_for_mechanism(
    mechanism: Mechanism, epsilon: float | None, delta: float, noise_multiplier: float | None
) -> tuple[float, PrivacyProfile, dict[str, float | None]]:
    """Return ε, the profile and the result values of DP-SGD at a budget or at a given noise."""
    # The accountant takes a second to import.
    from fedmia.privacy.accounting import compute_guarantee
    from fedmia.privacy.calibration import calibrate_noise_multiplier
    from fedmia.privacy.profile import compute_privacy_profile

    if epsilon is None:
        noise = _validate_argument(
            "noise_multiplier", check_noise_multiplier, noise_multiplier or 0
        )
        mechanism = replace(mechanism, noise_multiplier=noise)
    else:
        _validate_argument("epsilon", check_epsilon, epsilon)
        mechanism = calibrate_noise_multiplier(mechanism, epsilon=epsilon, delta=delta)
    guarantee = compute_guarantee(mechanism, delta)
    values: dict[str, float | None] = {
        "bound_mechanism": guarantee.advantage,
        **({"epsilon": guarantee.epsilon} if epsilon is None else {}),
        "noise_multiplier": mechanism.noise_multiplier,
        "epsilon_add_remove": guarantee.epsilon_add_remove,
    }
    epsilon = guarantee.epsilon if epsilon is None else epsilon
    return epsilon, compute_privacy_profile(mechanism), values


def _invert_bounds(
    max_advantage: float,
    delta: float,
    mechanism: Mechanism | None,
    mixtures_by_suffix: Mapping[str, _Mixtures],
) -> dict[str, float | None]:
    _require(
        0 <= max_advantage < 1,
        f"max_advantage: must be at least 0 and less than 1, got {max_advantage:g}",
    )
    _require(
        bool(mixtures_by_suffix),
        "max_advantage: requires shift, which is 0 for IID data, or the weights of the groups",
    )
    values: dict[str, float | None] = {}
    for suffix, mixtures in mixtures_by_suffix.items():
        values["shift"] = mixtures.shift
        if mechanism is None:
            values[f"max_epsilon{suffix}"] = _find_max_epsilon(max_advantage, delta, mixtures)
            continue
        noise = _find_min_noise_multiplier(max_advantage, mechanism, mixtures)
        values[f"max_epsilon{suffix}"] = noise and _compute_epsilon(mechanism, noise, delta)
        values[f"min_noise_multiplier{suffix}"] = noise
    return values


def _compute_epsilon(mechanism: Mechanism, noise_multiplier: float, delta: float) -> float | None:
    """Return the replace-one ε at `noise_multiplier`, or None if it is 0."""
    from fedmia.privacy.accounting import compute_epsilon_and_advantage

    mechanism = replace(mechanism, noise_multiplier=noise_multiplier)
    return compute_epsilon_and_advantage(mechanism, delta, "replace_one")[0] or None


def _find_max_epsilon(max_advantage: float, delta: float, mixtures: _Mixtures) -> float | None:
    def meets_target(epsilon: float) -> bool:
        return mixtures.compute_bound(create_worst_case_profile(epsilon, delta)) <= max_advantage

    return find_max_value(meets_target, _MAX_SEARCHED_VALUE, _BISECTION_STEPS) or None


def _find_min_noise_multiplier(
    max_advantage: float, mechanism: Mechanism, mixtures: _Mixtures
) -> float | None:
    """Return the smallest supported noise multiplier that meets the target, or None."""
    from scipy.optimize import brentq

    from fedmia.privacy.profile import compute_privacy_profile

    if max_advantage <= mixtures.shift:  # Gaussian noise has δ(x) > 0 at every x.
        return None
    excesses: dict[float, float] = {}

    @cache
    def compute_excess(log_noise: float) -> float:
        noise = math.exp(log_noise)
        profile = compute_privacy_profile(replace(mechanism, noise_multiplier=noise))
        excesses[noise] = mixtures.compute_bound(profile) - max_advantage
        return excesses[noise]

    low = math.log(_estimate_noise_multiplier(max_advantage, mechanism, mixtures))
    high = low
    step = 0.01
    while compute_excess(high) > 0 and high < math.log(MAX_NOISE):
        low = high
        high = min(high + step, math.log(MAX_NOISE))
        step *= 4
    while compute_excess(low) <= 0 and low > math.log(MIN_NOISE):
        high = low
        low = max(low - step, math.log(MIN_NOISE))
        step *= 4
    if compute_excess(low) > 0 >= compute_excess(high):
        brentq(compute_excess, low, high, xtol=_LOG_NOISE_TOLERANCE)
    return min((noise for noise, excess in excesses.items() if excess <= 0), default=None)


def _estimate_noise_multiplier(
    max_advantage: float, mechanism: Mechanism, mixtures: _Mixtures
) -> float:
    """Approximate DP-SGD as μ-GDP (Bu et al. 2020), which saves most accountant calls."""
    from scipy.special import ndtr

    def meets_target(mu: float) -> bool:
        bound = mixtures.compute_bound(
            lambda x: ndtr(mu / 2 - x / mu) - np.exp(x.clip(max=700)) * ndtr(-mu / 2 - x / mu)
        )
        return bound <= max_advantage

    mu = max(find_max_value(meets_target, _MAX_SEARCHED_VALUE, _BISECTION_STEPS), 1e-9)
    inverse_noise = mu / (2 * mechanism.sampling_rate * math.sqrt(mechanism.steps))
    if mechanism.sampling_rate < 1:
        inverse_noise = math.sqrt(math.asinh(inverse_noise**2))
    return min(max(1 / inverse_noise, MIN_NOISE), MAX_NOISE)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _validate_argument(key: str, check: Callable[[float], float], value: float) -> float:
    try:
        return check(value)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None
