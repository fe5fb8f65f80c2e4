"""Reads a CSV file into a `RawTable`."""

import csv
import hashlib
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count, islice, tee
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedmia.core.errors import InputError, format_suggestion
from fedmia.data.raw_table import (
    HEADER_SEARCH_ROWS,
    PADDING,
    RawTable,
    build_column_mapping,
    check_value_count,
    normalize_name,
    select_quoted_columns,
)

MAX_FILE_BYTES = 2 * 10**9
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    row_number: int


def read_csv(path: Path, label: str | None, encoding: str, text: str | None = None) -> RawTable:
    """Read every field as trimmed text.

    Args:
        path: The file.
        label: The label column. The first row that contains it is the header, and determines the
            delimiter. If None, `text` has that function, and may be the only column.
        encoding: The file's text encoding.
        text: The column of free text, if any.

    Raises:
        InputError: The file is too large or malformed, or no row contains `label`.
    """
    content = read_as_utf8(path, encoding)
    header = _find_header(content, label or str(text), path, is_label=label is not None)
    check_value_count(content.count(header.delimiter.encode()), path.name)
    table, row_numbers = _parse_rows(content, header, path)
    is_text_column = [normalize_name(name) == normalize_name(text or "") for name in header.names]
    if b'"' in content and any(has_line_break := [*map(_has_line_break, table.columns)]):
        is_free_text = (
            bool(text) and not (np.array(has_line_break) & ~np.array(is_text_column)).any()
        )
        _reject_unclosed_quotes(content, header, path, is_free_text=is_free_text)
    columns = [pc.utf8_trim(column, PADDING).combine_chunks() for column in table.columns]
    return RawTable(
        origin=path.name,
        columns=build_column_mapping(header.names, columns, path.name),
        row_numbers=np.array(row_numbers),
        sha256=hashlib.sha256(content).hexdigest(),
        is_comma_separated=header.delimiter == ",",
        quoted_columns=select_quoted_columns(
            [*compress(header.names, is_text_column)], compress(table.columns, is_text_column)
        ),
    )


def check_file_size(path: Path) -> None:
    """Raise `InputError` if the file at `path` is larger than `MAX_FILE_BYTES`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"data.path: {path} is over the limit of {MAX_FILE_BYTES:,} bytes")


def read_as_utf8(path: Path, encoding: str) -> bytes:
    """Read the text file at `path` and transcode it from `encoding` to UTF-8."""
    check_file_size(path)
    try:
        return path.read_bytes().decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path.name}, line {line}: not {encoding.upper()}; save it as 'CSV UTF-8', or set "
            f'its encoding, as in data.encoding = "cp1252", or "utf-16" for \'Unicode Text\''
        ) from None


def _open_text(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")


def _has_line_break(column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, r"[\r\n]")).as_py())


def _reject_unclosed_quotes(
    content: bytes, header: _Header, path: Path, *, is_free_text: bool
) -> None:
    """Raise `InputError` at an unclosed quote, after which Arrow silently reads one field.

    If `is_free_text`, the line breaks are in text whose lines may contain any number of delimiters.
    """
    reader_lines, raw_lines = tee(_open_text(content))
    reader = csv.reader(reader_lines, delimiter=header.delimiter)
    consumed_count = 0
    for row_number in count(1):
        with suppress(csv.Error):  # A field over the csv module's limit is checked by its prefix.
            if next(reader, None) is None:
                return
        lines = [
            line for line in islice(raw_lines, reader.line_num - consumed_count) if line.strip()
        ]
        consumed_count = reader.line_num
        if row_number <= header.row_number or len(lines) < 2:
            continue
        if is_free_text:
            are_rows = len(header.names) > 1 and all(
                _is_unquoted_row(line, header) for line in lines
            )
            is_unclosed = are_rows or not _has_closed_quotes(lines, header.delimiter)
        else:
            field_counts = [1 + line.count(header.delimiter) for line in lines[:2]]
            is_unclosed = min(field_counts) >= len(header.names)
        if is_unclosed:
            raise InputError(
                f"{path.name}, row {row_number}: unclosed quote, which would merge the "
                f"following rows into one field; close or remove it, or remove the line break"
            )


def _is_unquoted_row(line: str, header: _Header) -> bool:
    """Return whether `line` has the header's fields. In prose, a space follows each comma."""
    separator = re.escape(header.delimiter) + ("" if header.delimiter == "\t" else "(?! )")
    return 1 + len(re.findall(separator, line)) == len(header.names)


def _has_closed_quotes(lines: list[str], delimiter: str) -> bool:
    """Return whether every quoted field of the record in `lines` ends at its closing quote."""
    # Only the quotes and their neighbors matter, and the csv module limits a field's length.
    skeleton = [re.sub(rf'[^"\r\n{re.escape(delimiter)}]+', "x", line) for line in lines]
    try:
        list(csv.reader(skeleton, delimiter=delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _find_header(content: bytes, label: str, path: Path, *, is_label: bool) -> _Header:
    candidates = []
    errors = {}
    # The label determines the delimiter. A dialect sniffer can mistake commas in values for it.
    for delimiter in _DELIMITERS:
        rows = islice(csv.reader(_open_text(content), delimiter=delimiter), HEADER_SEARCH_ROWS)
        try:
            for row_number, row in enumerate(rows, start=1):
                names = [name.strip(PADDING) for name in row]
                candidates.append(_Header(names, delimiter, row_number))
        except csv.Error as error:
            # With the wrong delimiter, a wide row is one field over the csv module's limit.
            errors[delimiter] = error
    min_column_count = 2 if is_label else 1
    candidates = [
        header for header in candidates if sum(map(bool, header.names)) >= min_column_count
    ]
    for header in sorted(candidates, key=lambda header: (header.row_number, -len(header.names))):
        if normalize_name(label) in map(normalize_name, header.names):
            return header
    if len(errors) == len(_DELIMITERS):
        raise InputError(f"{path.name}: {errors[',']}; check for an unclosed quote")
    if not candidates:
        raise InputError(f"{path.name}: no header row with two or more columns")
    widest_header = max(candidates, key=lambda header: sum(map(bool, header.names)))
    suggestion = format_suggestion(label, filter(None, widest_header.names))
    key = "data.label" if is_label else "data.text"
    raise InputError(f"{key}: {path.name} has no column '{label}'; {suggestion}")


def _parse_rows(content: bytes, header: _Header, path: Path) -> tuple[pa.Table, list[int]]:
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "error" if row.text.strip(PADDING + header.delimiter) else "skip"

    column_names = [str(index) for index in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=column_names,
                skip_rows_after_names=header.row_number,
                use_threads=False,  # With threads, an uneven row has no number.
                block_size=1 << 24,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise InputError(f"{path.name}: {error}") from None
        row = invalid_rows[-1]
        raise InputError(
            f"{path.name}, row {row.number}: {row.actual_columns} fields, but the header has "
            f"{row.expected_columns}; fix or remove the row"
        ) from None
    blank_row_numbers = {row.number for row in invalid_rows}
    row_numbers = range(
        header.row_number + 1, header.row_number + 1 + len(table) + len(blank_row_numbers)
    )
    return table, [row_number for row_number in row_numbers if row_number not in blank_row_numbers]
