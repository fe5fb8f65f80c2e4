"""A population: a table whose rows each belong to one group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import cast

import numpy as np
import pandas as pd

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError, format_suggestion
from fedmia.core.randomness import StreamId, create_rng
from fedmia.data.dependence import describe_duplicates
from fedmia.data.parsing.columns import Categories, get_category_key
from fedmia.data.records import Column, Records, load_records
from fedmia.data.settings import DataSettings
from fedmia.data.subjects import resolve_subject_ids
from fedmia.data.table import Table, encode_table
from fedmia.game.arrays import make_read_only
from fedmia.game.settings import SubpopulationSettings
from fedmia.game.split_registry import BUILTIN_SPLIT_KINDS, run_registered_split


@dataclass(frozen=True)
class Population:
    """An encoded table and the subpopulation of each row."""

    table: Table
    group_names: tuple[str, ...]
    groups: IntArray
    """The (rows,) indices into `group_names`."""
    reshuffled: bool = False
    """Whether `groups` is permuted in each trial."""
    subjects: IntArray | None = None
    """The (rows,) subject IDs, if any subject has several rows. A subject is in one group."""

    def aggregate_by_subject(self) -> "Population":
        """Return a population with the first row of each subject, and no features."""
        row_indices = np.unique(cast(IntArray, self.subjects), return_index=True)[1]
        table = replace(
            self.table,
            features=self.table.features[row_indices, :0],
            labels=self.table.labels[row_indices],
        )
        return Population(table, self.group_names, self.groups[row_indices], self.reshuffled)

    def get_trial_groups(self, seed: int, trial: int) -> IntArray:
        """Return the (rows,) group indices in `trial`."""
        if self.reshuffled:
            return create_rng(seed, StreamId.RANDOM_GROUPS, trial).permutation(self.groups)
        return self.groups

    @cached_property
    def group_sizes(self) -> IntArray:
        """The (groups,) row counts."""
        return make_read_only(np.bincount(self.groups))


def build_population(data: DataSettings, settings: SubpopulationSettings, seed: int) -> Population:
    """Load and encode the data under "minmax" scaling, and assign each row to a subpopulation.

    Args:
        data: The `[data]` section.
        settings: The `[subpopulations]` section.
        seed: The seed of k-means and of registered splits.

    Raises:
        InputError: If the data is invalid or cannot be grouped as requested.
    """
    default_min_rows = 1
    if data.dataset_spec and settings.kind == "column" and not settings.values:
        default_min_rows = data.dataset_spec.min_group_rows
    records = load_records(
        data,
        group_column=settings.column,
        numeric_groups=bool(settings.cuts),
        min_group_rows=settings.min_rows or default_min_rows,
    )
    records = replace(records, notes=(*records.notes, *_check_independence(records, data)))
    column_groups = None
    if records.grouping is not None:
        column_groups = _group_by_column(records.grouping, settings)
    imputation_group_ids = column_groups.codes if column_groups and data.impute == "group" else None
    table = encode_table(records, imputation_group_ids=imputation_group_ids)
    population = _assign_groups(table, column_groups, settings, seed)
    if records.subjects is None:
        return population
    sites = records.grouping if isinstance(records.grouping, Categories) else None
    subject_ids = resolve_subject_ids(
        records.subjects, records.files or sites, data.subjects_within
    )
    if subject_ids.max() + 1 == len(subject_ids):
        return population
    return _attach_subjects(population, subject_ids)


def _check_independence(records: Records, data: DataSettings) -> list[str]:
    """Reject a repeated identifier that is not the subject, and return notes on dependent rows."""
    notes = []
    if identifier := records.repeated_identifier:
        if not data.independent_rows:
            site_remedy = (
                ""
                if identifier.repeats_within_site
                else ', or data.subjects_within = "site" if each site numbers subjects separately'
            )
            raise InputError(
                f"data.subject: {identifier.format_summary()}. Treating one subject's rows as "
                f'independent understates the advantage; set data.subject = "{identifier.name}"'
                f"{site_remedy}, or data.independent_rows = true if the rows are different subjects"
            )
        notes.append(
            f"The rows count as independent by data.independent_rows, although "
            f"{identifier.format_summary()}."
        )
    columns = [
        column.codes if isinstance(column, Categories) else column
        for column in (records.label, *records.features.values())
    ]
    if records.targets is not None:
        columns[0] = records.targets
    if records.texts is not None:
        columns.append(pd.factorize(np.array(records.texts, dtype=object))[0])
    return notes + describe_duplicates(columns, records.images, records.subjects)


def _attach_subjects(population: Population, subject_ids: IntArray) -> Population:
    """Set `subjects`, and move all rows of a subject to the group that has most of them."""
    group_count = len(population.group_names)
    if population.reshuffled:
        return replace(population, groups=subject_ids % group_count, subjects=subject_ids)
    # A code identifies a (subject, group) pair.
    codes, row_counts = np.unique(subject_ids * group_count + population.groups, return_counts=True)
    sorted_codes = codes[np.argsort(-row_counts, kind="stable")]
    majority_codes = sorted_codes[np.unique(sorted_codes // group_count, return_index=True)[1]]
    groups = (majority_codes % group_count)[subject_ids]
    table = population.table
    if moved_count := np.count_nonzero(groups != population.groups):
        note = f"{moved_count} rows are moved to the group that has most rows of their subject."
        table = replace(table, notes=(*table.notes, note))
    non_empty_groups, groups = np.unique(groups, return_inverse=True)
    group_names = tuple(population.group_names[group] for group in non_empty_groups)
    return Population(table, group_names, groups, subjects=subject_ids)


def _assign_groups(
    table: Table, column_groups: Categories | None, settings: SubpopulationSettings, seed: int
) -> Population:
    if column_groups and settings.kind == "column":
        return Population(table, column_groups.names, column_groups.codes)
    group_count = settings.groups
    if group_count > len(table):
        raise InputError(
            f"subpopulations.groups: must be at most the row count {len(table)}, got {group_count}"
        )
    group_names = tuple(map(str, range(group_count)))
    if settings.kind == "random":
        return Population(table, group_names, np.arange(len(table)) % group_count, reshuffled=True)
    # A population has one kind, so k-means and the registered splits can share a stream.
    rng = create_rng(seed, StreamId.KMEANS)
    if settings.kind and settings.kind not in BUILTIN_SPLIT_KINDS:
        groups = run_registered_split(settings.kind, table, group_count, rng)
        return Population(table, group_names, groups)
    from fedmia.game import kmeans  # scikit-learn takes a second to import.

    if settings.pairing == "joint":
        groups = kmeans.assign_joint_kmeans_groups(table, group_count, rng)
    else:
        opposed = settings.pairing == "opposed"
        groups = kmeans.assign_kmeans_groups(table, group_count, opposed=opposed, rng=rng)
    return Population(table, group_names, groups)


def find_names(requested_names: Sequence[str], known_names: Sequence[str], key: str) -> IntArray:
    """Return the index in `known_names` of each of `requested_names`.

    Args:
        requested_names: The user's names, matched by `get_category_key` unless that is ambiguous.
        known_names: The valid names.
        key: The scenario key to name in error messages.

    Raises:
        InputError: If a requested name is unknown or repeated.
    """
    indices_by_key = defaultdict(list)
    for index, name in enumerate(known_names):
        indices_by_key[get_category_key(name)].append(index)
    # Distinct codes such as 042 and 42 share a key, and only their exact spelling selects one.
    index_by_name = {name: index for index, name in enumerate(known_names)}
    for name in requested_names:
        matching_indices = indices_by_key[get_category_key(name)]
        if len(matching_indices) == 1:
            index_by_name[name] = matching_indices[0]
    errors = [
        f"{key}: unknown name '{name}'; {format_suggestion(name, known_names)}"
        for name in requested_names
        if name not in index_by_name
    ]
    if errors:
        raise InputError(*errors)
    indices = [index_by_name[name] for name in requested_names]
    if len(set(indices)) < len(indices):
        repeated_name = known_names[max(indices, key=indices.count)]
        raise InputError(f"{key}: '{repeated_name}' is listed twice; list each name once")
    return np.array(indices)


def _group_by_column(column: Column, settings: SubpopulationSettings) -> Categories:
    if not isinstance(column, Categories):
        groups = _bin_values(column, settings.cuts)
        key = "subpopulations.cuts"
    elif settings.cuts:
        raise InputError(
            f"subpopulations.cuts: column '{settings.column}' is not numeric; select categories "
            f"with subpopulations.values"
        )
    elif settings.values:
        key = "subpopulations.values"
        selected_codes = find_names(settings.values, column.names, key)
        codes = np.where(np.isin(column.codes, selected_codes), 0, 1)
        groups = Categories(("selected", "rest"), codes)
    else:
        return column
    group_sizes = np.bincount(groups.codes, minlength=len(groups.names))
    if not group_sizes.all():
        raise InputError(
            f"{key}: group '{groups.names[group_sizes.argmin()]}' has no rows; change {key}"
        )
    return groups


def _bin_values(values: FloatArray, cuts: Sequence[float]) -> Categories:
    edges = [f"{cut:.15g}" for cut in cuts]
    interval_names = (f"{low} to {high}" for low, high in pairwise(edges))
    names = (f"below {edges[0]}", *interval_names, f"from {edges[-1]}")
    return Categories(names, np.searchsorted(cuts, values, side="right"))
