"""Validates the label column, and distinguishes classes from measurements."""

from itertools import pairwise

import numpy as np
import pandas as pd

from fedmia.core.arrays import FloatArray
from fedmia.data.parsing.columns import Categories
from fedmia.data.parsing.identifiers import is_mostly_distinct
from fedmia.data.parsing.sentinels import find_sentinels
from fedmia.data.settings import DataSettings

MAX_CLASSES = 1000
# Numeric labels with more distinct values than these can be measurements.
_MAX_FRACTIONAL_CLASSES = 10
_MAX_INTEGER_CLASSES = 20
_MIN_CLASS_ROWS = 5


def bin_by_quartile(values: FloatArray) -> Categories:
    """Return the quartile of each regression target. Quartiles with equal bounds are merged."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    upper_bounds = np.unique(quartiles[quartiles < values.max()])
    # A bound in a name would publish one record's label.
    ends = [*np.searchsorted(quartiles, upper_bounds, side="right").tolist(), 4]
    names = tuple(
        f"quartile {end}" if end == start + 1 else f"quartiles {start + 1} to {end}"
        for start, end in pairwise([0, *ends])
    )
    return Categories(names, np.searchsorted(upper_bounds, values))


def find_label_sentinels(classes: Categories) -> list[str]:
    """Return sentinels among class indices. Small numbers, and 996 among codes, are classes."""
    numbers = _parse_class_numbers(classes)[classes.codes]
    markers = find_sentinels(numbers)
    if markers and np.nanmedian(numbers) > _MAX_INTEGER_CLASSES:
        markers = [marker for marker in markers if marker.startswith("-")]
    return [marker for marker in markers if abs(float(marker)) > _MAX_INTEGER_CLASSES]


def list_class_errors(classes: Categories, settings: DataSettings) -> list[str]:
    """Return the reasons why the label column's values are not `classes` to predict."""
    name = settings.label_column
    class_count = len(classes.names)
    row_count = len(classes.codes)
    if class_count < 2:
        return [
            f"data.label: '{name}' is '{classes.names[0]}' in every row; 2 classes are required"
        ]
    is_undeclared = not (settings.is_builtin_dataset or settings.declared_task)
    if is_undeclared and is_measurement(classes):
        return [
            f"data.label: '{name}' has {class_count} different numbers in {row_count} rows, like a "
            f'continuous measurement; set data.task = "regression", or '
            f'data.task = "classification" if each number is a class ({MAX_CLASSES} at most)'
        ]
    if class_count > MAX_CLASSES or (is_undeclared and is_mostly_distinct(class_count, row_count)):
        return [
            f"data.label: '{name}' has {class_count} different values in {row_count} rows; "
            f"expected classes ({MAX_CLASSES} at most) with several rows per class"
        ]
    return []


def _parse_class_numbers(classes: Categories) -> FloatArray:
    """Return each class's numeric value, ignoring separators and a unit, or NaN if it has none."""
    pattern = r"^[<>$€£]?\s*([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)\s*(?:%|[^\W\d]{1,5}(?:/\w+)?)?$"
    digits = pd.Series(classes.names).str.extract(pattern, expand=False).str.replace(",", ".")
    numbers = pd.to_numeric(digits.str.replace(r"\.(?=.*\.)", "", regex=True), errors="coerce")
    return numbers.to_numpy(dtype=float, na_value=np.nan)


def is_measurement(classes: Categories) -> bool:
    """Return whether the values of a label are more likely a quantity than classes."""
    numbers = _parse_class_numbers(classes)
    if np.isnan(numbers).mean() > 0.1:
        return False
    numbers = np.unique(numbers[np.isfinite(numbers)])
    if np.any(numbers % 1):
        return len(numbers) > _MAX_FRACTIONAL_CLASSES
    if len(numbers) <= _MAX_INTEGER_CLASSES:
        return False
    # Class indices are consecutive from 0 or 1, and lack the sparse tail of a count.
    is_index = numbers[0] in (0, 1) and np.ptp(numbers) == len(numbers) - 1
    return not (is_index and np.bincount(classes.codes).min() >= _MIN_CLASS_ROWS)
