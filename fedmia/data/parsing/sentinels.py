"""Detects numbers that encode a missing value, such as -9999, and that no setting declares."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from fedmia.core.arrays import FloatArray

_SENTINEL = re.compile(
    r"-?(9+(\.9+)?|9+[678]|77+|88+|3276[78]|65535|214748364[78]|[\d.]+e\+([3-9]\d|\d{3}))|-[178]"
)
_SENTINEL_DATES = ("0001-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "9999-12-31")
_MIN_ROW_COUNT = 10
# Fewer occurrences of a small candidate are explained by the tail of a distribution.
_MIN_REPEAT_COUNT = 3


def find_sentinels(values: FloatArray) -> list[str]:
    """Return the conventional missing-value codes that are far from a column's other values.

    Args:
        values: A numeric column, with NaN for declared missing values.

    Returns:
        The sentinels, formatted as markers for `data.missing`.
    """
    values = values[~np.isnan(values)]
    if len(values) < _MIN_ROW_COUNT:
        return []
    if not (_is_candidate(float(values.min())) or _is_candidate(float(values.max()))):
        return []
    distinct_values: list[float] = np.unique(values).tolist()
    low_candidates = list(
        takewhile(lambda value: value < 0 and _is_candidate(value), distinct_values)
    )
    high_candidates = list(
        takewhile(lambda value: value > 0 and _is_candidate(value), distinct_values[::-1])
    )
    regular_values = values[~np.isin(values, low_candidates + high_candidates)]
    if len(regular_values) < _MIN_ROW_COUNT:
        return []
    sentinels = []
    for candidates, sorted_values in (
        (low_candidates, distinct_values),
        (high_candidates, distinct_values[::-1]),
    ):
        # Surveys use several adjacent codes, such as 997, 998 and 999.
        for count in range(len(candidates), 0, -1):
            if _are_sentinels(candidates[:count], sorted_values[count], values, regular_values):
                sentinels += candidates[:count]
                break
    return [_format_marker(value) for value in sorted(sentinels)]


def find_sentinel_dates(days: FloatArray) -> list[str]:
    """Return the placeholder dates in `days` that are over a year from every other date."""
    candidates = np.array(_SENTINEL_DATES, dtype="datetime64[D]").astype(float)
    days = np.floor(days[~np.isnan(days)])
    regular_values = days[~np.isin(days, candidates)]
    return [
        date
        for date, day in zip(_SENTINEL_DATES, candidates, strict=True)
        if regular_values.size and day in days and np.abs(regular_values - day).min() > 365
    ]


def describe_outliers(name: str, values: FloatArray, is_zero_valid: bool) -> Iterator[str]:
    """Yield notes on values of column `name` that may be invalid but may also be measurements."""
    values = np.sort(values[~np.isnan(values)])
    if len(values) < 100:
        return
    nonzero = values[np.searchsorted(values, 0, side="right") :]
    zero_count = 0 if is_zero_valid or values[0] != 0 else len(values) - len(nonzero)
    if zero_count >= _MIN_REPEAT_COUNT and np.count_nonzero(np.diff(nonzero)) >= 20:
        lower_quartile, upper_quartile = _get_percentiles(nonzero, 25, 75)
        if nonzero.min() > upper_quartile - lower_quartile > 0:
            yield (
                f"Column '{name}' is 0 in {zero_count:,} rows and far from 0 in the others. If 0 "
                f"means not measured, list it in data.missing_by_column, and otherwise in "
                f"data.not_missing."
            )
    if has_extreme_outliers(values):
        yield (
            f"Outliers in column '{name}' compress 98% of its values into under 2% of the 0–1 "
            f"scale, so the model can hardly use it. Correct them, or transform the column."
        )


def has_extreme_outliers(sorted_values: FloatArray) -> bool:
    """Return whether 98% of `sorted_values` lie within 2% of their range."""
    low, lower_quartile, upper_quartile, high = _get_percentiles(sorted_values, 1, 25, 75, 99)
    return bool(lower_quartile < upper_quartile and high - low < 0.02 * np.ptp(sorted_values))


def _get_percentiles(sorted_values: FloatArray, *percents: int) -> FloatArray:
    return sorted_values[[(len(sorted_values) - 1) * percent // 100 for percent in percents]]


def _format_marker(value: float) -> str:
    if abs(value) >= 1e15:
        return repr(float(value))
    # Seven digits give -99.9 for its single-precision representation too.
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.7g}"


def _is_candidate(value: float) -> bool:
    text = _format_marker(value)
    return bool(_SENTINEL.fullmatch(text)) and value in (float(text), _round_to_single(text))


def _round_to_single(text: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(text))


def _are_sentinels(
    candidates: list[float], nearest: float, values: FloatArray, regular_values: FloatArray
) -> bool:
    """Test the extreme values `candidates`, outermost first, against the `nearest` other value."""
    innermost = candidates[-1]
    row_count = np.isin(values, candidates).sum()
    is_repeated = row_count >= _MIN_REPEAT_COUNT
    if candidates[0] in (-7, -8):
        return False
    # The only negative values of a non-negative quantity are codes, however wide its range is.
    if innermost < 0 <= nearest and len(np.unique(regular_values)) >= 5:
        if innermost == -1:
            return bool(is_repeated and np.sum(values == -1) > 3 * np.sum(values == 0))
        if is_repeated or innermost <= -99:
            return True
    distance = abs(innermost - nearest)
    spread = np.ptp(regular_values)
    if abs(innermost) >= 997 and distance > 10 * spread:
        return True
    if innermost == -1 or spread == 0 or distance <= spread / 2:
        return False
    # A heavy tail is sparse, and often has a top code, such as 99999 for capital gains.
    is_light_tailed = spread <= 3 * np.ptp(np.percentile(regular_values, [5, 95]))
    if abs(innermost) < 10:
        return bool(is_repeated and is_light_tailed and distance >= spread)
    if distance > 2 * spread:
        return bool(is_repeated or is_light_tailed)
    return bool(is_repeated and is_light_tailed)
