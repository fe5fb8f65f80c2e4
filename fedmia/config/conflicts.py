"""Finds the settings that conflict across sections or cells, or that have no effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from fedmia.config.overrides import keys_overlap
from fedmia.config.scenario import Scenario
from fedmia.config.search_space import ACCOUNTED_KEYS
from fedmia.game.settings import GameSettings, SubpopulationSettings
from fedmia.game.split_registry import GROUP_COUNT_SPLIT_KINDS

if TYPE_CHECKING:
    from fedmia.config.cells import Cell

# Maps a key to a selector in the same section, and the selector's values that enable the key.
_CONDITIONAL_SETTINGS = {
    "subpopulations.values": ("kind", ["column"]),
    "subpopulations.min_rows": ("kind", ["column"]),
    "subpopulations.cuts": ("kind", ["column"]),
    "subpopulations.groups": ("kind", GROUP_COUNT_SPLIT_KINDS),
    "subpopulations.pairing": ("kind", ["kmeans"]),
    "model.channels": ("kind", ["cnn"]),
    "model.hidden": ("kind", ["mlp", "cnn", "pretrained"]),
    "model.name": ("kind", ["pretrained"]),
    "model.revision": ("kind", ["pretrained"]),
    "model.trainable": ("kind", ["pretrained"]),
    "model.max_tokens": ("kind", ["pretrained"]),
    "model.image_size": ("kind", ["pretrained"]),
    "model.lora_rank": ("trainable", ["lora"]),
    "model.lora_modules": ("trainable", ["lora"]),
    "model.args": ("kind", ["custom"]),
    "game.bias": ("kind", ["biased", "iid"]),
    "game.shift": ("kind", ["shifted", "iid"]),
    "game.member_weights": ("kind", ["shifted", "iid"]),
    "game.non_member_weights": ("kind", ["shifted", "iid"]),
    "federation.alpha": ("partition", ["dirichlet"]),
}


def find_sweep_conflicts(keys: Sequence[str]) -> Iterator[str]:
    """Yield an error for each of the sweep's `keys` that cannot be swept with the others."""
    if "game" in keys:  # The summary's `game` column holds the kind.
        yield 'sweep.game: sweep its keys one by one, as in "game.members"'
    for key in keys:
        if key.startswith(("tuning", "recommendation")):
            yield f"sweep.{key}: applies to the whole study, and cannot be swept"
    for first, second in combinations(keys, 2):
        if keys_overlap(first, second):
            yield f"sweep: {first} and {second} would overwrite each other"


def find_tuning_conflicts(
    keys: Sequence[str], compared_keys: set[str], cells: Sequence[Cell]
) -> Iterator[str]:
    """Yield an error for each tuned key that is unused, or that the study must not tune."""
    for key in keys:
        if any(keys_overlap(key, compared_key) for compared_key in compared_keys):
            yield f"tuning.{key}: the study also compares values of this key. Remove one list."
        elif cells and not any(
            key in item for cell in cells for item in cell.tuning_candidates[:1]
        ):
            yield f"tuning.{key}: no defense has this setting"
        elif key in ACCOUNTED_KEYS and any(
            dict(defense).get("noise_multiplier")
            for cell in cells
            for defense in cell.defense.defenses
        ):
            yield (
                f"tuning.{key}: changes ε at a fixed noise_multiplier, so utility alone would "
                f"select the weakest guarantee. Set epsilon instead."
            )
    for first, second in combinations(keys, 2):
        if keys_overlap(first, second):
            yield f"tuning: {first} and {second} would overwrite each other"


def count_group_clients(game: GameSettings, subpopulations: SubpopulationSettings) -> int | None:
    """Return the client count of the `group` partition, or None if only the data determines it."""
    if game.source_kind != "shifted":
        return 2 if game.kind == "biased" else game.member_group_count
    if game.member_weights is not None:
        return sum(weight > 0 for weight in game.member_weights.values())
    if subpopulations.kind != "column":
        return subpopulations.groups
    if subpopulations.values:
        return 2
    return len(subpopulations.cuts) + 1 if subpopulations.cuts else None


def find_section_conflicts(scenario: Scenario) -> Iterator[str]:
    """Yield an error for each conflict between the sections of one point of the sweep."""
    subpopulations = scenario.subpopulations
    federation = scenario.federation
    if subpopulations.kind == "column" and subpopulations.column is None:
        yield "subpopulations.column: is required when kind is column"
    if scenario.data.impute == "group" and subpopulations.column is None:
        yield "data.impute: imputing missing values by group requires subpopulations.column"
    group_clients = count_group_clients(scenario.game, subpopulations)
    if federation.partition == "group" and group_clients not in (None, federation.clients):
        is_shifted = scenario.game.source_kind == "shifted"
        yield (
            f"federation.clients: partition 'group' requires one client per member group, "
            f"expected {group_clients}, got {federation.clients}. "
            f"Remove federation.clients{'' if is_shifted else ' or change game.member_groups'}."
        )
    if (federation.clients_per_round or 0) > (federation.clients or 0):
        yield (
            f"federation.clients_per_round: must be at most "
            f"federation.clients={federation.clients}, got {federation.clients_per_round}"
        )
    for conflict in federation.strategy.find_conflicts(federation.round_size):
        yield f"federation.strategy: {conflict}"
    if federation.secure_aggregation and federation.strategy.needs_each_update:
        yield (
            f"federation.strategy: {federation.strategy.kind} reads each client's update, which "
            f"secure aggregation hides"
        )


def find_impossible_attacks(cells: Sequence[Cell]) -> Iterator[str]:
    """Yield an error if an attack can run in no cell, or a cell can run no attack.

    An attack that can run in only some cells is omitted from the others, with a warning.
    """
    possible_attacks = {attack for cell in cells for attack in cell.possible_attacks}
    for cell in cells:
        for attack, reason in cell.impossible_attacks.items():
            if attack not in possible_attacks or not cell.attacks:
                yield f"attacks: the {attack.observer} cannot run {attack.kind}: {reason}"


def find_unused_settings(scenario: Scenario, cells: Sequence[Cell]) -> Iterator[str]:
    """Yield an error for each setting that is swept, or set without its selector, and unused.

    The absence of an effect would otherwise look like a result.
    """
    for key, (selector, values) in _CONDITIONAL_SETTINGS.items():
        section, name = key.split(".")
        explicit_names = getattr(scenario, section).model_fields_set
        is_requested = key in (*scenario.sweep, *(scenario.tuning or ())) or (
            name in explicit_names and selector not in explicit_names
        )
        # A model's name without its kind would label the results of another model.
        is_requested |= key == "model.name" and bool(scenario.model.name)
        selector_values = {getattr(getattr(cell.scenario, section), selector) for cell in cells}
        if is_requested and selector_values and selector_values.isdisjoint(values):
            yield f"{key}: has no effect unless {section}.{selector} is {' or '.join(values)}"
