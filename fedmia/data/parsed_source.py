"""Selects the rows and columns of one `RawTable` and infers the column types."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.errors import ErrorCollector, InputError, format_list
from fedmia.data.parsing.column_parser import ColumnParser
from fedmia.data.parsing.identifiers import get_numeric_rejection_reason
from fedmia.data.raw_table import RawTable, get_non_empty_mask, is_text, normalize_name
from fedmia.data.settings import FILE_COLUMN, DataSettings


@dataclass(frozen=True)
class ParsedSource:
    """The selected rows of one source. Each column is an Arrow string array or a float array."""

    raw_table: RawTable
    row_mask: BoolArray
    """The selected rows of `raw_table`."""
    label: pa.Array | FloatArray
    """Numbers for regression. A language model's rows all have the same label."""
    texts: pa.Array | None
    """The free text, which is empty where it is missing."""
    grouping: pa.Array | FloatArray | None
    subjects: pa.Array | None
    features: dict[str, pa.Array | FloatArray]
    declared_categorical: frozenset[str]
    """Columns that the settings or the `DatasetSpec` declare categorical."""
    date_columns: frozenset[str]
    rejected_columns: dict[str, str]
    """For each column that cannot be a feature, the reason."""
    notes: tuple[str, ...]

    @property
    def row_numbers(self) -> IntArray:
        """The source row numbers of the selected rows."""
        return self.raw_table.row_numbers[self.row_mask]


def parse_source(
    raw_table: RawTable, settings: DataSettings, group_column: str | None, numeric_groups: bool
) -> ParsedSource:
    """Parse the columns of `raw_table`, excluding rows with a missing label, group or subject.

    Args:
        raw_table: One file, DataFrame or named data set.
        settings: The `[data]` section.
        group_column: The column that defines the groups.
        numeric_groups: Whether to parse `group_column` as numbers instead of categories.

    Raises:
        InputError: A specified column is absent, or a value does not fit its column's type.
    """
    roles = _ColumnRoles(raw_table, settings, group_column)
    errors = ErrorCollector()
    required_text = None if roles.features else roles.text
    required_names = [*filter(None, (roles.label, roles.group, roles.subject, required_text))]
    matchers = {name: settings.get_missing_matcher(name) for name in raw_table.columns}
    columns = {
        name: raw_table.columns[name]
        if name in raw_table.date_columns
        else matchers[name].mask_raw_values(raw_table.columns[name])
        for name in filter(None, (*required_names, roles.text, *roles.features))
    }
    if roles.text in raw_table.quoted_columns:
        is_present = columns[roles.text].is_valid()
        columns[roles.text] = pc.if_else(is_present, raw_table.quoted_columns[roles.text], None)
    row_mask, notes = _select_rows(raw_table, {name: columns[name] for name in required_names})
    if not row_mask.all():
        columns = {name: column.filter(row_mask) for name, column in columns.items()}
    categorical_names = roles.categorical | (raw_table.categorical_columns - {*roles.numeric})
    numeric_candidates = [name for name in roles.features if name not in categorical_names]
    if roles.group and numeric_groups:
        numeric_candidates.append(roles.group)
    target_name = roles.label if settings.task_name == "regression" else None
    if target_name:
        numeric_candidates.append(target_name)
    parser = ColumnParser(
        raw_table,
        {name: columns[name] for name in numeric_candidates},
        raw_table.row_numbers[row_mask],
        settings,
    )
    numeric_columns = {}
    rejected_columns = {}
    for name in numeric_candidates:
        with errors.collect_errors():
            numbers = parser.parse_numbers(name)
            if numbers is None and name == target_name:
                raise InputError(
                    f"data.label: regression requires numbers, but '{name}' of {raw_table.origin} "
                    f"has {format_list(map(repr, columns[name].unique().to_pylist()), limit=3)}; "
                    f'set data.task = "classification", or choose another label'
                )
            if numbers is None:
                continue
            is_date = name in parser.date_columns or name in raw_table.date_columns
            if name != roles.group:
                matcher = matchers[name]
                numbers = matcher.mask_dates(numbers) if is_date else matcher.mask_numbers(numbers)
            numeric_columns[name] = numbers
            is_exempt = is_date or name in (roles.group, target_name, *roles.numeric)
            if not is_exempt and (reason := get_numeric_rejection_reason(name, numbers)):
                rejected_columns[name] = reason
    errors.raise_if_errors()
    for name, raw_values in columns.items():
        if name not in numeric_columns and is_text(raw_values):
            with errors.collect_errors():
                parser.check_categories(name, raw_values)
    errors.raise_if_errors()

    def get_column(name: str) -> pa.Array | FloatArray:
        return numeric_columns[name] if name in numeric_columns else columns[name].cast(pa.string())

    return ParsedSource(
        raw_table=raw_table,
        row_mask=row_mask,
        label=get_column(roles.label) if roles.label else pa.repeat("text", int(row_mask.sum())),
        texts=columns[roles.text].cast(pa.string()).fill_null("") if roles.text else None,
        grouping=get_column(roles.group) if roles.group else None,
        subjects=columns[roles.subject].cast(pa.string()) if roles.subject else None,
        features={name: get_column(name) for name in roles.features},
        declared_categorical=frozenset(roles.categorical),
        date_columns=frozenset(parser.date_columns | raw_table.date_columns),
        rejected_columns=rejected_columns,
        notes=(*raw_table.notes, *notes),
    )


class _ColumnRoles:
    """The columns that the settings specify, in the spelling of one `RawTable`."""

    def __init__(
        self, raw_table: RawTable, settings: DataSettings, group_column: str | None
    ) -> None:
        errors = ErrorCollector()

        def resolve_names(key: str, *names: str | None) -> list[str]:
            resolved_names = []
            for name in filter(None, names):
                with errors.collect_errors():
                    resolved_names.append(raw_table.resolve_column_name(name, key))
            return resolved_names

        is_language_model = settings.task_name == "language_model"
        self.label = None
        if not is_language_model:
            self.label = raw_table.resolve_column_name(settings.label_column, "data.label")
        self.text = next(iter(resolve_names("data.text", settings.text_column)), None)
        self.group = next(iter(resolve_names("subpopulations.column", group_column)), None)
        self.subject = next(iter(resolve_names("data.subject", settings.subject)), None)
        self.categorical = {*resolve_names("data.categorical", *settings.categorical)}
        self.categorical.update(resolve_names("data.exact_match", *settings.exact_match))
        resolve_names("data.normalized_match", *settings.normalized_match)
        resolve_names("data.missing_by_column", *settings.missing_by_column)
        if spec := settings.dataset_spec:
            # A built-in set may declare optional columns.
            spec_names = filter(raw_table.has_column, spec.categorical)
            self.categorical.update(resolve_names("DatasetSpec.categorical", *spec_names))
        self.numeric = resolve_names("data.numeric", *settings.numeric)
        # A dropped column may exist in only some of the files.
        dropped_names = [
            name
            for name in settings.drop
            if not settings.has_multiple_files or raw_table.has_column(name)
        ]
        excluded_names = {
            self.label,
            self.text,
            self.group,
            self.subject,
            *raw_table.index_columns,
            *resolve_names("data.drop", *dropped_names, *settings.group_columns),
        }
        self.features = [
            name for name in raw_table.columns if not (name in excluded_names or is_language_model)
        ]
        other_roles = (self.label, self.group, self.subject, *self.categorical, *self.numeric)
        is_dropped = normalize_name(self.text or "") in map(normalize_name, settings.drop)
        if self.text and (self.text in other_roles or is_dropped):
            errors.add(
                f"data.text: '{self.text}' cannot also be the label, the groups, the subjects, or "
                f"a categorical, numeric or dropped column"
            )
        if self.label and self.label in (self.group, self.subject):
            errors.add(f"data.label: '{self.label}' cannot also give the groups or the subjects")
        if raw_table.images is None and not (self.features or settings.text_column):
            errors.add(f"{raw_table.origin}: no feature column remains; check data.drop")
        if raw_table.images is not None and self.text:
            errors.add(f"{raw_table.origin}: images must be the only features; remove data.text")
        if raw_table.images is not None and self.features:
            errors.add(
                f"{raw_table.origin}: images must be the only features; list "
                f"{format_list(self.features)} in data.drop"
            )
        errors.raise_if_errors()


def _select_rows(
    raw_table: RawTable, required_columns: dict[str, pa.Array]
) -> tuple[BoolArray, tuple[str, ...]]:
    """Return the mask of rows with all required values, and notes on the other non-blank rows."""
    row_mask = np.zeros(len(raw_table.row_numbers), dtype=bool)
    for name, column in raw_table.columns.items():
        if name != FILE_COLUMN and not row_mask.all():
            row_mask |= np.asarray(get_non_empty_mask(column))
    notes = []
    for name, values in required_columns.items():
        is_missing = row_mask & np.asarray(values.is_null())
        if is_missing.any():
            markers = raw_table.columns[name].filter(is_missing).cast(pa.string()).fill_null("")
            notes.append(
                f"{is_missing.sum()} of the rows of {raw_table.origin} are excluded for a missing "
                f"value ({format_list(map(repr, markers.unique().to_pylist()))}) in '{name}': "
                f"{format_list(raw_table.row_numbers[is_missing], limit=5)}."
            )
        row_mask &= ~is_missing
    if not row_mask.any():
        raise InputError(
            f"{raw_table.origin}: no row has a value in {' and '.join(required_columns)}"
        )
    return row_mask, tuple(notes)
