"""Matches missing-value markers, consistently across file formats."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import FloatArray
from fedmia.data.raw_table import is_text

DEFAULT_MARKERS = ("?", "NA", "N/A", "#N/A", "NaN", "null")
# Three digits after a comma could be thousands.
_NUMBER = re.compile(r"[-+]?\d+(\.\d+|,(\d{1,2}|\d{4,}))?(e[-+]?\d+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_INTEGER_SUFFIXES = ("", ".0", ".00", ",0", ",00")


class MissingValueMatcher:
    """Matches missing-value markers in text, numbers and dates, ignoring letter case.

    Args:
        markers: Markers in addition to the empty string and `DEFAULT_MARKERS`.
        exceptions: Real values, which are removed from `markers` and `DEFAULT_MARKERS`.
        column_markers: Markers of one column, which take precedence over `exceptions`.
    """

    def __init__(
        self, markers: Iterable[str], exceptions: Iterable[str], column_markers: Iterable[str] = ()
    ) -> None:
        self._exceptions = {*map(_normalize_number, map(_normalize_marker, exceptions))}
        texts = {
            _normalize_marker(text)
            for text in (*DEFAULT_MARKERS, *markers)
            if not self.is_exception(text)
        }
        texts.update(map(_normalize_marker, column_markers))
        dates = pd.to_datetime([*filter(_ISO_DATE.fullmatch, texts)], errors="coerce").dropna()
        self._days = dates.to_numpy().astype("datetime64[D]").astype(float)
        numbers = [float(text.replace(",", ".")) for text in texts if _NUMBER.fullmatch(text)]
        integer_texts = {
            f"{number:.0f}{suffix}"
            for number in numbers
            if number.is_integer()
            for suffix in _INTEGER_SUFFIXES
        }
        self._texts = {"", *texts, *integer_texts}
        # A single-precision column stores a rounded marker.
        self._numbers = numbers + [
            float(np.float32(number)) for number in numbers if not number.is_integer()
        ]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and _normalize_marker(value) in self._texts

    def is_exception(self, value: str | float) -> bool:
        """Return whether `value` is declared to be a real value."""
        return _normalize_number(_normalize_marker(str(value))) in self._exceptions

    def mask_dates(self, days: FloatArray) -> FloatArray:
        """Replace by NaN the `days` that a marker such as `9999-12-31` denotes."""
        return np.where(np.isin(np.floor(days), self._days), np.nan, days)

    def mask_raw_values(self, values: pa.Array) -> pa.Array:
        """Replace the markers in a `RawTable` column by nulls."""
        if is_text(values):
            return pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(self._texts)), None, values)
        if not self._numbers:
            return values
        is_marker = pc.is_in(values.cast(pa.float64(), safe=False), pa.array(self._numbers))
        return pc.if_else(is_marker, None, values)

    def mask_numbers(self, values: FloatArray) -> FloatArray:
        """Replace markers by NaN after parsing, because a number has many text representations."""
        return np.where(np.isin(values, self._numbers), np.nan, values) if self._numbers else values


def _normalize_number(text: str) -> str | float:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def _normalize_marker(marker: str) -> str:
    return marker.strip().lower()
