"""Aggregates per-trial metrics into estimates, bounds and verdicts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from fedmia.attacks import Attack
from fedmia.core.arrays import FloatArray
from fedmia.evaluation.privacy_columns import compute_classical_bounds, get_privacy_columns
from fedmia.game.game import Game
from fedmia.game.split import COMPARISONS
from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT, compute_student_t_interval
from fedmia.metrics.trial import compute_classifier_metrics
from fedmia.metrics.verdicts import BoundHypothesis, evaluate_bounds
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.plan import CellPlan
from fedmia.privacy.bounds import BOUND_NAMES, CLASSICAL_BOUND_NAMES
from fedmia.storage.results import convert_column_types

Row = dict[str, Any]

_RATE_COLUMNS = ("auc", "tpr_at_1pct_fpr", "tpr_at_0_1pct_fpr")
_MEAN_COLUMNS = ("record_part", "population_part", "advantage_in_sample", *_RATE_COLUMNS)
# These are columns for every task. The other utility columns follow the fixed ones.
_ACCURACY_COLUMNS = ("member_accuracy", "held_out_accuracy", "outsider_accuracy")
_SHIFT_COLUMNS = ("shift", "bound_shift")
_TRIAL_COLUMNS = (
    *("trial", "observer", "attack", "knowledge", "against"),
    *("advantage", "tpr", "fpr", *_MEAN_COLUMNS, *_ACCURACY_COLUMNS, *_SHIFT_COLUMNS),
)
_SUMMARY_COLUMNS = (
    *("epsilon", "delta", "epsilon_add_remove", "noise_multiplier", "sampling_rate", "steps"),
    *("observer", "attack", "knowledge", "against"),
    *("trials", "advantage", "advantage_low", "advantage_high", *_MEAN_COLUMNS, *_ACCURACY_COLUMNS),
    *(f"bound_{name}" for name in CLASSICAL_BOUND_NAMES),
    *_SHIFT_COLUMNS,
    *("bound_applies", "bound_note", "exceeds", "alarm", "attack_input"),
    *("attack_accuracy", "precision", "recall", "f1"),
    *(f"{name}_{limit}" for name in _RATE_COLUMNS for limit in ("low", "high")),
)
_SOURCE_COLUMNS = (
    *("knowledge", "trials", "accuracy", "accuracy_low", "accuracy_high"),
    *("chance", "held_out_accuracy"),
)


def tabulate_trials(plan: Sequence[CellPlan], trial_rows: Mapping[int, list[Row]]) -> pd.DataFrame:
    """Build the `trials` table from `trial_rows`, which is keyed by cell number."""
    first_rows = [row for rows in trial_rows.values() for row in rows[:1]]
    names = (name for row in first_rows for name in row if name != "swap_weight")
    columns = list(dict.fromkeys([*_TRIAL_COLUMNS, *names]))
    return build_frame(_add_cell_columns(plan, trial_rows), plan, columns)


def summarize_cells(
    plan: Sequence[CellPlan],
    trial_rows: Mapping[int, list[Row]],
    utility_columns: Mapping[int, Row],
) -> pd.DataFrame:
    """Build the `summary` table, with one row per finished cell, attack and comparison.

    Args:
        plan: All planned cells, including the failed ones.
        trial_rows: The per-trial metrics of the finished cells, by cell number.
        utility_columns: Their `CellTables.utility_columns`.
    """
    summaries = [
        summary
        for cell_number, rows in trial_rows.items()
        for summary in _summarize_cell(plan[cell_number], rows)
    ]
    # The correction counts the planned rows, so that a failed cell does not relax the other tests.
    planned_row_count = sum(cell_plan.summary_row_count for cell_plan in plan)
    verdicts = evaluate_bounds(
        [hypothesis for _, hypothesis in summaries],
        missing_row_count=planned_row_count - len(summaries),
    )
    rows = [
        {
            **row,
            **utility_columns[row["cell"]],
            "exceeds": " ".join(verdict.exceeded),
            "alarm": verdict.alarm,
        }
        for (row, _), verdict in zip(summaries, verdicts, strict=True)
    ]
    names = (name for columns in utility_columns.values() for name in columns)
    return build_frame(rows, plan, list(dict.fromkeys([*_SUMMARY_COLUMNS, *names])))


def tabulate_sources(plan: Sequence[CellPlan], trial_rows: Mapping[int, list[Row]]) -> pd.DataFrame:
    """Build the `source` table: the accuracy with which `source` predicts a member's client."""
    rows = []
    for cell_number, cell_rows in trial_rows.items():
        cell_plan = plan[cell_number]
        frame = pd.DataFrame([row for row in cell_rows if row["attack"] == "source"])
        if frame.empty:
            continue
        for variant_name, variant_frame in frame.groupby("knowledge", sort=False):
            accuracies = variant_frame.drop_duplicates("trial")["tpr"].to_numpy()
            low, high = compute_student_t_interval(accuracies)
            is_held_out = variant_frame["against"] == "held_out"
            rows.append(
                {
                    **get_cell_columns(cell_plan),
                    "knowledge": variant_name,
                    "trials": len(accuracies),
                    "accuracy": accuracies.mean(),
                    "accuracy_low": np.maximum(low, 0),
                    "accuracy_high": high,
                    "chance": 1 / cell_plan.game.partition.clients,
                    "held_out_accuracy": variant_frame["fpr"][is_held_out].mean(),
                }
            )
    return build_frame(rows, plan, _SOURCE_COLUMNS)


def tabulate_rows(plan: Sequence[CellPlan], rows_by_cell: Mapping[int, list[Row]]) -> pd.DataFrame:
    """Build a table with the cell columns, followed by the keys of each cell's first row."""
    first_rows = [row for rows in rows_by_cell.values() for row in rows[:1]]
    columns = list(dict.fromkeys(name for row in first_rows for name in row))
    return build_frame(_add_cell_columns(plan, rows_by_cell), plan, columns)


def _add_cell_columns(plan: Sequence[CellPlan], rows_by_cell: Mapping[int, list[Row]]) -> list[Row]:
    return [
        {**get_cell_columns(plan[cell_number]), **row}
        for cell_number, rows in rows_by_cell.items()
        for row in rows
    ]


def _summarize_cell(
    cell_plan: CellPlan, trial_rows: list[Row]
) -> list[tuple[Row, BoundHypothesis]]:
    grouped_rows: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in trial_rows:
        grouped_rows[row["observer"], row["attack"], row["knowledge"], row["against"]].append(row)
    get_columns = cache(partial(get_privacy_columns, cell_plan))
    get_bounds = cache(partial(compute_classical_bounds, cell_plan))
    mechanism_count = sum(defense.stage is not None for defense in cell_plan.cell.defense.defenses)
    summaries = []
    for instance in cell_plan.attack_instances:
        for comparison in COMPARISONS:
            trials = grouped_rows[*instance.key_columns.values(), comparison]
            if not trials:
                continue
            advantages = np.array([trial["advantage"] for trial in trials])
            shift_bounds = np.array([trial["bound_shift"] for trial in trials], dtype=float)
            guarantee = select_guarantee(cell_plan, instance, comparison)
            applicable_bounds = guarantee.applicable_bounds
            bounds = get_bounds(guarantee.defense, instance.attack.observer)
            note = guarantee.note
            if mechanism_count > 1:
                note += f"; the guarantee shown is that of {guarantee.defense.kind}"
            if len(trials) < MIN_TRIALS_FOR_A_VERDICT:
                note += f"; no verdict from fewer than {MIN_TRIALS_FOR_A_VERDICT} trials"
            low, high = compute_student_t_interval(advantages)
            row = {
                **get_cell_columns(cell_plan),
                **get_columns(guarantee.defense, instance.attack.observer),
                **instance.key_columns,
                "against": comparison,
                "trials": len(trials),
                "advantage": advantages.mean(),
                "advantage_low": low,
                "advantage_high": high,
                # NaN in one trial propagates, because the other trials are a biased sample.
                **{name: np.mean([trial[name] for trial in trials]) for name in _MEAN_COLUMNS},
                **_compute_survey_metrics(trials, cell_plan.cell.scenario.prior),
                "shift": _compute_mean([trial["shift"] for trial in trials]),
                "bound_shift": _compute_mean(shift_bounds),
                **{f"bound_{name}": bound for name, bound in bounds.items()},
                "bound_applies": "tight" in applicable_bounds,
                "bound_note": note,
                "attack_input": instance.attack.input_kind,
            }
            betting_bounds = _select_betting_bounds(
                cell_plan.game, instance.attack, comparison, applicable_bounds
            )
            hypothesis = BoundHypothesis(
                advantages,
                {**bounds, "shift": shift_bounds},
                applicable_bounds,
                betting_bounds,
                swap_weight=_compute_mean([trial["swap_weight"] for trial in trials]),
            )
            summaries.append((row, hypothesis))
    return summaries


def _compute_survey_metrics(trials: Sequence[Row], prior: float) -> Row:
    """Return the metrics of the trials' mean confusion matrix, and the intervals of the rates."""
    tpr, fpr = np.mean([(trial["tpr"], trial["fpr"]) for trial in trials], axis=0).tolist()
    columns = compute_classifier_metrics(tpr, fpr, prior)
    for name in _RATE_COLUMNS:
        interval = compute_student_t_interval(np.array([trial[name] for trial in trials]))
        columns[f"{name}_low"], columns[f"{name}_high"] = np.clip(interval, 0, 1).tolist()
    return columns


def _select_betting_bounds(
    game: Game, attack: Attack, comparison: str, applicable_bounds: frozenset[str]
) -> frozenset[str]:
    """Return the bounds for which sampled groups make the trials too skewed for the t-test."""
    # Such an attack's advantage depends mostly on whether it guesses the sampled group, so several
    # high values in a row occur by chance.
    guesses_group = not attack.uses_model or attack.threshold == "learned_per_group"
    if comparison == "outsiders" and game.samples_member_groups:
        return frozenset(BOUND_NAMES) if guesses_group else applicable_bounds
    # The shift bound holds for each choice of groups, so a correct guess cannot exceed it.
    return frozenset(CLASSICAL_BOUND_NAMES if guesses_group and game.samples_shifted_groups else ())


def _compute_mean(values: Sequence[float] | FloatArray) -> float:
    """Return the mean, which for equal values is exactly that value."""
    return float(values[0] + np.mean(np.subtract(values, values[0])))


def get_cell_columns(cell_plan: CellPlan) -> Row:
    """Return the columns that identify a cell: its swept settings, number, game and defense."""
    cell = cell_plan.cell
    columns = {"cell": cell.number, "game": cell.scenario.game.kind, "defense": cell.defense.name}
    return {**cell.swept_settings, **columns}


def build_frame(rows: list[Row], plan: Sequence[CellPlan], columns: Sequence[str]) -> pd.DataFrame:
    """Build a frame with `cell`, `game`, `defense`, the swept settings, and then `columns`."""
    leading_columns = ["cell", "game", "defense"]
    swept_keys = dict.fromkeys(key for cell_plan in plan for key in cell_plan.cell.swept_settings)
    swept_columns = [key for key in swept_keys if key not in (*leading_columns, *columns)]
    return convert_column_types(
        pd.DataFrame(rows, columns=[*leading_columns, *swept_columns, *columns])
    )
