"""Upper bounds on a membership attacker's advantage, from a replace-one (ε, δ) guarantee."""

import math

CLASSICAL_BOUND_NAMES = ("yeom", "erlingsson", "tight", "mechanism", "group")
"""The bounds that depend only on the guarantee, and not on a trial's weights."""
BOUND_NAMES = (*CLASSICAL_BOUND_NAMES, "shift")


def compute_yeom_bound(epsilon: float) -> float:
    """Return min(1, e^ε − 1) (Yeom et al. 2018), which is stated for δ = 0."""
    return min(1.0, math.expm1(min(epsilon, 1.0)))


def compute_erlingsson_bound(epsilon: float, delta: float) -> float:
    """Return 1 − e^−ε (1 − δ) (Erlingsson et al. 2019)."""
    return 1 - math.exp(-epsilon) * (1 - delta)


def compute_tight_bound(epsilon: float, delta: float) -> float:
    """Return (e^ε − 1 + 2δ) / (e^ε + 1) (Humphries et al. 2023)."""
    return compute_group_bound(epsilon, delta, member_count=1)


def compute_group_bound(epsilon: float, delta: float, member_count: int) -> float:
    """Return the tight bound under group privacy for n = `member_count` records.

    That is the bound at (nε, δ(e^nε − 1)/(e^ε − 1)), in a form that cannot overflow.
    """
    if epsilon == 0:
        return min(1.0, member_count * delta)
    delta_term = 2 * delta * math.exp(-epsilon) / -math.expm1(-epsilon)
    return min(1.0, math.tanh(member_count * epsilon / 2) * (1 + delta_term))


def compute_closed_form_bounds(
    epsilon: float, delta: float, member_count: int | None
) -> dict[str, float]:
    """Return the bounds that depend on no mechanism, keyed by their names in `BOUND_NAMES`.

    The `group` bound is omitted if `member_count` is None.
    """
    bounds = {
        "yeom": compute_yeom_bound(epsilon),
        "erlingsson": compute_erlingsson_bound(epsilon, delta),
        "tight": compute_tight_bound(epsilon, delta),
    }
    return (
        bounds
        if member_count is None
        else {**bounds, "group": compute_group_bound(epsilon, delta, member_count)}
    )
