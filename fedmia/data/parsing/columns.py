"""Parses text columns as numbers, and rejects malformed ones. Missing values are nulls."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.data.raw_table import normalize_name

_THOUSANDS_SEPARATOR = {".": ",", ",": "."}
_NUMBER = (
    r"^[-+−]?((\d+|[1-9]\d{{0,2}}([{separator} \x{{a0}}\x{{202f}}'’]\d{{3}})+)"
    r"([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
)
_NUMBER_WITH_SYMBOLS = r"^[\d\s.,:/'’()%$€£¥+−-]*\d[\d\s.,:/'’()%$€£¥+−-]*$"
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_PARTIAL_DATE = rf"(?i)^(\d+[-/., ]*{_MONTH}([-/., ]*\d.*)?|{_MONTH}[-/., ]*\d[^a-z]*)$"
_NUMBER_WITH_UNIT = r"^[-+−<>]?\d[\d.,]*\s*(?P<unit>[\pL°][\pL°/²³.]{0,11}[23]?)$"
# Up to this many values with one unit are valid categories: "5 mg" and "10 mg", or "1a" and "2a".
_MAX_UNIT_CATEGORIES = 12
_SPREADSHEET_ERROR = r"^(#[A-Z][A-Z/0_]+[!?]|#GETTING_DATA|Err:5\d\d|#{4,})$"
_CODE_NAME = re.compile(r"(?i)code|icd|diag|zip|procedure|(^|[\W_])(dx|drg|cpt|ndc|plz)($|[\W\d_])")
_RANGE = r"^\d{1,3}\s*(-\s*\d{1,3}|\+)$"


@dataclass(frozen=True)
class Categories:
    """A dictionary-encoded categorical column."""

    names: tuple[str, ...]
    codes: IntArray
    """Shape (rows,): indices into `names`, or −1 for a missing value."""


class ValueParseError(Exception):
    """The value at `row_index` does not fit its column's type."""

    def __init__(self, row_index: int, reason: str) -> None:
        super().__init__(reason)
        self.row_index = row_index


def get_category_key(text: str) -> tuple[bool, float, str]:
    """Return a key that is equal for "1" and "1.0", or "Yes" and "yes". Integers sort first."""
    integer_digits, _, fraction = text.replace(",", ".").partition(".")
    if (
        integer_digits.removeprefix("-").isdecimal()
        and len(integer_digits) < 16
        and fraction in ("", "0", "00")
    ):
        return False, float(integer_digits), ""
    return True, 0.0, normalize_name(text)


def find_decimal_marks(values: pa.Array) -> frozenset[str]:
    """Return the decimal marks under which all non-null `values` are numbers."""
    return frozenset(
        mark
        for mark in _THOUSANDS_SEPARATOR
        # The first 99 values exclude most text columns without a full pass.
        if all(
            pc.all(_match_numbers(chunk, mark), min_count=0).as_py()
            for chunk in (values[:99], values)
        )
    )


def parse_decimal_text(values: pa.Array, marks: Collection[str]) -> FloatArray:
    """Parse `values` as numbers, with NaN for nulls.

    Args:
        values: Text that is numeric under every decimal mark in `marks`.
        marks: The candidate decimal marks.

    Raises:
        ValueParseError: A value depends on the choice of mark, or overflows.
    """
    numbers, *alternatives = (_convert_to_floats(values, mark) for mark in marks)
    for alternative in alternatives:
        ambiguous_indices = np.flatnonzero(np.abs(numbers - alternative) > 0)
        if ambiguous_indices.size:
            reason = 'could be thousands or decimals; set data.decimal to "." or ","'
            raise ValueParseError(int(ambiguous_indices[0]), reason)
    check_finite(numbers)
    return numbers


def check_finite(numbers: FloatArray) -> None:
    """Raise `ValueParseError` at the first infinite value in `numbers`."""
    infinite_indices = np.flatnonzero(np.isinf(numbers))
    if infinite_indices.size:
        raise ValueParseError(int(infinite_indices[0]), "is too large for a 64-bit float")


def reject_spreadsheet_errors(values: pa.Array) -> None:
    """Raise `ValueParseError` at the first formula error in `values`."""
    is_error = pc.match_substring_regex(values, _SPREADSHEET_ERROR)
    if is_error.true_count:
        raise ValueParseError(
            pc.index(is_error, True).as_py(),
            "is a spreadsheet error; correct the formula, or list the value in data.missing",
        )


def reject_numeric_codes(name: str, values: pa.Array, numbers: FloatArray) -> None:
    """Raise `ValueParseError` if leading zeros in `values` indicate codes instead of `numbers`."""
    # Most columns are decided without the slower regular expression.
    is_zero_or_fraction = pc.or_(pc.equal(values, "0"), pc.starts_with(values, "0."))
    if pc.starts_with(values, "0").true_count == is_zero_or_fraction.true_count:
        return
    is_padded = pc.match_substring_regex(values, r"^0\d").fill_null(False)
    padded_mask = is_padded.to_numpy(zero_copy_only=False)
    if padded_mask.any() and (
        _CODE_NAME.search(name) or np.isin(numbers[padded_mask], numbers[~padded_mask]).any()
    ):
        raise ValueParseError(
            int(padded_mask.argmax()),
            "has a leading zero, like a code; list the column in data.exact_match if it holds "
            "codes, or in data.numeric if it holds measurements",
        )


def reject_malformed_numbers(values: pa.Array, marks: Collection[str]) -> None:
    """Raise `ValueParseError` if a typo or a unit would make numeric `values` categorical."""
    # Every error below requires a digit, and most categorical columns have none.
    if not pc.match_substring_regex(values.unique(), r"\d").true_count:
        return
    is_number = max(
        (_match_numbers(values, mark) for mark in sorted(marks)), key=lambda mask: mask.true_count
    )
    if is_number.true_count:
        raise ValueParseError(
            pc.index(is_number, False).as_py(),
            "is not a number like others in the column; fix it, or list it in data.missing, or "
            "list the column in data.categorical",
        )
    is_malformed = pc.and_not(
        pc.match_substring_regex(values, _NUMBER_WITH_SYMBOLS),
        pc.match_substring_regex(values, _RANGE),
    )
    is_partial_date = pc.match_substring_regex(values, _PARTIAL_DATE)
    if (
        is_partial_date.true_count > is_partial_date.false_count
    ):  # A minority can be names, such as the gene OCT4.
        is_malformed = pc.or_(is_malformed, is_partial_date)
    unit_counts = Counter(
        pc.extract_regex(values.unique(), _NUMBER_WITH_UNIT).drop_null().field("unit").to_pylist()
    )
    if any(count > _MAX_UNIT_CATEGORIES for unit, count in unit_counts.items() if unit != "th"):
        is_malformed = pc.or_(is_malformed, pc.match_substring_regex(values, _NUMBER_WITH_UNIT))
    if is_malformed.true_count:
        raise ValueParseError(
            pc.index(is_malformed, True).as_py(),
            "looks like a number with symbols or a unit, or a date without its century or day; "
            "write numbers without units or dates like 2024-01-31, or list the column in "
            "data.categorical or data.drop",
        )


def _match_numbers(values: pa.Array, mark: str) -> pa.Array:
    return pc.match_substring_regex(
        values, _NUMBER.format(mark=mark, separator=_THOUSANDS_SEPARATOR[mark])
    )


def _convert_to_floats(values: pa.Array, mark: str) -> FloatArray:
    digits = pc.replace_substring(values, _THOUSANDS_SEPARATOR[mark], "")
    digits = digits if mark == "." else pc.replace_substring(digits, mark, ".")
    try:
        numbers = digits.cast(pa.float64())
    except (
        pa.ArrowInvalid
    ):  # Spaces between thousands and Unicode minus signs need the slower regex.
        digits = pc.replace_substring_regex(
            pc.replace_substring(digits, "−", "-"), r"[^-.\deE]", ""
        )
        numbers = digits.cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))
