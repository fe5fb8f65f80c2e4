"""The closed-form advantage bounds match their published formulas."""

import math

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmia.privacy import bounds


@pytest.mark.parametrize(
    ("epsilon", "expected"),
    [
        (0.1, {"yeom": 0.1051709, "erlingsson": 0.0951716, "tight": 0.0499679}),
        (1, {"yeom": 1, "erlingsson": 0.6321242, "tight": 0.4621225}),
        (1000, {"yeom": 1, "erlingsson": 1, "tight": 1}),
        (math.inf, {"yeom": 1, "erlingsson": 1, "tight": 1}),
    ],
)
def test_known_values(epsilon, expected):
    assert bounds.compute_closed_form_bounds(epsilon, 1e-5, None) == pytest.approx(
        expected, abs=5e-8
    )


@given(st.floats(1e-4, 1000), st.floats(0, 0.1), st.integers(1, 10**6))
def test_group_bound_is_the_published_formula(epsilon, delta, member_count):
    with mpmath.workdps(40):
        exp_group_epsilon = mpmath.exp(mpmath.mpf(epsilon) * member_count)
        group_delta = delta * (exp_group_epsilon - 1) / mpmath.expm1(epsilon)
        expected = float(
            min(1, (exp_group_epsilon - 1 + 2 * group_delta) / (exp_group_epsilon + 1))
        )
    assert bounds.compute_group_bound(epsilon, delta, member_count) == pytest.approx(
        expected, rel=1e-9
    )


@given(st.floats(1e-4, 50))
def test_the_bounds_are_ordered_at_zero_delta(epsilon):
    assert (
        bounds.compute_tight_bound(epsilon, 0)
        <= bounds.compute_erlingsson_bound(epsilon, 0)
        <= bounds.compute_yeom_bound(epsilon)
    )
