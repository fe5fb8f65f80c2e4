"""Reads the scores of externally trained models, and assigns each row its role."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.stats import chi2_contingency

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.errors import InputError, format_list
from fedmia.core.settings import convert_validation_errors
from fedmia.data.parsing.columns import Categories, get_category_key
from fedmia.data.parsing.identifiers import MAX_CATEGORIES
from fedmia.data.raw_table import normalize_name
from fedmia.data.readers.frames import Frame
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.data.sources import read_raw_tables
from fedmia.game.split import MembershipSplit, Role, compute_record_weights

_IS_MEMBER = {
    **dict.fromkeys(map(get_category_key, ("1", "true", "yes", "member", "in")), True),
    **dict.fromkeys(
        map(get_category_key, ("0", "false", "no", "non-member", "nonmember", "out")), False
    ),
}
_COLUMN_NAMES = ("score", "member", "trial", "record")
_SIGNIFICANCE_LEVEL = 1e-3
_CORRELATION_Z_THRESHOLD = 4.5  # Not reached by chance even among thousands of trials.


class _PooledSplit(MembershipSplit):
    """A split whose outsiders are all non-members, in the file's own proportions."""

    @property
    def comparisons(self) -> dict[str, FloatArray]:
        """Also "held_out", the same rows reweighted by group, if each member's group has one."""
        member_weights = self.get_role_weights(Role.MEMBER)
        non_member_weights = self.get_role_weights(Role.OUTSIDER)
        if not (member_weights.any() and non_member_weights.any()):
            return {}
        member_totals = np.bincount(self.groups, member_weights)
        non_member_totals = np.bincount(self.groups, non_member_weights)
        if member_totals[non_member_totals == 0].any():
            return {"outsiders": non_member_weights}
        ratios = member_totals / np.where(non_member_totals, non_member_totals, 1)
        held_out_weights = non_member_weights * ratios[self.groups]
        return {"held_out": held_out_weights, "outsiders": non_member_weights}


@dataclass(frozen=True)
class ScoredModel:
    """The rows of one trial in a score file. Every array has one entry per row."""

    scores: FloatArray
    member_mask: BoolArray
    group_ids: IntArray
    record_ids: IntArray | None
    """In ascending order, or `None` if the file has no `record` column."""
    pools_non_members: bool = False
    """Whether `create_split` makes every non-member an outsider, as the shifted game does."""

    def shares_split_with(self, other: "ScoredModel") -> bool:
        """Return whether both trials have the same records and the same members."""
        if not np.array_equal(self.member_mask, other.member_mask):
            return False
        if self.record_ids is not None and other.record_ids is not None:
            return np.array_equal(self.record_ids, other.record_ids)
        # Independent splits can have equal masks too, but their scores are then uncorrelated.
        strata = 2 * self.group_ids + self.member_mask
        model_ranks = [pd.Series(model.scores).rank() for model in (self, other)]
        residuals, other_residuals = (
            ranks - ranks.groupby(strata).transform("mean") for ranks in model_ranks
        )
        standard_error = math.sqrt(residuals**2 @ other_residuals**2)
        return bool(residuals @ other_residuals > _CORRELATION_Z_THRESHOLD * standard_error)

    @property
    def held_out_mask(self) -> BoolArray:
        """The non-members whose group has members."""
        return ~self.member_mask & np.isin(self.group_ids, self.group_ids[self.member_mask])

    @property
    def unmatched_member_count(self) -> int:
        """The members in groups without held-out rows, or 0 if no group has held-out rows."""
        is_matched = np.isin(self.group_ids, self.group_ids[self.held_out_mask])
        return int(np.sum(self.member_mask & ~is_matched)) if is_matched.any() else 0

    def compute_group_weights(self) -> tuple[FloatArray, FloatArray]:
        """Return the (groups,) shares of the members and of the non-members."""
        member_counts = np.bincount(self.group_ids, self.member_mask)
        non_member_counts = np.bincount(self.group_ids, ~self.member_mask)
        return member_counts / member_counts.sum(), non_member_counts / non_member_counts.sum()

    def drop_held_out_rows(self) -> "ScoredModel":
        """Return a copy that has only the members and the outsiders."""
        row_mask = ~self.held_out_mask
        return ScoredModel(
            self.scores[row_mask],
            self.member_mask[row_mask],
            self.group_ids[row_mask],
            None if self.record_ids is None else self.record_ids[row_mask],
        )

    def create_split(self, row_mask: BoolArray | slice = slice(None)) -> MembershipSplit:
        """Return the roles and weights of the rows in `row_mask`.

        A non-member is held out if its group has members, and is otherwise an outsider.
        """
        held_out_mask = self.held_out_mask & (not self.pools_non_members)
        roles = np.select(
            [self.member_mask, held_out_mask], [Role.MEMBER, Role.HELD_OUT], Role.OUTSIDER
        )[row_mask]
        group_ids = self.group_ids[row_mask]
        weights = compute_record_weights(roles, group_ids, group_ids, counted_groups=None)
        split_class = _PooledSplit if self.pools_non_members else MembershipSplit
        return split_class(roles, group_ids, group_ids, weights, 0)


def has_correlated_membership(models: Sequence[ScoredModel]) -> bool:
    """Return whether a trial's membership correlates with the earlier trials' within groups.

    Trials without `record_ids` are ignored.
    """
    identified_models = [
        (model, model.record_ids) for model in models if model.record_ids is not None
    ]
    record_count = max((record_ids.max() + 1 for _, record_ids in identified_models), default=0)
    residual_sums = np.zeros(record_count)
    for model, record_ids in identified_models:
        member_rates = pd.Series(model.member_mask).groupby(model.group_ids).transform("mean")
        residuals: FloatArray = model.member_mask - member_rates.to_numpy()
        products = residuals * residual_sums[record_ids]
        if products.sum() > _CORRELATION_Z_THRESHOLD * np.linalg.norm(products):
            return True
        residual_sums[record_ids] += residuals
    return False


def _predicts_membership(values: pa.Array, member_mask: BoolArray, trial_ids: IntArray) -> bool:
    """Return whether `values` are categories that depend on membership in at least one trial."""
    codes = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
    category_count = codes.max() + 1
    if category_count > min(MAX_CATEGORIES, len(codes) / 5):
        return False
    trial_count = trial_ids.max() + 1
    counts = np.zeros((trial_count, 2, category_count))
    np.add.at(counts, (trial_ids, member_mask.astype(int), codes), 1)
    return any(
        chi2_contingency(table[:, table.any(axis=0)]).pvalue < _SIGNIFICANCE_LEVEL / trial_count
        for table in counts
        if table.any(axis=1).all()
    )


def read_scores(
    source: str | Path | pd.DataFrame, data_options: dict[str, Any], group_column: str | None = None
) -> tuple[list[ScoredModel], list[str]]:
    """Read and validate a score table.

    Args:
        source: A path or a frame with the columns `score` and `member`, and optionally `group`,
            `trial` and `record`.
        data_options: Keys of a scenario's `[data]` section.
        group_column: The column of subpopulations, if it is not named `group`.

    Returns:
        One `ScoredModel` per trial, and the notes for the user.

    Raises:
        InputError: If a column is missing or invalid, or an ignored one predicts membership.
    """
    location = {"frame": source} if isinstance(source, pd.DataFrame) else {"path": source}
    with convert_validation_errors():
        settings = DataSettings.model_validate({**data_options, **location, "label": "member"})
    raw_table, *_ = read_raw_tables(settings)
    columns = {
        normalize_name(name): values
        for name, values in raw_table.columns.items()
        if normalize_name(name) in _COLUMN_NAMES
    }
    group_key = normalize_name(group_column or "group")
    if group_column:
        if group_key in _COLUMN_NAMES:
            raise InputError(f"--group: '{group_column}' cannot also be the column of groups")
        raw_table.resolve_column_name(group_column, "--group")
    has_group = raw_table.has_column(group_key)
    if has_group:
        columns[group_key] = raw_table.columns[raw_table.resolve_column_name(group_key, "--group")]
    dropped_names = [
        normalize_name(raw_table.resolve_column_name(name, "data.drop")) for name in settings.drop
    ]
    known_names = {*columns, *dropped_names}
    ignored_names = [name for name in raw_table.columns if normalize_name(name) not in known_names]
    raw_table.resolve_column_name("score", "score")
    overrides: dict[str, Any] = {
        "path": None,
        "frame": Frame(replace(raw_table, columns=columns)),
        "numeric": ("score",),
        "drop": (),
        "subject": "record" if "record" in columns else None,
        "categorical": ("trial",) if "trial" in columns else (),
    }
    records = load_records(
        settings.model_copy(update=overrides),
        group_column=group_key if has_group else None,
        allow_rejected_columns=True,
    )
    scores = records.features["score"]
    if isinstance(scores, Categories):
        raise InputError(f"{raw_table.origin}: the column 'score' must hold numbers")
    trials = cast(Categories | None, records.features.get("trial"))
    trial_ids = np.zeros(len(scores), dtype=int) if trials is None else trials.codes
    missing_mask = np.isnan(scores) | (trial_ids < 0)
    if missing_mask.any():
        raise InputError(
            f"{raw_table.origin}: no score or no trial in row "
            f"{format_list(records.row_numbers[missing_mask], limit=5)}"
        )
    member_mask = _parse_membership(records.label, raw_table.origin)
    grouping = records.grouping
    group_ids = grouping.codes if isinstance(grouping, Categories) else np.zeros_like(trial_ids)
    notes = [*records.notes]
    notes += [
        f"Warning: column '{name}' has {format_list(markers)}, like a missing-value code. "
        f"It is read as a value."
        for name, markers in records.sentinels.items()
    ]
    if ignored_names:
        notes.append(f"These columns are ignored: {format_list(map(repr, ignored_names))}.")
    if grouping is None:
        row_indices = np.searchsorted(raw_table.row_numbers, records.row_numbers)
        for name in ignored_names:
            values = raw_table.columns[name].take(row_indices)
            if _predicts_membership(values, member_mask, trial_ids):
                raise InputError(
                    f"{raw_table.origin}: members and non-members differ in column '{name}', which "
                    f"would be ignored; pass --group {shlex.quote(name)} if it names "
                    f"subpopulations such as hospitals, or list it in data.drop if it is derived "
                    f"from membership or from the model"
                )
        notes.append(
            "With no 'group' column, members and non-members are taken to be from one population."
        )
    record_ids = records.subjects
    order = np.lexsort((trial_ids,) if record_ids is None else (record_ids, trial_ids))
    models = [
        ScoredModel(
            scores[indices],
            member_mask[indices],
            group_ids[indices],
            None if record_ids is None else record_ids[indices],
        )
        for indices in np.split(order, np.cumsum(np.bincount(trial_ids))[:-1])
    ]
    return models, notes


def _parse_membership(column: Categories, origin: str) -> BoolArray:
    invalid_values = [name for name in column.names if get_category_key(name) not in _IS_MEMBER]
    if invalid_values:
        raise InputError(
            f"{origin}: 'member' must be 1 or 0, yes or no, true or false, "
            f"not {format_list(invalid_values)}"
        )
    is_member_by_code = np.array([_IS_MEMBER[get_category_key(name)] for name in column.names])
    return is_member_by_code[column.codes]
