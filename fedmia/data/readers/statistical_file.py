"""Reads Stata, SPSS, SAS and ARFF files, which declare column types and missing values."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fedmia.core.errors import InputError, format_list
from fedmia.data import raw_table
from fedmia.data.parsing.missing_values import MissingValueMatcher
from fedmia.data.raw_table import RawTable, check_value_count, normalize_name
from fedmia.data.readers.csv_file import read_as_utf8
from fedmia.data.readers.frames import frame_to_raw_table
from fedmia.data.settings import DataSettings

# By suffix: the format's name and pyreadstat's function.
READERS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".por": ("SPSS portable", "read_por"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".xpt": ("SAS transport", "read_xport"),
}
_NON_RESPONSE = re.compile(
    r"(?i)\b(missing|unknown|refus\w+|declined|(do not|don.?t) know|no (answer|response|data)|n/a"
    r"|inapplicable|not (applicable|answered|asked|ascertained|available|done|known|measured"
    r"|recorded|reported|stated))\b"
)
_ARFF_TYPE = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+){}\b.*$"""


def read_statistical_file(path: Path, settings: DataSettings) -> RawTable:
    """Read a file with a suffix in `READERS`. Its declared missing values become nulls.

    Args:
        path: The file. A SAS file takes its value labels from the `.sas7bcat` of the same name.
        settings: The `[data]` section.
    """
    import pyreadstat

    format_name, function_name = READERS[path.suffix.lower()]
    read_file = getattr(pyreadstat, function_name)
    options: dict[str, Any] = {"dates_as_pandas_datetime": True}
    if settings.encoding != "utf-8" and function_name != "read_por":
        options["encoding"] = settings.encoding
    try:
        _, metadata = read_file(path, metadataonly=True, **options)
        column_count = max(1, metadata.number_columns)
        if metadata.number_rows is None:
            options["row_limit"] = raw_table.MAX_VALUE_COUNT // column_count + 1
        row_count = metadata.number_rows or 0
        if function_name == "read_xport":  # It has no row count, but its rows have a fixed width.
            row_count = path.stat().st_size // max(1, sum(metadata.variable_storage_width.values()))
        check_value_count(row_count * column_count, path.name)
        frame, metadata = read_file(path, **options)
        value_labels = metadata.variable_value_labels
        catalog_path = path.with_suffix(".sas7bcat")
        if function_name == "read_sas7bdat" and catalog_path.exists():
            formats = pyreadstat.read_sas7bcat(catalog_path)[1].value_labels
            value_labels = {
                name: formats.get(format_id, {})
                for name, format_id in metadata.variable_to_label.items()
            }
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"{path.name}: not a readable {format_name} file: {error}") from None
    except OverflowError as error:
        raise InputError(f"{path.name}: a date is out of range: {error}") from None
    notes = []
    for name, labels in value_labels.items():
        if labels and name in frame:
            is_numeric = normalize_name(name) in map(normalize_name, settings.numeric)
            frame[name], missing_labels = _apply_value_labels(
                frame[name], labels, settings.get_missing_matcher(name), is_numeric
            )
            if missing_labels:
                notes.append(
                    f"In column '{name}' of {path.name}, the values labelled "
                    f"{format_list(map(repr, missing_labels))} are read as missing."
                )
    table = frame_to_raw_table(frame, path.name)
    return replace(table, row_numbers=table.row_numbers + 1, notes=tuple(notes))


def _apply_value_labels(
    column: "pd.Series[Any]", labels: dict[Any, str], matcher: MissingValueMatcher, is_numeric: bool
) -> tuple["pd.Series[Any]", list[str]]:
    """Return the column as categories if most values have labels, and otherwise as measurements.

    In a measurement, a value with a label such as `Refused` is missing; those labels are returned.
    """
    if pd.api.types.is_datetime64_any_dtype(column):
        return column, []
    is_missing = matcher.mask_raw_values(pa.array(column, from_pandas=True)).is_null()
    column = column.mask(is_missing.to_numpy(zero_copy_only=False))
    values = column.dropna().unique().tolist()
    non_responses = [value for value in values if _NON_RESPONSE.search(labels.get(value, ""))]
    responses = [value for value in values if value not in non_responses]
    if is_numeric or 2 * sum(value in labels for value in responses) <= len(responses):
        missing = [value for value in non_responses if not matcher.is_exception(value)]
        return column.mask(column.isin(missing)), [labels[value] for value in missing]
    codes = {value: str(value).removesuffix(".0") for value in values}
    names = {value: labels.get(value) or code for value, code in codes.items()}
    name_counts = Counter(map(normalize_name, names.values()))
    unique_names = {
        value: name if name_counts[normalize_name(name)] == 1 else f"{name} ({codes[value]})"
        for value, name in names.items()
    }
    return column.map(unique_names).astype("category"), []


def read_arff(path: Path, encoding: str) -> RawTable:
    """Read a dense or sparse ARFF file. Nominal attributes are categories, and `?` is missing."""
    # scikit-learn's copy of liac-arff. `scipy.io.arff` rejects string attributes and non-ASCII
    # text, and ignores a row's surplus values.
    from sklearn.externals import _arff

    text = read_as_utf8(path, encoding).decode("utf-8-sig")
    # liac-arff truncates `integer` values, which ARFF defines as `numeric`, and has no `date`.
    text = re.sub(_ARFF_TYPE.format("integer"), r"\1numeric", text)
    text = re.sub(_ARFF_TYPE.format("date"), r"\1string", text)
    # Lines are counted here because the library does not number errors in streamed rows.
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    line_number = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal line_number
        for line_number, line in lines:  # noqa: B007
            yield line

    try:
        content = _arff.load(iterate_lines(), return_type=_arff.DENSE_GEN)
        attributes = content["attributes"]
        check_value_count((text.count("\n") - line_number) * len(attributes), path.name)
        frame = pd.DataFrame(content["data"], columns=[name for name, _ in attributes])
    except InputError:
        raise
    except (_arff.ArffException, ValueError, IndexError) as error:
        # The library's message can quote a whole record, so only its class is reported.
        raise InputError(
            f"{path.name}, line {line_number}: not valid ARFF ({type(error).__name__}); each row "
            f"needs one value of the declared type for each @attribute"
        ) from None
    nominal_dtypes = {name: "category" for name, kind in attributes if isinstance(kind, list)}
    table = frame_to_raw_table(frame.astype(nominal_dtypes), path.name)
    return replace(table, row_numbers=table.row_numbers + 1)
