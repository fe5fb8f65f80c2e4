"""Selects a cell's strongest attack for each threat, and the guarantee that covers all of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.evaluation.cell_evaluator import CellTables
from fedmia.game.split import COMPARISONS
from fedmia.metrics.estimates import estimate_means, select_on_earlier_trials
from fedmia.planning.applicability import create_loss_instance, select_guarantee
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.privacy.observers import Observer, get_included_observers

Row = dict[str, Any]


class Threat(NamedTuple):
    """Who attacks, and which non-members the members are compared with."""

    observer: str
    against: str


class Budget(NamedTuple):
    """A guarantee, as result columns. The default is no guarantee."""

    epsilon: float = math.inf
    delta: float = math.nan
    privacy_unit: str = ""


class StrongestAttack(NamedTuple):
    """The attack that earlier trials select for one cell and threat."""

    advantages: FloatArray
    """(trials,), with NaN for a trial that is not counted."""
    name: str
    """The attack that all trials together select."""
    knowledge: str
    budget: Budget
    """The guarantee that covers all of the observer's attacks in the threat's comparison."""
    member_budget: Budget
    """The same against held-out records."""
    objection: str = ""
    """The evidence that `advantages` understates the threat, if there is any."""


def select_strongest_attacks(
    cell_plan: CellPlan, tables: CellTables, observers: Sequence[Observer]
) -> dict[Threat, StrongestAttack]:
    """Select among the attacks on the model that each observer can run, in all their variants."""
    rows_by_key: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in tables.trial_rows:
        rows_by_key[row["observer"], row["attack"], row["knowledge"], row["against"]].append(row)
    trial_count = cell_plan.cell.scenario.trials
    attacks = {}
    for observer in observers:
        instances = [
            instance
            for instance in cell_plan.attack_instances
            if instance.attack.input_kind == "model"
            and instance.attack.observer in ("service", *get_included_observers(observer))
        ]
        budgets = {name: _find_budget(cell_plan, observer, instances, name) for name in COMPARISONS}
        for comparison in COMPARISONS:
            keys = [(*instance.key_columns.values(), comparison) for instance in instances]
            row_lists = [rows_by_key[key] for key in keys if key in rows_by_key]
            if not row_lists:
                continue
            advantages, index = select_on_earlier_trials(
                np.stack([collect_trials(rows, "advantage", trial_count) for rows in row_lists])
            )
            threat = Threat(observer, comparison)
            attacks[threat] = StrongestAttack(
                advantages,
                row_lists[int(index)][0]["attack"],
                row_lists[int(index)][0]["knowledge"],
                budgets[comparison],
                budgets["held_out"],
                next(_list_objections(cell_plan, tables, threat, row_lists), ""),
            )
    return attacks


def collect_trials(rows: Sequence[Row], column: str, trial_count: int) -> FloatArray:
    """Return the (trials,) values of `column`, with NaN for a trial that `rows` lacks."""
    values = np.full(trial_count, math.nan)
    values[[row["trial"] for row in rows]] = [row[column] for row in rows]
    return values


def _find_budget(
    cell_plan: CellPlan, observer: Observer, instances: Sequence[AttackInstance], comparison: str
) -> Budget:
    """An attacker with a client's private state, for example, is outside the guarantee."""
    guarantees = [
        select_guarantee(cell_plan, instance, comparison)
        for instance in (create_loss_instance(observer), *instances)
    ]
    if not all("tight" in guarantee.applicable_bounds for guarantee in guarantees):
        return Budget()
    guarantee = cell_plan.get_weakest_guarantee(guarantees[0].defense, observer)
    mechanism = guarantee.mechanism
    unit = "subject" if mechanism.rows_per_subject else mechanism.unit
    return Budget(guarantee.epsilon, guarantee.delta, unit)


def _list_objections(
    cell_plan: CellPlan, tables: CellTables, threat: Threat, row_lists: Sequence[Sequence[Row]]
) -> Iterator[str]:
    cell = cell_plan.cell
    max_advantage = cell.scenario.recommendation.max_advantage
    omitted_attacks = [item for item in cell.impossible_attacks if item.observer == threat.observer]
    if omitted_attacks and all(rows[0]["observer"] != threat.observer for rows in row_lists):
        yield f"{omitted_attacks[0].kind} cannot run there, and the observer has no other attack"
    for rows in row_lists:
        # The negated score has a threshold whose advantage is at least 1/2 − AUC.
        values = np.array([(0.5 - row["auc"], -row["advantage"]) for row in rows]).T
        if (estimate_means(values).to_columns("gap")["gap_low"] > max_advantage).any():
            yield f"{rows[0]['attack']} ranks non-members first, so its negation exceeds the limit"
    threat_rows = [
        row for row in tables.detail_rows["rounds"] if (row["observer"], row["against"]) == threat
    ]
    for row in threat_rows[-1:]:
        if row["advantage_low"] > max_advantage:
            yield f"in rounds.csv {row['attack']} reaches an advantage of {row['advantage']:.3f}"
