"""The `[data]` section."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    field_validator,
    model_validator,
)

from fedmia.core.errors import format_list, format_suggestion
from fedmia.core.settings import Settings
from fedmia.data.datasets import BUILTIN_DATASET_NAMES, DATASETS, DatasetSpec
from fedmia.data.parsing.dates import DateOrder
from fedmia.data.parsing.missing_values import MissingValueMatcher
from fedmia.data.raw_table import normalize_name
from fedmia.data.readers.frames import Frame
from fedmia.data.task_names import TaskName

Scaling = Literal["minmax", "standard", "none"]

FILE_COLUMN = "file"
_DEFAULT_TEXT_FEATURES = 2048
# Thousands of columns share one matcher.
_create_matcher = lru_cache(MissingValueMatcher)


def _serialize_frame(frame: Frame, info: SerializationInfo) -> Any:
    """Serialize `frame` to JSON as its hash, so that no data value is written to `run.json`."""
    return repr(frame) if info.mode == "json" else frame


def _get_column_markers(
    markers_by_column: Mapping[str, Sequence[str | float]], column: str
) -> tuple[str, ...]:
    return tuple(
        str(marker)
        for name, markers in markers_by_column.items()
        if normalize_name(name) == normalize_name(column)
        for marker in markers
    )


class DataSettings(Settings):
    """The data source, and how to parse it."""

    name: str | None = None
    """A built-in data set, or one added with `register_dataset`."""
    path: Path | tuple[Path, ...] | None = None
    """A CSV, TSV, workbook, Parquet, Stata, SPSS, SAS, ARFF or npz file, relative to the scenario
    file. A list, or a pattern with `*`, is one file per site."""
    frame: (
        Annotated[Frame, PlainValidator(Frame.from_value), PlainSerializer(_serialize_frame)] | None
    ) = None
    """A pandas DataFrame, from Python."""
    label: str | None = None
    """The column to predict. A language model has none."""
    task: TaskName | None = None
    """By default `classification`, or the task of a built-in data set. Required if the label looks
    like a measurement. A `language_model` predicts `text`, and uses no other column."""
    text: str | None = None
    """A column of free text. It is encoded as hashed words, unless the model is pretrained."""
    text_features: int = Field(_DEFAULT_TEXT_FEATURES, ge=2, le=16_384)
    """The number of hash buckets for the words of `text`."""
    max_rows: int | None = Field(None, ge=2)
    """Limits the table to a random sample of this many rows, which is the same for every seed."""
    subject: str | None = None
    """The column that identifies the person of each row."""
    subjects_within: Literal["table", "site"] | None = None
    """Whether a subject identifier is global, or local to its file or group. Required if sites
    share many identifiers."""
    independent_rows: bool = False
    """States that the rows, or the subjects, are different people although a column that looks
    like a person's identifier repeats."""
    drop: tuple[str, ...] = ()
    """Columns that are not features."""
    categorical: tuple[str, ...] = ()
    """Columns to one-hot encode regardless of their values."""
    numeric: tuple[str, ...] = ()
    """Columns that are measurements, though they look like identifiers."""
    exact_match: tuple[str, ...] = ()
    """Columns of codes that are compared as written, so that `042` differs from `42` and `a1`
    from `A1`. A feature among them is categorical."""
    normalized_match: tuple[str, ...] = ()
    """Columns in which letter case and leading or trailing zeros do not distinguish values."""
    missing: tuple[str, ...] = ()
    """Missing-value markers, in addition to an empty cell, `?`, `NA`, `N/A`, `#N/A`, `NaN` and
    `null`."""
    missing_by_column: dict[str, tuple[str, ...]] = Field({})
    """Missing-value markers of single columns, as in `{ age = [999] }`."""
    not_missing: tuple[str, ...] = ()
    """Values that are real although they look like missing-value markers, as `NA` for North
    America or a top code of `99999`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the file is ambiguous."""
    dates: DateOrder | None = None
    """The order in dates like 01/02/2024, if the file is ambiguous."""
    encoding: str = "utf-8"
    """The encoding of a text file, such as `cp1252` or `utf-16`."""
    sheet: str | None = None
    """The worksheet, if several have the label."""
    impute: Literal["table", "group"] = "table"
    """Whether missing values are imputed from the whole table or within each group."""
    scaling: Scaling = "minmax"
    """`minmax` maps numbers to [0, 1]. `standard` centers every feature and gives numbers unit
    variance, which usually helps under DP. `none` keeps the file's values."""

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str | None) -> str | None:
        if name is not None and name not in DATASETS:
            raise ValueError(f"unknown data set '{name}'; {format_suggestion(name, DATASETS)}")
        return name

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'") from None
        return name

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(map(bool, (self.name, self.path, self.frame))) != 1:
            raise ValueError("specify exactly one of name, path and frame")
        if self.task_name == "language_model":
            if self.label is not None or self.text_column is None:
                raise ValueError("task 'language_model' requires text, and no label")
        elif not self.dataset_spec and self.label is None:
            raise ValueError("label is required with path or frame: specify the column to predict")
        if self.dataset_spec and self.label not in (None, self.dataset_spec.label):
            raise ValueError(f"the label of {self.name} is always '{self.dataset_spec.label}'")
        if self.text_features != _DEFAULT_TEXT_FEATURES and self.text_column is None:
            raise ValueError("text_features has no effect unless text is set")
        exact_keys = {*map(normalize_name, self.exact_match)}
        if conflicts := exact_keys.intersection(map(normalize_name, self.normalized_match)):
            raise ValueError(
                f"exact_match and normalized_match both list {format_list(sorted(conflicts))}"
            )
        return self

    def __hash__(self) -> int:
        # The generated hash fails on the dictionary `missing_by_column`.
        return hash((self.name, self.path, self.frame, self.label))

    def get_missing_matcher(self, column: str) -> MissingValueMatcher:
        """Return the matcher of `column`'s missing values, with the markers of that column."""
        spec = self.dataset_spec
        defaults = _get_column_markers(spec.missing_by_column, column) if spec else ()
        markers = _get_column_markers(self.missing_by_column, column)
        return _create_matcher((*self.missing, *defaults), self.not_missing, markers)

    @property
    def dataset_spec(self) -> DatasetSpec | None:
        """The data set that `name` selects."""
        return DATASETS[self.name] if self.name else None

    @property
    def is_builtin_dataset(self) -> bool:
        """Whether `name` selects a built-in data set, which is exempt from heuristic checks."""
        return self.name in BUILTIN_DATASET_NAMES

    @property
    def declared_task(self) -> TaskName | None:
        """`task`, or else the task of `dataset_spec`."""
        return self.task or (self.dataset_spec.task if self.dataset_spec else None)

    @property
    def task_name(self) -> TaskName:
        """The prediction task."""
        return self.declared_task or "classification"

    @property
    def text_column(self) -> str | None:
        """The name of the free-text column, for any kind of source."""
        return self.text or (self.dataset_spec.text if self.dataset_spec else None)

    @property
    def label_column(self) -> str:
        """The name of the column to predict, for any kind of source and any task."""
        if self.task_name == "language_model":
            return str(self.text_column)
        return self.dataset_spec.label if self.dataset_spec else str(self.label)

    @property
    def default_missing_matcher(self) -> MissingValueMatcher:
        """The matcher of the markers that apply to every column."""
        return _create_matcher(self.missing, self.not_missing, ())

    @property
    def paths(self) -> tuple[Path, ...]:
        """The entries of `path`, with wildcards unexpanded."""
        return (self.path,) if isinstance(self.path, Path) else self.path or ()

    @property
    def has_multiple_files(self) -> bool:
        """Whether `path` has several entries or a wildcard."""
        return len(self.paths) > 1 or any("*" in str(path) for path in self.paths)

    @property
    def group_columns(self) -> tuple[str, ...]:
        """Columns of natural groups, which are never features. The first is the default."""
        if self.dataset_spec:
            return tuple(self.dataset_spec.groups)
        return (FILE_COLUMN,) if self.has_multiple_files else ()

    @property
    def description(self) -> str:
        """The source's credit, name or file names, for reports."""
        if self.dataset_spec:
            return self.dataset_spec.credit or self.dataset_spec.name
        return ", ".join(path.name for path in self.paths) or "A DataFrame"
