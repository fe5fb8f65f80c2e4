"""Parses a text column of dates as days since 1970-01-01."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import FloatArray
from fedmia.data.parsing.columns import ValueParseError

DateOrder = Literal["day_first", "month_first"]

_DATE_COMPONENT = r"(\d{1,4}|[A-Za-z]{3,9})"
_DATE_LIKE = (
    rf"^{_DATE_COMPONENT}(\. ?|[-/ ]){_DATE_COMPONENT}(\. ?|, |[-/ ])"
    r"(\d{4}|\d{1,2})([ T,].*:.*)? ?$"
)
# As SAS and Stata write them: 01APR2023, or 01APR2023:14:30:00.
_COMPACT_DATE_SUBSTITUTION = r"^(\d\d?)([A-Za-z]{3})(\d{4})(?::(\d)|\b)", r"\1 \2 \3 \4"
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_FORMAT_BY_ORDER: dict[DateOrder, str] = {"day_first": "%d %m %Y", "month_first": "%m %d %Y"}
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def parse_dates(values: pa.Array, order: DateOrder | None) -> FloatArray | None:
    """Parse `values` as dates or timestamps.

    Args:
        values: Text, with nulls for missing values.
        order: The value of `data.dates`. If None, it is inferred.

    Returns:
        Days since 1970-01-01, with NaN for missing values, or None if `values` has no dates.

    Raises:
        ValueParseError: A value is not a date, or depends on the unspecified `order`.
    """
    first_values = pc.replace_substring_regex(values.drop_null()[:99], *_COMPACT_DATE_SUBSTITUTION)
    if not pc.any(pc.match_substring_regex(first_values, _DATE_LIKE)).as_py():
        return None
    encoded = values.dictionary_encode()
    texts = pc.replace_substring_regex(encoded.dictionary, *_COMPACT_DATE_SUBSTITUTION).to_pandas()
    codes = encoded.indices.fill_null(-1).to_numpy()
    iso_texts = texts.where(texts.str.match(r"\d{4}[-/.]\d\d?[-/.]\d"))
    normalized_texts = texts.str.replace(r"[-/., ]+", " ", regex=True).str.strip()
    unambiguous_days = np.fmin(
        _parse_format(iso_texts, "ISO8601"), _parse_formats(normalized_texts, _MONTH_NAME_FORMATS)
    )
    date_formats = [
        date_format for name, date_format in _FORMAT_BY_ORDER.items() if order in (None, name)
    ]
    candidates = [
        np.fmin(unambiguous_days, _parse_formats(normalized_texts, (date_format,)))
        for date_format in date_formats
    ]
    best_days = min(candidates, key=lambda days: np.isnan(days).sum())
    if np.isnan(best_days).all():
        return None
    if np.isnan(best_days).any():
        reason = "is not a date like others in the column; fix it, or list it in data.missing"
        raise ValueParseError(int(np.argmax(codes == np.isnan(best_days).argmax())), reason)
    for candidate in candidates:
        if not np.isnan(candidate).any() and (candidate != best_days).any():
            reason = 'could be day or month first; set data.dates to "day_first" or "month_first"'
            raise ValueParseError(
                int(np.argmax(codes == (candidate != best_days).argmax())), reason
            )
    return np.asarray(np.append(best_days, np.nan)[codes])


def _parse_formats(texts: "pd.Series[Any]", date_formats: tuple[str, ...]) -> FloatArray:
    """Try `date_formats` in order. Two-digit years give NaN, because the century is ambiguous."""
    days = np.full(len(texts), np.nan)
    has_full_year = texts.str.contains(r"^\S+ \S+ \d{4}").to_numpy()
    for date_format in (date + time for date in date_formats for time in _TIME_FORMATS):
        is_pending = has_full_year & np.isnan(days)
        if is_pending.any():
            days[is_pending] = _parse_format(texts[is_pending], date_format)
    return days


def _parse_format(texts: "pd.Series[Any]", date_format: str) -> FloatArray:
    timestamps = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    return np.asarray(
        (timestamps - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds() / 86_400
    )
