"""Collects the per-trial outcomes of the cells that share their splits and so can be compared."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from fedmia.config.recommendation_settings import RecommendationSettings
from fedmia.core.arrays import FloatArray
from fedmia.defenses import Defense
from fedmia.evaluation.cell_evaluator import CellTables
from fedmia.evaluation.strongest_attack import (
    StrongestAttack,
    Threat,
    collect_trials,
    select_strongest_attacks,
)
from fedmia.evaluation.summary import get_cell_columns
from fedmia.metrics.utility import UTILITY_METRICS, UtilityMetric, list_measured_metrics
from fedmia.planning.plan import CellPlan
from fedmia.privacy.observers import Observer

Row = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    """A finished cell."""

    columns: Row
    """`get_cell_columns` of the cell."""
    label: str
    """The defense, with the settings that distinguish the cell from the others of its set."""
    model_learned: bool | None
    has_alarm: bool
    """Whether any cell of the study raised an alarm with one of this cell's mechanisms."""
    utilities: Mapping[UtilityMetric, FloatArray]
    """(trials,) values of each measured metric."""
    attacks: Mapping[Threat, StrongestAttack]

    @property
    def cell(self) -> int:
        """The cell number."""
        return int(self.columns["cell"])

    @property
    def is_defended(self) -> bool:
        """Whether the cell has a defense."""
        return bool(self.columns["defense"] != "none")


@dataclass(frozen=True)
class ArmSet:
    """The arms that have the same splits, in the order of their cells."""

    arms: Sequence[Arm]
    columns: Row
    """The cell columns that all arms share, such as `game`."""
    metric: UtilityMetric
    """The utility that `limits` refers to."""
    limits: RecommendationSettings

    @property
    def threats(self) -> list[Threat]:
        """The threats for which any arm has an attack."""
        return list(dict.fromkeys(threat for arm in self.arms for threat in arm.attacks))


def create_arm_sets(
    plan: Sequence[CellPlan], cells: Mapping[int, CellTables], alarm_cells: Collection[int]
) -> list[ArmSet]:
    """Group the finished `cells` by their splits. `alarm_cells` leak more than they claim."""
    # Noise may be too large for an alarm at one ε, but a faulty mechanism is faulty at all.
    refuted = {mechanism for number in alarm_cells for mechanism in _list_mechanisms(plan[number])}
    alarm_cells = {number for number in cells if refuted & _list_mechanisms(plan[number])}
    plans_by_split: dict[Hashable, list[CellPlan]] = defaultdict(list)
    for number in cells:
        plans_by_split[plan[number].cell.split_key].append(plan[number])
    return [
        _create_arm_set(cell_plans, cells, alarm_cells) for cell_plans in plans_by_split.values()
    ]


def _list_mechanisms(cell_plan: CellPlan) -> set[Hashable]:
    return {(item.kind, item.stage) for item in cell_plan.cell.defense.defenses if item.stage}


def _create_arm_set(
    cell_plans: Sequence[CellPlan], cells: Mapping[int, CellTables], alarm_cells: Collection[int]
) -> ArmSet:
    all_columns = [get_cell_columns(cell_plan) for cell_plan in cell_plans]
    shared_columns = {
        key: value
        for key, value in all_columns[0].items()
        if key != "cell"
        and not key.startswith("defense")
        and all(columns.get(key) == value for columns in all_columns)
    }
    used_observers = {attack.observer for item in cell_plans for attack in item.cell.attacks}
    observers = [observer for observer in get_args(Observer) if observer in used_observers]
    arms = []
    for cell_plan, columns in zip(cell_plans, all_columns, strict=True):
        tables = cells[cell_plan.cell.number]
        trial_count = cell_plan.cell.scenario.trials
        utilities = {
            metric: collect_trials(tables.trial_rows, metric.column, trial_count)
            for metric in list_measured_metrics(tables.utility_columns)
        }
        arms.append(
            Arm(
                columns,
                _format_label(cell_plan, shared_columns),
                tables.utility_columns["model_learned"],
                cell_plan.cell.number in alarm_cells,
                utilities,
                select_strongest_attacks(cell_plan, tables, observers),
            )
        )
    limits = cell_plans[0].cell.scenario.recommendation
    # With many classes the AUROC stays near 1 while the predictions deteriorate.
    is_binary = len(cell_plans[0].game.population.table.classes) == 2
    metric = UTILITY_METRICS[limits.metric or ("auroc" if is_binary else "balanced_accuracy")]
    if metric not in arms[0].utilities:
        metric = next(iter(arms[0].utilities))
    return ArmSet(arms, shared_columns, metric, limits)


def _format_label(cell_plan: CellPlan, shared_columns: Collection[str]) -> str:
    cell = cell_plan.cell
    settings = {
        key.removeprefix("defenses.").removeprefix("defense."): value
        for key, value in cell.swept_settings.items()
        if key not in shared_columns and not key.endswith(".epsilon")
    }
    phrases = [
        "no defense" if cell.defense.name == "none" else cell.defense.name,
        *filter(None, map(_format_budget, cell.defense.defenses)),
        *(
            f"{key} = {value:g}" if isinstance(value, float) else f"{key} = {value}"
            for key, value in settings.items()
        ),
    ]
    return ", ".join(phrases)


def _format_budget(defense: Defense) -> str:
    settings = dict(defense)
    if not isinstance(settings.get("epsilon"), float):
        return ""
    suffix = " (add/remove)" if settings.get("adjacency") == "add_remove" else ""
    return f"ε = {settings['epsilon']:g}{suffix}"
