"""Expands a scenario's sweep and defenses into cells."""

import json
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import PurePath
from typing import Any

from fedmia.attacks import Attack
from fedmia.attacks.inversion import GradientInversion
from fedmia.attacks.learned import Combined
from fedmia.config.conflicts import (
    count_group_clients,
    find_impossible_attacks,
    find_section_conflicts,
    find_sweep_conflicts,
    find_tuning_conflicts,
    find_unused_settings,
)
from fedmia.config.defense_grid import MAX_CELLS
from fedmia.config.scenario import Scenario
from fedmia.config.search_space import (
    Candidate,
    create_candidates,
    find_tuning_errors,
    list_compared_keys,
    overlaps_swept_key,
)
from fedmia.core.errors import ErrorCollector, InputError
from fedmia.core.settings import map_strings
from fedmia.data.settings import DataSettings
from fedmia.defenses.combination import CompositeDefense
from fedmia.game.settings import Partition, SubpopulationSettings

_DEFAULT_CLIENT_COUNT = 4


@dataclass(frozen=True)
class Cell:
    """One defense at one point of the sweep."""

    number: int
    scenario: Scenario
    """The cell's scenario: no sweep, one defense, and all defaults resolved."""
    swept_settings: dict[str, Any]
    """The values that distinguish this cell from the others."""
    tuning_candidates: Sequence[Candidate] = ()
    """The combinations that tuning tries. Empty if the cell is not tuned."""
    tuned_settings: dict[str, Any] = field(default_factory=dict)
    """The values that tuning selected, which `scenario` contains."""
    tuning_trials: range | None = None
    """The trials of a tuning candidate, which has no attack."""

    @property
    def defense(self) -> CompositeDefense:
        """The defenses that this cell applies together."""
        return self.scenario.defenses[0][0]

    @property
    def attacks(self) -> list[Attack]:
        """The membership attacks that can run in this cell."""
        return [item for item in self.possible_attacks if not isinstance(item, GradientInversion)]

    @property
    def inversions(self) -> list[GradientInversion]:
        """The gradient inversions that can run in this cell."""
        return [item for item in self.possible_attacks if isinstance(item, GradientInversion)]

    @property
    def possible_attacks(self) -> list[Attack]:
        """The attacks of any kind that can run in this cell."""
        impossible_attacks = self.impossible_attacks
        return [attack for attack in self.scenario.attacks if attack not in impossible_attacks]

    @property
    def impossible_attacks(self) -> dict[Attack, str]:
        """The attacks that cannot run in this cell, with the reason for each."""
        reasons = {
            attack: attack.check_federation(self.scenario.federation)
            for attack in self.scenario.attacks
        }
        for attack in reasons:
            possible_attacks = (other for other, reason in reasons.items() if not reason)
            if isinstance(attack, Combined) and not any(
                map(attack.uses_scores_of, possible_attacks)
            ):
                reasons[attack] = "there is no other attack to combine"
        return {attack: reason for attack, reason in reasons.items() if reason}

    @property
    def partition(self) -> Partition:
        """How the members are assigned to clients."""
        federation = self.scenario.federation
        return Partition(federation.partition, federation.clients or 0, federation.alpha)

    @property
    def trials(self) -> range:
        """The trial numbers, which are negative for warm-up trials."""
        return self.tuning_trials or range(-(self.scenario.warmup or 1), self.scenario.trials)

    @property
    def population_key(self) -> tuple[DataSettings, SubpopulationSettings, int]:
        """The arguments of `build_population`, which are equal for cells with the same groups."""
        scenario = self.scenario
        data = scenario.data.model_copy(update={"scaling": "minmax"})
        is_seeded = scenario.subpopulations.kind not in ("column", "random")
        return data, scenario.subpopulations, scenario.seed if is_seeded else 0

    @property
    def split_key(self) -> Hashable:
        """A key that is equal for cells whose counted trials have the same splits."""
        scenario = self.scenario
        return self.population_key, scenario.game, self.partition, scenario.seed, scenario.trials

    def with_tuned_settings(self, settings: Mapping[str, Any]) -> "Cell":
        """Return a copy whose scenario has the values `settings`, by dotted key.

        Raises:
            InputError: A key or value is invalid, or conflicts with another setting.
        """
        try:
            scenario = self.scenario.replace(settings)
            [[defense]] = scenario.defenses
            if errors := [
                *find_section_conflicts(scenario),
                *defense.find_conflicts(scenario.federation),
            ]:
                raise InputError(*errors)
        except InputError as error:
            raise InputError(*(f"tuning: {message}" for message in error.errors)) from None
        # Two defenses may start from different values of a setting, which tuning has replaced.
        swept_settings = {
            swept_key: value
            for swept_key, value in self.swept_settings.items()
            if not any(overlaps_swept_key(key, swept_key) for key in settings)
        }
        return replace(
            self,
            scenario=scenario,
            swept_settings=swept_settings,
            tuned_settings=convert_to_columns(settings),
        )

    @property
    def name(self) -> str:
        """The cell's number, defense and swept settings, for messages."""
        labels = [
            self.defense.name,
            *(f"{key}={value}" for key, value in self.swept_settings.items()),
        ]
        return f"cell {self.number} ({', '.join(labels)})"


def expand_cells(scenario: Scenario) -> list[Cell]:
    """Return one cell per sweep point and defense.

    Raises:
        InputError: There are too many cells, or settings conflict. It lists all conflicts.
    """
    cell_count = prod(map(len, scenario.sweep.values())) * sum(map(len, scenario.defenses))
    if cell_count > MAX_CELLS:
        raise InputError(
            f"sweep: {cell_count:,} cells are over the limit of {MAX_CELLS:,}. Sweep fewer values."
        )
    if tuning_errors := list(find_tuning_errors(scenario.tuning or {}, cell_count)):
        raise InputError(*tuning_errors)
    errors = ErrorCollector()
    errors.add(*find_sweep_conflicts(list(scenario.sweep)))
    cells: list[Cell] = []
    compared_keys: set[str] = set()
    labels = product(*map(_format_value_labels, scenario.sweep.values()))
    for values, value_labels in zip(product(*scenario.sweep.values()), labels, strict=True):
        overrides = dict(zip(scenario.sweep, values, strict=True))
        with errors.collect_errors():
            sweep_scenario = _resolve_defaults(scenario.replace({"sweep": {}, **overrides}))
            errors.add(*find_section_conflicts(sweep_scenario))
            defenses = [defense for grid in sweep_scenario.defenses for defense in grid]
            for defense in defenses:
                errors.add(*defense.find_conflicts(sweep_scenario.federation))
                swept_settings = {
                    **_get_swept_defense_settings(defense, defenses),
                    **dict(zip(overrides, value_labels, strict=True)),
                }
                cell_keys = set(overrides)
                if scenario.tuning is not None:
                    cell_keys |= list_compared_keys(defense, defenses)
                compared_keys |= cell_keys
                cell_scenario = sweep_scenario.model_copy(
                    update={
                        "defenses": ((defense,),),
                        "federation": defense.adapt_federation(sweep_scenario.federation),
                        "tuning": None,
                    }
                )
                cells.append(
                    Cell(
                        len(cells),
                        cell_scenario,
                        convert_to_columns(swept_settings),
                        create_candidates(sweep_scenario, defense, cell_keys),
                    )
                )
    errors.add(*find_unused_settings(scenario, cells), *find_impossible_attacks(cells))
    errors.add(*find_tuning_conflicts(list(scenario.tuning or {}), compared_keys, cells))
    errors.raise_if_errors()
    return cells


def _format_value_labels(values: list[Any]) -> list[Any]:
    """Return a sweep's values as the results show them: absolute paths lose their common prefix."""
    strings: list[str] = []
    map_strings(strings.append, values)
    directories = [PurePath(text).parent for text in strings if PurePath(text).is_absolute()]
    prefix = os.path.join(os.path.commonpath(directories), "") if directories else ""  # noqa: PTH118
    return list(map_strings(lambda text: text.removeprefix(prefix), values))


def _resolve_defaults(scenario: Scenario) -> Scenario:
    """Resolve the defaults that depend on another section."""
    subpopulations = scenario.subpopulations
    federation = scenario.federation
    group_columns = scenario.data.group_columns if subpopulations.kind in (None, "column") else ()
    column = subpopulations.column or next(iter(group_columns), None)
    kind = subpopulations.kind or ("column" if column else "kmeans")
    is_group_partition = federation.partition == "group"
    subpopulations = subpopulations.model_copy(update={"kind": kind, "column": column})
    group_clients = count_group_clients(scenario.game, subpopulations)
    clients = federation.clients or (is_group_partition and group_clients) or _DEFAULT_CLIENT_COUNT
    training = scenario.training
    if federation.strategy.kind == "scaffold" and "optimizer" not in training.model_fields_set:
        training = scenario.replace({"training.optimizer": "sgd"}).training
    attacks = (*scenario.attacks, *(_create_combined_attacks(scenario) if scenario.combine else ()))
    if all(isinstance(attack, GradientInversion) for attack in attacks):
        attacks = (Attack.from_config("loss"), *attacks)  # Every cell needs a row in the summary.
    return scenario.model_copy(
        update={
            "attacks": attacks,
            "warmup": scenario.warmup or max(attack.warmup for attack in attacks),
            "subpopulations": subpopulations,
            "training": training,
            "federation": federation.model_copy(update={"clients": clients}),
        }
    )


def _create_combined_attacks(scenario: Scenario) -> Iterator[Attack]:
    attacks = scenario.attacks
    for observer in dict.fromkeys(attack.observer for attack in attacks):
        combined = Combined(observer=observer)
        input_observers = [attack.observer for attack in attacks if combined.uses_scores_of(attack)]
        if len(input_observers) > 1 and observer in input_observers and combined not in attacks:
            yield combined


def _get_swept_defense_settings(
    defense: CompositeDefense, defenses: Sequence[CompositeDefense]
) -> dict[str, Any]:
    """Return the settings in which `defense` differs from the `defenses` with the same name."""
    comparable_defenses = [other for other in defenses if other.name == defense.name]
    swept_settings = {}
    for index, component in enumerate(defense.defenses):
        prefix = f"defense.{component.kind}" if index else "defense"
        for name, value in component:
            other_values = [getattr(other.defenses[index], name) for other in comparable_defenses]
            if value is not None and any(other != value for other in other_values):
                swept_settings[f"{prefix}.{name}"] = _format_value_labels([value, *other_values])[0]
    return swept_settings


def convert_to_columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each value of `settings` to a number or a string, for a result table."""
    return {key: _convert_to_scalar(value) for key, value in settings.items()}


def _convert_to_scalar(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, int | float) else str(value)
