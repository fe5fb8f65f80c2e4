"""Reads the source that the `[data]` section specifies, as one `RawTable` per file."""

import glob
from pathlib import Path

from fedmia.core.errors import InputError
from fedmia.data.datasets import load_dataset
from fedmia.data.raw_table import RawTable, check_value_count
from fedmia.data.readers.csv_file import check_file_size, read_csv
from fedmia.data.readers.frames import read_parquet
from fedmia.data.readers.statistical_file import READERS, read_arff, read_statistical_file
from fedmia.data.settings import DataSettings


def read_raw_tables(settings: DataSettings) -> list[RawTable]:
    """Read the DataFrame, the named data set, or the files in the order of `resolve_paths`.

    Raises:
        InputError: A file is unreadable or malformed, or the total size exceeds the limit.
    """
    if settings.frame is not None:
        return [settings.frame.raw_table]
    if settings.name is not None:
        return [load_dataset(settings.name)]
    raw_tables: list[RawTable] = []
    for path in resolve_paths(settings):
        try:
            raw_tables.append(_read_file(path, settings))
        except OSError as error:
            raise InputError(f"data.path: cannot read {path}: {error.strerror or error}") from None
        value_count = sum(len(table.row_numbers) * len(table.columns) for table in raw_tables)
        check_value_count(value_count, path.name)
    return raw_tables


def resolve_paths(settings: DataSettings) -> list[Path]:
    """Expand the `*` wildcards in `data.path`, skipping Office lock files.

    Raises:
        InputError: A pattern matches no file, or a file occurs twice.
    """
    resolved_paths = []
    for path in settings.paths:
        # Only `*` is a wildcard, because brackets are common in file names.
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        matches = sorted(map(Path, glob.glob(pattern))) if "*" in str(path) else [path]  # noqa: PTH207
        matches = [match for match in matches if not match.name.startswith("~$")]
        if not matches:
            raise InputError(f"data.path: no file matches {path}")
        resolved_paths += matches
    if len({path.resolve() for path in resolved_paths}) < len(resolved_paths):
        raise InputError("data.path: a file is listed twice; remove the duplicate path or pattern")
    return resolved_paths


def _read_file(path: Path, settings: DataSettings) -> RawTable:
    suffix = path.suffix.lower()
    match suffix:
        case ".xlsx" | ".xlsm" | ".xlsb" | ".xls" | ".xla" | ".xlam" | ".xltx" | ".xltm" | ".ods":
            from fedmia.data.readers.excel_file import read_excel

            check_file_size(path)
            return read_excel(path, settings)
        case ".parquet" | ".pq":
            return read_parquet(path)
        case ".npz":
            from fedmia.data.readers.array_file import read_arrays

            return read_arrays(path, settings.drop)
        case ".arff":
            return read_arff(path, settings.encoding)
        case _ if suffix in READERS:
            check_file_size(path)
            return read_statistical_file(path, settings)
    return read_csv(path, settings.label, settings.encoding, settings.text_column)
