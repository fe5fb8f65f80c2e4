"""Reads sources whose columns have types: Parquet files and DataFrames."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedmia.core.errors import InputError
from fedmia.data.raw_table import (
    PADDING,
    RawTable,
    build_column_mapping,
    check_value_count,
    normalize_name,
    select_quoted_columns,
)

_MICROSECONDS_PER_DAY = 86_400e6


class Frame:
    """A snapshot of a DataFrame, compared by hash.

    It is not a dataclass, because Pydantic would serialize a dataclass's fields.
    """

    def __init__(self, raw_table: RawTable) -> None:
        self.raw_table = raw_table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and other.raw_table.sha256 == self.raw_table.sha256

    def __hash__(self) -> int:
        return hash(self.raw_table.sha256)

    def __repr__(self) -> str:
        return f"a DataFrame with SHA-256 {self.raw_table.sha256}"

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Snapshot a DataFrame, or return a `Frame` unchanged. Other types raise `ValueError`."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, pd.DataFrame):
            raise ValueError(f"should be a pandas DataFrame, not {type(value).__name__}")
        return cls(frame_to_raw_table(value, "the DataFrame"))


def frame_to_raw_table(frame: pd.DataFrame, origin: str) -> RawTable:
    """Copy `frame` to a `RawTable`. Named index levels become columns, but never features."""
    check_value_count(frame.size, origin)
    names = [str(name) for name in frame.columns]
    columns = [_convert_series(frame.iloc[:, column_index]) for column_index in range(len(names))]
    categorical_names = [
        name
        for name, column in zip(names, columns, strict=True)
        if pa.types.is_dictionary(column.type)
    ]
    categorical_names += [
        name for name, data_type in zip(names, frame.dtypes, strict=True) if data_type == "category"
    ]
    index_names: list[str] = []
    for level, name in enumerate(frame.index.names):
        if name is not None and normalize_name(str(name)) not in map(
            normalize_name, names + index_names
        ):
            index_names.append(str(name))
            columns.append(_convert_series(frame.index.get_level_values(level).to_series()))
    return create_typed_table(
        names + index_names,
        columns,
        origin,
        [*dict.fromkeys(categorical_names)],
        tuple(index_names),
    )


def read_parquet(path: Path) -> RawTable:
    """Read a Parquet file, with its categorical types and its pandas index."""
    try:
        with pq.ParquetFile(path) as file:
            check_value_count(file.metadata.num_rows * file.metadata.num_columns, path.name)
            table = file.read(use_threads=False)
            # Arrow restores the dictionary type only for text, so the stored schema is read too.
            encoded_schema = (file.metadata.metadata or {}).get(b"ARROW:schema")
        schema = (
            pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
            if encoded_schema
            else []
        )
    except pa.ArrowException as error:
        raise InputError(f"{path.name}: not a readable Parquet file: {error}") from None
    pandas_metadata = table.schema.pandas_metadata or {}
    categorical_names = [
        column["field_name"]
        for column in pandas_metadata.get("columns", ())
        if column["pandas_type"] == "categorical"
    ]
    categorical_names += [
        field.name
        for field in schema
        if pa.types.is_dictionary(field.type) and field.name not in categorical_names
    ]
    index_names = [
        name for name in pandas_metadata.get("index_columns", ()) if isinstance(name, str)
    ]
    return create_typed_table(
        table.column_names, table.columns, path.name, categorical_names, index_names
    )


def create_typed_table(
    names: list[str],
    columns: list[Any],
    origin: str,
    categorical_names: Sequence[str] = (),
    index_names: Sequence[str] = (),
) -> RawTable:
    """Convert Arrow columns to a `RawTable`, and hash their content.

    Args:
        names: The name of each column.
        columns: Arrow arrays or chunked arrays of any type, of equal length.
        origin: The name of the source in error messages.
        categorical_names: The columns with a categorical type.
        index_names: The columns that are index levels.
    """
    converted_columns = [*map(_to_text_or_numbers, columns)]
    stripped_names = [name.strip(PADDING) for name in names]
    columns_by_name = build_column_mapping(stripped_names, converted_columns, origin)
    quoted_columns = select_quoted_columns(stripped_names, columns)
    date_names = [
        name
        for name, column in zip(names, columns, strict=True)
        if pa.types.is_temporal(column.type)
    ]
    digest = hashlib.sha256(repr((categorical_names, index_names, date_names)).encode())
    for name, values in (columns_by_name | quoted_columns).items():
        hashes = pd.util.hash_pandas_object(values.to_pandas(), index=False, categorize=False)
        digest.update(name.encode() + b"\0" + hashes.to_numpy().tobytes())
    row_indices = np.arange(len(converted_columns[0]) if converted_columns else 0)
    return RawTable(
        origin,
        columns_by_name,
        row_indices,
        digest.hexdigest(),
        date_columns=_strip_names(date_names),
        categorical_columns=_strip_names(categorical_names),
        index_columns=_strip_names(index_names),
        quoted_columns=quoted_columns,
    )


def _strip_names(names: Sequence[str]) -> frozenset[str]:
    return frozenset(name.strip(PADDING) for name in names)


def _convert_series(column: "pd.Series[Any]") -> pa.Array:
    if isinstance(getattr(column.dtype, "categories", None), pd.IntervalIndex):
        column = column.cat.rename_categories(str)
    try:
        return pa.array(column.copy(), from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Mixed types, as from a spreadsheet.
        return pa.array(column.astype("string"), from_pandas=True)


def _to_text_or_numbers(values: Any) -> pa.Array:
    """Convert `values` to trimmed text or to numbers. Dates and durations become days."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    data_type = values.type
    if pa.types.is_integer(data_type):
        return values  # Long identifiers would collide as floats.
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        numbers = values.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if (
        pa.types.is_timestamp(data_type)
        or pa.types.is_date(data_type)
        or pa.types.is_duration(data_type)
    ):
        unit = pa.duration("us") if pa.types.is_duration(data_type) else pa.timestamp("us")
        microseconds = values.cast(unit, safe=False).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64(), safe=False), _MICROSECONDS_PER_DAY)
    try:
        texts = values.cast(pa.string())
    except pa.ArrowException:  # Intervals and lists, which may be categories or be dropped.
        texts = pa.array(
            [None if column is None else str(column) for column in values.to_pylist()], pa.string()
        )
    return pc.utf8_trim(texts.fill_null(""), PADDING)
