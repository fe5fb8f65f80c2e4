"""Expands a `[[defenses]]` entry into one defense per cell, and serializes it back."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter

from fedmia.defenses import Defense
from fedmia.defenses.combination import CompositeDefense

MAX_CELLS = 10_000


def _compute_product(options: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    cell_count = prod(map(len, options))
    if not 0 < cell_count <= MAX_CELLS:
        raise ValueError(f"its lists must expand to 1 to {MAX_CELLS:,} cells, got {cell_count:,}")
    return list(product(*options))


def _expand_defense(table: Any) -> list[Defense]:
    """Return one defense per element of the Cartesian product of `table`'s list values."""
    if not isinstance(table, dict):
        return [Defense.from_config(table)]
    if isinstance(table.get("kind"), list | tuple):
        raise ValueError(
            f"kind cannot be a list, got {table['kind']}. Write one [[defenses]] entry per kind."
        )
    options = [value if isinstance(value, list | tuple) else [value] for value in table.values()]
    return [
        Defense.from_config(dict(zip(table, values, strict=True)))
        for values in _compute_product(options)
    ]


# Validated under their key, so that an error is reported as `defenses.1.with.0.clip`.
_AdditionalDefenses = dict[str, list[Annotated[Any, PlainValidator(_expand_defense)]]]


def _expand_grid(grid: Any) -> tuple[CompositeDefense, ...]:
    if (
        isinstance(grid, tuple)
        and grid
        and all(isinstance(item, CompositeDefense) for item in grid)
    ):
        return grid
    additional_defenses = []
    if isinstance(grid, dict) and "with" in grid:
        additional_defenses = TypeAdapter(_AdditionalDefenses).validate_python(
            {"with": grid["with"]}
        )["with"]
        grid = {key: value for key, value in grid.items() if key != "with"}
    return tuple(
        map(CompositeDefense, _compute_product([_expand_defense(grid), *additional_defenses]))
    )


def _serialize_defenses(defenses: Sequence[Defense], info: SerializationInfo) -> dict[str, Any]:
    tables = [defense.model_dump(exclude_unset=info.exclude_unset) for defense in defenses]
    options = {key: list(dict.fromkeys(table[key] for table in tables)) for key in tables[0]}
    return {key: values if len(values) > 1 else values[0] for key, values in options.items()}


def _serialize_grid(grid: tuple[CompositeDefense, ...], info: SerializationInfo) -> dict[str, Any]:
    """Serialize `grid` as one entry, so that an index such as `defenses.1` stays valid."""
    defenses_by_index = zip(*(composite.defenses for composite in grid), strict=True)
    primary_defense, *additional_defenses = (
        _serialize_defenses(defenses, info) for defenses in defenses_by_index
    )
    return (
        {**primary_defense, "with": additional_defenses} if additional_defenses else primary_defense
    )


DefenseGrid = Annotated[
    tuple[CompositeDefense, ...], PlainValidator(_expand_grid), PlainSerializer(_serialize_grid)
]
