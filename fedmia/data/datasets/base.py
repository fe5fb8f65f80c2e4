"""The specification of a named data set and of its files."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from platformdirs import user_cache_path

from fedmia.core.errors import InputError, format_list
from fedmia.core.user_code import describe_exception
from fedmia.data.raw_table import RawTable
from fedmia.data.readers.frames import frame_to_raw_table
from fedmia.data.task_names import TaskName

UCI_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases"


@dataclass(frozen=True)
class DataFile:
    """A file of a named data set.

    Attributes:
        name: Its path, relative to `$FEDMIA_DATA` or to the cache directory.
        url: Its download location.
        sha256: The hash of its content, decompressed if it is a `.gz`. If None, the file must be
            downloaded manually.
        archive_members: The members to extract from nested zip archives, outermost first.
        alternative_name: The path of the same data in another format, which is used if present.
    """

    name: str
    url: str
    sha256: str | None = None
    archive_members: tuple[str, ...] = ()
    alternative_name: str | None = None

    def find_path(self) -> Path | None:
        """Return the file's path under `$FEDMIA_DATA`, else in the cache, or None if absent."""
        for directory in (os.environ.get("FEDMIA_DATA"), get_cache_directory()):
            for name in filter(None, (self.name, self.alternative_name)):
                if directory and Path(directory, name).is_file():
                    return Path(directory, name)
        return None

    @property
    def manual_instructions(self) -> str:
        """Instructions for a manual download, for error messages."""
        return (
            f"download {Path(self.name).name} from {self.url} and save it as "
            f"{get_cache_directory() / self.name}, or as $FEDMIA_DATA/{self.name}"
        )


def get_cache_directory() -> Path:
    """Return the per-user directory of downloaded data sets."""
    return user_cache_path("fedmia")


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """A data set that a scenario selects with `data.name`. Add one with `register_dataset`.

    Attributes:
        name: The value of `data.name`.
        read: Returns the data as a DataFrame or `RawTable`. Its arguments are the paths of `files`.
        label: The column to predict.
        task: The default of `data.task`.
        text: The default of `data.text`.
        groups: Columns of natural groups, which are never features. The first is the default of
            `subpopulations.column`.
        min_group_rows: The default of `subpopulations.min_rows`.
        categorical: Columns to one-hot encode regardless of their values.
        missing_by_column: Additional missing-value markers, by column.
        files: The files that `read` requires.
        description: A one-line description.
        credit: The attribution, which reports give as the data source. If empty, they give `name`.
        licence: The terms of use.
    """

    name: str
    read: Callable[..., pd.DataFrame | RawTable]
    label: str
    task: TaskName | None = None
    text: str | None = None
    groups: Sequence[str] = ()
    min_group_rows: int = 1
    categorical: Sequence[str] = ()
    missing_by_column: Mapping[str, Sequence[str | float]] = field(default_factory=dict)
    files: Sequence[DataFile] = ()
    description: str = "A user-defined data set"
    credit: str = ""
    licence: str = "none stated"

    def __post_init__(self) -> None:
        if not callable(self.read):
            raise InputError(
                f"DatasetSpec.read: expected a function that returns a DataFrame, got "
                f"{type(self.read).__name__}"
            )
        # A string would be iterated by character, so "99" would make 9 a missing value.
        for field_name, value in (
            ("groups", self.groups),
            ("categorical", self.categorical),
            *(("missing_by_column", markers) for markers in self.missing_by_column.values()),
        ):
            if isinstance(value, str | int | float):
                raise InputError(
                    f"DatasetSpec.{field_name}: expected a list, got {value!r}; write [{value!r}]"
                )

    @property
    def missing_files(self) -> list[DataFile]:
        """The `files` that are neither under `$FEDMIA_DATA` nor in the cache."""
        return [file for file in self.files if not file.find_path()]

    def read_raw_table(self) -> RawTable:
        """Call `read` with the paths of `files`, and convert its result.

        Raises:
            InputError: A file is missing or malformed, or `read` returns another type.
        """
        if missing_files := self.missing_files:
            command = f"run `fedmia data fetch {self.name}`, or " if missing_files[0].sha256 else ""
            raise InputError(
                *(
                    f"data.name: a file is missing; {command}{file.manual_instructions}"
                    for file in missing_files
                )
            )
        paths = [file.find_path() for file in self.files]
        try:
            data = self.read(*paths)
        except (
            OSError,
            EOFError,
            LookupError,
            ValueError,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if paths:
                reason = f"{format_list(paths)} is not the {self.name} data: {error}"
            else:
                reason = f"cannot read '{self.name}': {describe_exception(error)}"
            raise InputError(f"data.name: {reason}") from None
        if isinstance(data, pd.DataFrame):
            return frame_to_raw_table(data, self.name)
        if not isinstance(data, RawTable):
            raise InputError(
                f"DatasetSpec.read of '{self.name}' must return a pandas DataFrame, got "
                f"{type(data).__name__}"
            )
        return data
