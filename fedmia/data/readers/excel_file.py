"""Reads a worksheet of an Excel or OpenDocument workbook."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError

from fedmia.core.errors import InputError, format_list, format_suggestion
from fedmia.data.raw_table import (
    HEADER_SEARCH_ROWS,
    PADDING,
    WHITESPACE,
    RawTable,
    build_column_mapping,
    check_value_count,
    normalize_name,
)
from fedmia.data.settings import DataSettings

MAX_UNPACKED_BYTES = 10**9


def read_excel(path: Path, settings: DataSettings) -> RawTable:
    """Read the worksheet that has the label column. The first row with the label is the header.

    Raises:
        InputError: The workbook is unreadable or too large, or not exactly one worksheet matches.
    """
    label = settings.label_column
    rows_by_worksheet = _read_worksheets(path, settings.sheet)
    header_indices = {}
    for name, rows in rows_by_worksheet.items():
        header_index = _find_header_index(rows, label)
        if header_index is None and settings.task_name == "language_model":
            header_index = _find_header_index(rows, label, min_column_count=1)
        if header_index is not None:
            header_indices[name] = header_index
    if not header_indices:
        values = (value for rows in rows_by_worksheet.values() for row in rows[:5] for value in row)
        suggestion = format_suggestion(
            label, (value for value in values if value and isinstance(value, str))
        )
        key = "data.label" if settings.label else "data.text"
        raise InputError(f"{key}: {path.name} has no column '{label}'; {suggestion}")
    if len(header_indices) > 1:
        raise InputError(
            f"data.sheet: {path.name} has '{label}' in {format_list(header_indices)}; choose one"
        )
    [(name, header_index)] = header_indices.items()
    header, *rows = rows_by_worksheet[name][header_index:]
    columns = (
        _convert_column([row[index] for row in rows], settings) for index in range(len(header))
    )
    names = [*map(_format_value, header)]
    return RawTable(
        origin=path.name,
        columns=build_column_mapping(names, columns, path.name),
        quoted_columns={
            name: pa.array([_format_value(row[index], WHITESPACE) for row in rows], pa.string())
            for index, name in enumerate(names)
            if normalize_name(name) == normalize_name(settings.text_column or "")
        },
        row_numbers=np.arange(len(rows)) + header_index + 2,
        sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
    )


def _read_worksheets(path: Path, requested_name: str | None) -> dict[str, list[list[Any]]]:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise InputError(
                        f"{path.name}: unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes"
                    )
        workbook = CalamineWorkbook.from_path(path)
        names = [
            name
            for name in workbook.sheet_names
            if requested_name is None or normalize_name(name) == normalize_name(requested_name)
        ]
        if requested_name and not names:
            suggestion = format_suggestion(requested_name, workbook.sheet_names)
            raise InputError(
                f"data.sheet: {path.name} has no sheet '{requested_name}'; {suggestion}"
            )
        worksheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names
        }
        # The empty rows and columns before the first cell are materialized too.
        corners = [worksheet.end for worksheet in worksheets.values() if worksheet.end]
        check_value_count(sum((row + 1) * (column + 1) for row, column in corners), path.name)
        return {
            name: worksheet.to_python(skip_empty_area=False, preserve_errors=True)
            for name, worksheet in worksheets.items()
        }
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"{path.name}: not a readable workbook: {error}") from None


def _find_header_index(rows: list[list[Any]], label: str, min_column_count: int = 2) -> int | None:
    for row_index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        names = [normalize_name(name) for name in map(_format_value, row) if name]
        if len(names) >= min_column_count and normalize_name(label) in names:
            return row_index
    return None


def _convert_column(values: list[Any], settings: DataSettings) -> pa.Array:
    """Return floats if all values are numbers or missing, and otherwise text to parse as in CSV."""
    matcher = settings.default_missing_matcher
    mark = settings.decimal or "."
    if all(type(value) in (int, float) or value in matcher for value in values):
        return pa.array(
            [None if type(value) is str else float(value) for value in values], pa.float64()
        )
    texts = (
        _format_value(value).replace(".", mark) if type(value) is float else _format_value(value)
        for value in values
    )
    return pa.array(texts, pa.string())


def _format_value(value: Any, padding: str = PADDING) -> str:
    if isinstance(value, CellError):
        return value.value or "#VALUE!"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip(padding)
