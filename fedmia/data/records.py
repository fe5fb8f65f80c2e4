"""Loads the `[data]` section as typed records: a label, features, and optionally groups."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.errors import ErrorCollector, InputError, format_list
from fedmia.data.dependence import RepeatedIdentifier, find_repeated_identifier
from fedmia.data.labels import (
    bin_by_quartile,
    find_label_sentinels,
    is_measurement,
    list_class_errors,
)
from fedmia.data.parsed_source import ParsedSource, parse_source
from fedmia.data.parsing.columns import Categories
from fedmia.data.parsing.identifiers import get_categorical_rejection_reason
from fedmia.data.parsing.sentinels import (
    describe_outliers,
    find_sentinel_dates,
    find_sentinels,
    has_extreme_outliers,
)
from fedmia.data.parsing.spellings import encode_categories
from fedmia.data.raw_table import RawTable, normalize_name
from fedmia.data.settings import FILE_COLUMN, DataSettings
from fedmia.data.sources import read_raw_tables, resolve_paths
from fedmia.data.task_names import TaskName
from fedmia.data.text import has_word

Column = FloatArray | Categories


@dataclass(frozen=True)
class Records:
    """The typed columns of all sources, concatenated, before imputation and encoding."""

    label: Categories
    """The classes: for regression the quartiles of `targets`, and for a language model just one."""
    features: dict[str, Column]
    images: FloatArray | None
    """Shape (rows, channels, height, width)."""
    grouping: Column | None
    """The group column."""
    subjects: IntArray | None
    """Each row's zero-based subject code."""
    files: Categories | None
    """Each row's file, if there are several."""
    row_numbers: IntArray
    date_columns: frozenset[str]
    rejected_columns: dict[str, str]
    """For each column that cannot be a feature, the reason."""
    sha256: str
    notes: tuple[str, ...]
    sentinels: dict[str, list[str]] = field(default_factory=dict)
    """By column, the undeclared values that look like missing-value codes."""
    repeated_identifier: RepeatedIdentifier | None = None
    """A column other than the subject that links records of one person."""
    task: TaskName = "classification"
    targets: FloatArray | None = None
    """The label's values, for regression."""
    texts: tuple[str, ...] | None = None
    """The free-text column."""
    word_feature_count: int = 0
    """The number of hash buckets for the words of `texts`."""


def load_records(
    settings: DataSettings,
    *,
    group_column: str | None = None,
    numeric_groups: bool = False,
    min_group_rows: int = 1,
    allow_rejected_columns: bool = False,
) -> Records:
    """Read, parse, concatenate and validate the sources that `settings` specifies.

    Args:
        settings: The `[data]` section.
        group_column: The column that defines the groups. It is not a feature.
        numeric_groups: Whether to parse `group_column` as numbers instead of categories.
        min_group_rows: Groups with fewer rows are excluded, with a note.
        allow_rejected_columns: Whether to return identifier columns and sentinels in
            `Records.rejected_columns` and `Records.sentinels` instead of raising. A label that
            looks like a measurement then makes the task regression, unless `settings` has one.

    Raises:
        InputError: The data is malformed or ambiguous, or does not match `settings`.
    """
    raw_tables = read_raw_tables(settings)
    errors = ErrorCollector()
    sources = []
    if settings.has_multiple_files:
        raw_tables = _add_file_column(raw_tables, resolve_paths(settings))
    for raw_table in raw_tables:
        with errors.collect_errors():
            sources.append(parse_source(raw_table, settings, group_column, numeric_groups))
    for name in settings.drop if settings.has_multiple_files else ():
        if not any(raw_table.has_column(name) for raw_table in raw_tables):
            with errors.collect_errors():
                raw_tables[0].resolve_column_name(name, "data.drop")
    errors.raise_if_errors()
    records, row_mask = _concatenate_sources(sources, settings, group_column, min_group_rows)
    if allow_rejected_columns and not settings.declared_task and is_measurement(records.label):
        return load_records(
            settings.model_copy(update={"task": "regression"}),
            group_column=group_column,
            numeric_groups=numeric_groups,
            min_group_rows=min_group_rows,
            allow_rejected_columns=True,
        )
    if not settings.is_builtin_dataset:
        records = _add_sentinels(records, settings, group_column)
        identifier = _find_identifier(sources, row_mask, records, settings, group_column)
        records = replace(records, repeated_identifier=identifier)
    if not allow_rejected_columns:
        origin = raw_tables[0].origin
        for name, reason in records.rejected_columns.items():
            errors.add(
                f"{origin}: column '{name}' {reason}; list it in data.drop, set it as "
                f"data.subject or data.text, or declare it in data.numeric or data.categorical"
            )
        for name, markers in records.sentinels.items():
            errors.add(
                f"{origin}: column '{name}' has {format_list(markers)}, far from its other "
                f"values, like a missing-value code; set data.missing_by_column = "
                f"{{ {json.dumps(name, ensure_ascii=False)} = {json.dumps(markers)} }}, or "
                f"data.not_missing = {json.dumps(markers)} if it is a real value"
            )
    if records.task == "classification":
        errors.add(*list_class_errors(records.label, settings))
    elif records.targets is not None and not np.ptp(records.targets):
        errors.add(
            f"data.label: '{settings.label_column}' is {records.targets[0]:g} in every row; "
            f"regression requires different values"
        )
    errors.raise_if_errors()
    return records


def _add_file_column(raw_tables: list[RawTable], paths: list[Path]) -> list[RawTable]:
    """Add site names: the file stems if unique, else the directory names, else the paths."""
    candidates = ([path.stem for path in paths], [path.absolute().parent.name for path in paths])
    site_names = next(
        (names for names in candidates if len({*map(normalize_name, names)}) == len(names)),
        [*map(str, paths)],
    )
    extended_tables = []
    for raw_table, site_name in zip(raw_tables, site_names, strict=True):
        if raw_table.has_column(FILE_COLUMN):
            raise InputError(
                f"{raw_table.origin}: the column name '{FILE_COLUMN}' is reserved for the file "
                f"name; rename the column"
            )
        file_column = {FILE_COLUMN: pa.repeat(site_name, len(raw_table.row_numbers))}
        extended_tables.append(replace(raw_table, columns=raw_table.columns | file_column))
    return extended_tables


def _concatenate_sources(
    sources: Sequence[ParsedSource],
    settings: DataSettings,
    group_column: str | None,
    min_group_rows: int,
) -> tuple[Records, BoolArray]:
    """Return the records, and their mask over the concatenated rows of `sources`."""
    first_source = sources[0]
    notes = [note for source in sources for note in source.notes]
    file_indices = np.repeat(np.arange(len(sources)), [len(source.label) for source in sources])
    row_mask = np.ones(len(file_indices), dtype=bool)
    if settings.max_rows and settings.max_rows < len(row_mask):
        # A fixed seed, because the table must be the same in every cell.
        row_mask = np.random.default_rng(0).permutation(len(row_mask)) < settings.max_rows
        notes.append(f"data.max_rows samples {settings.max_rows:,} of {len(row_mask):,} rows.")
    if settings.task_name == "regression":
        # Some spellings of a numeric marker are recognized only after parsing.
        is_missing = row_mask & np.isnan(np.concatenate([source.label for source in sources]))
        if is_missing.any():
            notes.append(f"{is_missing.sum()} rows are excluded for a missing label.")
        row_mask &= ~is_missing
        if not row_mask.any():
            raise InputError(f"data.label: no row has a value in '{settings.label_column}'")
    group_name = str(group_column)
    group_chunks = [source.grouping for source in sources]

    def concatenate_categories(
        name: str, chunks: list[pa.Array], *, is_identifier: bool = False
    ) -> Categories:
        values = pa.concat_arrays(chunks).filter(row_mask)
        column, column_notes = encode_categories(
            name, values, file_indices[row_mask], settings, is_identifier=is_identifier
        )
        notes.extend(column_notes)
        return column

    if isinstance(first_source.grouping, pa.Array) and min_group_rows > 1:
        groups = concatenate_categories(group_name, group_chunks)
        row_mask[row_mask.copy()] = _select_large_groups(groups, min_group_rows, notes)

    def concatenate_column(name: str, chunks: list[pa.Array | FloatArray]) -> Column:
        text_flags = [isinstance(chunk, pa.Array) for chunk in chunks]
        if not any(text_flags):
            _check_date_consistency(name, sources, chunks)
            return np.concatenate(chunks)[row_mask]
        text_chunks = []
        for source, chunk, is_text in zip(sources, chunks, text_flags, strict=True):
            if not is_text and not np.isnan(chunk).all():
                raise InputError(
                    f"column '{name}' has numbers in {source.raw_table.origin} and text in "
                    f"{sources[text_flags.index(True)].raw_table.origin}; fix the values, or list "
                    f"the column in data.categorical"
                )
            text_chunks.append(chunk if is_text else pa.nulls(len(chunk), pa.string()))
        return concatenate_categories(name, text_chunks)

    features = {
        name: concatenate_column(name, chunks) for name, chunks in _align_features(sources).items()
    }
    rejected_columns = {
        name: reason for source in sources for name, reason in source.rejected_columns.items()
    }
    for name, column in features.items():
        if isinstance(column, Categories):
            is_declared = name in first_source.declared_categorical
            if reason := get_categorical_rejection_reason(name, column, is_declared=is_declared):
                rejected_columns[name] = reason
    subjects = None
    if first_source.subjects is not None:
        subjects = concatenate_categories(
            str(settings.subject), [source.subjects for source in sources], is_identifier=True
        ).codes
    label = concatenate_column(settings.label_column, [source.label for source in sources])
    texts = None
    if first_source.texts is not None:
        text_chunks = pa.chunked_array([source.texts for source in sources])
        texts = tuple(text_chunks.filter(row_mask).to_pylist())
        if not any(map(str.strip, texts)):
            raise InputError(f"data.text: column '{settings.text_column}' is empty in every row")
        if wordless_count := sum(not has_word(text) for text in texts):
            notes.append(f"{wordless_count:,} of the texts have no word.")
    images = _concatenate_images(sources, row_mask)
    grouping = None
    if first_source.grouping is not None:
        grouping = concatenate_column(group_name, group_chunks)
    files = None
    sha256 = first_source.raw_table.sha256
    if len(sources) > 1:
        files = concatenate_categories(
            FILE_COLUMN,
            [source.raw_table.columns[FILE_COLUMN].filter(source.row_mask) for source in sources],
        )
        file_hashes = " ".join(source.raw_table.sha256 for source in sources)
        sha256 = hashlib.sha256(file_hashes.encode()).hexdigest()
    records = Records(
        label=label if isinstance(label, Categories) else bin_by_quartile(label),
        task=settings.task_name,
        targets=None if isinstance(label, Categories) else label,
        texts=texts,
        word_feature_count=0 if texts is None else settings.text_features,
        features=features,
        images=images,
        grouping=grouping,
        subjects=subjects,
        files=files,
        row_numbers=np.concatenate([source.row_numbers for source in sources])[row_mask],
        date_columns=first_source.date_columns,
        rejected_columns=rejected_columns,
        sha256=sha256,
        notes=tuple(dict.fromkeys(notes)),
    )
    return records, row_mask


def _add_sentinels(records: Records, settings: DataSettings, group_column: str | None) -> Records:
    """Search the concatenated columns, because one site may have a sentinel in every row."""
    columns = {**records.features, str(group_column): records.grouping}
    date_keys = {*map(normalize_name, records.date_columns)}
    markers_by_column = {}
    if records.targets is None:
        markers_by_column[settings.label_column] = find_label_sentinels(records.label)
    else:
        columns[settings.label_column] = records.targets
    matcher = settings.default_missing_matcher
    notes = list(records.notes)
    if records.targets is not None and has_extreme_outliers(np.sort(records.targets)):
        notes.append(
            f"Outliers in the label '{settings.label_column}' dominate the RMSE, and the training "
            f"where they are members. Correct them, or predict the label's logarithm."
        )
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and name not in records.rejected_columns:
            is_date = normalize_name(name) in date_keys
            find_markers = find_sentinel_dates if is_date else find_sentinels
            markers_by_column[name] = find_markers(values)
            if not markers_by_column[name] and name in records.features:
                notes += describe_outliers(name, values, matcher.is_exception(0))
    sentinels = {}
    for name, markers in markers_by_column.items():
        undeclared_markers = [marker for marker in markers if not matcher.is_exception(marker)]
        if undeclared_markers:
            sentinels[name] = undeclared_markers
    return replace(records, sentinels=sentinels, notes=tuple(notes))


def _find_identifier(
    sources: Sequence[ParsedSource],
    row_mask: BoolArray,
    records: Records,
    settings: DataSettings,
    group_column: str | None,
) -> RepeatedIdentifier | None:
    """Search the features, the dropped columns and the index for a repeated identifier."""
    excluded = (
        *(settings.label_column, settings.text_column, settings.subject, group_column),
        *settings.group_columns,
    )
    excluded_keys = {normalize_name(name) for name in excluded if name}
    excluded_keys.update(normalize_name(name) for source in sources for name in source.date_columns)
    excluded_keys.update(
        normalize_name(name)
        for name, values in records.features.items()
        if isinstance(values, np.ndarray) and np.any(values % 1 > 0)
    )
    tables = [
        {normalize_name(name): column for name, column in source.raw_table.columns.items()}
        for source in sources
    ]
    names_by_key = {
        normalize_name(name): name for source in sources[::-1] for name in source.raw_table.columns
    }
    columns = {}
    for key, name in names_by_key.items():
        if key not in excluded_keys:
            matcher = settings.get_missing_matcher(name)
            chunks = [
                matcher.mask_raw_values(table[key].filter(source.row_mask))
                if key in table
                else pa.nulls(len(source.label), pa.string())
                for source, table in zip(sources, tables, strict=True)
            ]
            if len({chunk.type for chunk in chunks}) > 1:
                chunks = [chunk.cast(pa.string()) for chunk in chunks]
            columns[name] = pa.concat_arrays(chunks).filter(row_mask)
    declared_keys = {*map(normalize_name, (*settings.numeric, *sources[0].declared_categorical))}
    sites = records.files or records.grouping
    return find_repeated_identifier(
        columns,
        sites.codes if isinstance(sites, Categories) else np.zeros_like(records.label.codes),
        records.subjects,
        across_sites=settings.subjects_within != "site",
        declared_features={
            name for name in records.features if normalize_name(name) in declared_keys
        },
    )


def _check_date_consistency(
    name: str, sources: Sequence[ParsedSource], chunks: list[FloatArray]
) -> None:
    """Reject dates mixed with serial numbers, whose different epoch would identify their site."""
    origins = {
        normalize_name(name) in map(normalize_name, source.date_columns): source.raw_table.origin
        for source, chunk in zip(sources, chunks, strict=True)
        if not np.isnan(chunk).all()
    }
    if len(origins) > 1:
        raise InputError(
            f"column '{name}' has dates in {origins[True]} and numbers in {origins[False]}; "
            f"save both as dates, or list it in data.drop"
        )


def _select_large_groups(groups: Categories, min_row_count: int, notes: list[str]) -> BoolArray:
    """Return the mask of rows in groups of `min_row_count` or more, appending to `notes`."""
    is_small = np.bincount(groups.codes) < min_row_count
    if is_small.all():
        raise InputError(
            f"subpopulations.min_rows: no group has {min_row_count} rows; use a lower value"
        )
    if is_small.any():
        notes.append(
            f"{is_small.sum()} groups with fewer than {min_row_count} rows are excluded "
            f"({is_small[groups.codes].sum()} rows in total)."
        )
    return np.asarray(~is_small[groups.codes])


def _align_features(sources: Sequence[ParsedSource]) -> dict[str, list[pa.Array | FloatArray]]:
    """Return each feature's chunk from every source, matched by normalized name."""
    tables = [
        {normalize_name(name): values for name, values in source.features.items()}
        for source in sources
    ]
    for source, table in zip(sources, tables, strict=True):
        if unmatched_names := sorted(table.keys() ^ tables[0].keys()):
            raise InputError(
                f"only one of {sources[0].raw_table.origin} and {source.raw_table.origin} has the "
                f"column {format_list(map(repr, unmatched_names))}; rename it, or list it in "
                f"data.drop"
            )
    return {name: [table[normalize_name(name)] for table in tables] for name in sources[0].features}


def _concatenate_images(sources: Sequence[ParsedSource], row_mask: BoolArray) -> FloatArray | None:
    chunks = [
        source.raw_table.images[source.row_mask]
        for source in sources
        if source.raw_table.images is not None
    ]
    shapes = {chunk.shape[1:] for chunk in chunks}
    if len(shapes) > 1:
        raise InputError(f"data.path: the files' images differ in shape: {format_list(shapes)}")
    return np.concatenate(chunks)[row_mask] if chunks else None
