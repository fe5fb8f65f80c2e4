"""User-defined values of `subpopulations.kind`: rules that assign rows to subpopulations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.core.errors import InputError, format_list
from fedmia.core.user_code import describe_exception

if TYPE_CHECKING:
    from fedmia.data.table import Table

BUILTIN_SPLIT_KINDS = ("column", "kmeans", "random")

# `build_population` implements the kinds that map to None.
_SPLIT_FUNCTIONS: dict[str, Callable[[Table, int, np.random.Generator], IntArray] | None] = {
    "kmeans": None,
    "random": None,
}

GROUP_COUNT_SPLIT_KINDS = _SPLIT_FUNCTIONS.keys()
"""The kinds that use `subpopulations.groups`. This view includes later registrations."""


def register_split(
    kind: str, assign_groups: Callable[[Table, int, np.random.Generator], IntArray]
) -> None:
    """Add a rule that assigns rows to subpopulations, selected by `subpopulations.kind`.

    Call this before creating the scenario. The groups are named "0", "1", ... and are the same in
    every trial. Registering a user-defined `kind` again replaces its function.

    Example:
        ```python
        def assign_quantiles(table, group_count, rng):
            ranks = table.features[:, 0].argsort(kind="stable").argsort()
            return ranks * group_count // len(table)


        register_split("quantile", assign_quantiles)
        subpopulations = {"kind": "quantile", "groups": 3}
        ```

    Args:
        kind: The new value of `subpopulations.kind`.
        assign_groups: Called as `assign_groups(table, group_count, rng)` when a study is planned.
            `table` is the encoded table, with read-only (rows, features) `features` and (rows,)
            `labels`, and with `feature_names` and `classes`. `group_count` is
            `subpopulations.groups`. `rng` is seeded from the scenario's `seed`. It returns a
            (rows,) integer array that contains every index from 0 to `group_count - 1`.

    Raises:
        InputError: If `kind` is built in or is not a non-empty string, or if `assign_groups` is
            not callable.
    """
    if not isinstance(kind, str) or not kind:
        raise InputError(f"register_split: kind must be a non-empty string, got {kind!r}")
    if kind in BUILTIN_SPLIT_KINDS:
        raise InputError(
            f"register_split: kind '{kind}' is built in and cannot be replaced; use another name"
        )
    if not callable(assign_groups):
        raise InputError(
            f"register_split: assign_groups must be a function of (table, group_count, rng), "
            f"got {type(assign_groups).__name__}"
        )
    _SPLIT_FUNCTIONS[kind] = assign_groups


def list_split_kinds() -> list[str]:
    """Return every valid `subpopulations.kind`, the built-in ones first."""
    return list(dict.fromkeys([*BUILTIN_SPLIT_KINDS, *_SPLIT_FUNCTIONS]))


def run_registered_split(
    kind: str, table: Table, group_count: int, rng: np.random.Generator
) -> IntArray:
    """Call the function registered as `kind`, and return its validated (rows,) group indices.

    Raises:
        InputError: If `kind` is not registered, or its function raises or returns invalid indices.
    """
    prefix = f"subpopulations.kind: split '{kind}'"
    assign_groups = _SPLIT_FUNCTIONS.get(kind)
    if assign_groups is None:
        raise InputError(f"{prefix} is not registered in this process; call register_split first")
    try:
        result = assign_groups(_create_read_only_view(table), group_count, rng)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"{prefix} raised {describe_exception(error)}") from None
    try:
        return _validate_groups(result, len(table), group_count)
    except ValueError as error:
        raise InputError(f"{prefix} {error}") from None


def _create_read_only_view(table: Table) -> Table:
    # An in-place operation, such as a shuffle, would otherwise change the training data.
    views = {}
    for name, value in vars(table).items():
        if isinstance(value, np.ndarray):
            views[name] = value.view()
            views[name].flags.writeable = False
    return replace(table, **views)  # type: ignore[arg-type]


def _validate_groups(result: object, row_count: int, group_count: int) -> IntArray:
    expectation = f"must return one group index per row, an array of shape ({row_count},)"
    try:
        groups = np.asarray(result)
    except (ValueError, TypeError, RuntimeError):
        raise ValueError(
            f"{expectation}, got a {type(result).__name__} that cannot be converted to an array"
        ) from None
    if groups.shape != (row_count,):
        actual = f"shape {groups.shape}" if groups.ndim else type(result).__name__
        raise ValueError(f"{expectation}, got {actual}")
    if groups.dtype.kind not in "iu":
        raise ValueError(
            f"must return integers, got dtype {groups.dtype}; convert them with .astype(int)"
        )
    invalid_indices = np.unique(groups[(groups < 0) | (groups >= group_count)])
    if len(invalid_indices):
        raise ValueError(
            f"must return indices from 0 to {group_count - 1} with subpopulations.groups="
            f"{group_count}, got {format_list(invalid_indices, limit=5)}"
        )
    groups = groups.astype(np.int64)
    empty_groups = np.flatnonzero(np.bincount(groups, minlength=group_count) == 0)
    if len(empty_groups):
        raise ValueError(
            f"assigned no rows to group {format_list(empty_groups, limit=5)} with "
            f"subpopulations.groups={group_count}; use every index, or decrease "
            f"subpopulations.groups"
        )
    return groups
