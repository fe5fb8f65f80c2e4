"""A table before type inference: text, or numbers if the source format has types."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError, format_list, format_suggestion

MAX_VALUE_COUNT = 200_000_000
HEADER_SEARCH_ROWS = 50
WHITESPACE = " \t\r\n\0\u00a0\u202f\u200b"
# Includes the quote, because a CSV parser leaves it in `a, "b"`.
PADDING = WHITESPACE + '"'


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, Unicode form, extra spaces and a final period."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


@dataclass(frozen=True)
class RawTable:
    """The columns of one file, DataFrame or named data set, as its reader returns them."""

    origin: str
    """The name of the source in error messages."""
    columns: dict[str, pa.Array]
    """Trimmed text without nulls, or numbers with nulls for missing values."""
    row_numbers: IntArray
    """Spreadsheet row numbers for a file; zero-based indices for a DataFrame or array."""
    sha256: str
    is_comma_separated: bool = True
    images: FloatArray | None = None
    """Shape (rows, channels, height, width). If present, images are the only features."""
    date_columns: frozenset[str] = frozenset()
    """Columns that were converted from dates to days."""
    categorical_columns: frozenset[str] = frozenset()
    """Columns with a categorical type in the source."""
    index_columns: frozenset[str] = frozenset()
    """Levels of a DataFrame's index, which are never features."""
    notes: tuple[str, ...] = ()
    """Messages for the user on values that the reader changed."""
    quoted_columns: dict[str, pa.Array] = field(default_factory=dict)
    """The columns from whose values quotes were trimmed, with those quotes, as free text needs."""

    def has_column(self, name: str) -> bool:
        """Return whether a column matches `name` under `normalize_name`."""
        return normalize_name(name) in map(normalize_name, self.columns)

    def resolve_column_name(self, name: str, key: str) -> str:
        """Return this table's spelling of the column `name`.

        Args:
            name: The column name, compared under `normalize_name`.
            key: The setting that specifies `name`, for the error message.

        Raises:
            InputError: No column matches.
        """
        for column_name in self.columns:
            if normalize_name(column_name) == normalize_name(name):
                return column_name
        suggestion = format_suggestion(name, self.columns)
        raise InputError(f"{key}: {self.origin} has no column '{name}'; {suggestion}")


def is_text(values: pa.Array) -> bool:
    """Return whether `values` has the string type."""
    return bool(pa.types.is_string(values.type))


def get_non_empty_mask(values: pa.Array) -> pa.Array:
    """Return a boolean array that is false for empty strings, or for null numbers."""
    return pc.not_equal(values, "") if is_text(values) else values.is_valid()


def build_column_mapping(
    names: Sequence[str], columns: Iterable[pa.Array], origin: str
) -> dict[str, pa.Array]:
    """Map `names` to `columns`, omitting columns that have neither a name nor a value.

    Raises:
        InputError: Two names are equal under `normalize_name`.
    """
    named_columns = [
        (name or f"unnamed {column_number}", column)
        for column_number, (name, column) in enumerate(zip(names, columns, strict=True), start=1)
        if name or pc.any(get_non_empty_mask(column)).as_py()
    ]
    name_counts = Counter(normalize_name(name) for name, _ in named_columns)
    if duplicates := [f"'{name}'" for name, count in name_counts.items() if count > 1]:
        raise InputError(
            f"{origin}: more than one column is named {format_list(duplicates)}; use unique names"
        )
    return dict(named_columns)


def select_quoted_columns(names: Sequence[str], columns: Iterable[Any]) -> dict[str, pa.Array]:
    """Return `RawTable.quoted_columns` for untrimmed Arrow `columns` of any type."""
    quoted_columns = {}
    for name, column in zip(names, columns, strict=True):
        value_type = getattr(column.type, "value_type", column.type)
        has_text = pa.types.is_string(value_type) or pa.types.is_large_string(value_type)
        if has_text and not pa.types.is_nested(column.type):
            texts = pa.chunked_array(column if hasattr(column, "chunks") else [column])
            texts = texts.cast(pa.string()).combine_chunks()
            if pc.any(pc.match_substring(texts, '"')).as_py():
                quoted_columns[name] = pc.utf8_trim(texts.fill_null(""), WHITESPACE)
    return quoted_columns


def check_value_count(value_count: int, origin: str) -> None:
    """Raise `InputError` if `value_count` (rows × columns) exceeds `MAX_VALUE_COUNT`."""
    if value_count > MAX_VALUE_COUNT:
        raise InputError(
            f"{origin}: {value_count:,} cells are over the limit of {MAX_VALUE_COUNT:,}; "
            f"remove rows or columns"
        )
