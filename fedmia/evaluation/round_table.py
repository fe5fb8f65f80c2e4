"""Creates a cell's rows of the `rounds` and `learning` tables from its checkpoints."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.defenses.attack_variants import NO_VARIANT, list_personalization_variants
from fedmia.evaluation.privacy_columns import compute_round_epsilons
from fedmia.evaluation.utility_table import convert_to_columns
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.split import COMPARISONS
from fedmia.metrics.estimates import estimate_means, select_on_earlier_trials
from fedmia.metrics.sequential import compute_sequential_advantages
from fedmia.planning.applicability import covers_attacks, create_loss_instance
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.checkpoints import Checkpoints, get_checkpoint_rounds

Row = dict[str, Any]


class _Series(NamedTuple):
    instance: AttackInstance
    advantages: Mapping[str, FloatArray]
    """(checkpoints, counted trials), by comparison."""


def create_learning_rows(cell_plan: CellPlan, checkpoints: Sequence[Checkpoints]) -> list[Row]:
    """Return each checkpoint's utility columns. `checkpoints` starts with a warm-up trial."""
    columns = convert_to_columns(
        {
            name: estimate_means(np.column_stack([item.utility[name] for item in checkpoints[1:]]))
            for name in checkpoints[0].utility
        }
    )
    round_numbers = get_checkpoint_rounds(cell_plan.cell.scenario.federation.rounds)
    return [
        {"round": round_number, **{name: values[index] for name, values in columns.items()}}
        for index, round_number in enumerate(round_numbers)
    ]


def create_round_rows(
    cell_plan: CellPlan, checkpoints: Sequence[Checkpoints], learning_rows: Sequence[Row]
) -> Iterator[Row]:
    """Yield ε, the strongest attack's advantage and the utility, by observer and checkpoint."""
    cell = cell_plan.cell
    comparisons = cell_plan.split_statistics.comparisons[EvaluationScope()]
    loss_advantages = [
        _compute_advantages(trial_scores, comparisons)
        for trial_scores in zip(*(item.loss_scores for item in checkpoints), strict=True)
    ]
    round_series = [
        _Series(
            cell_plan.round_attacks[index],
            _compute_advantages(
                [item.round_attack_scores[index] for item in checkpoints], comparisons
            ),
        )
        for index in checkpoints[0].round_attack_scores
    ]
    variants = (
        list_personalization_variants(cell.scenario.federation) or cell.defense.attack_variants
    )
    client_variant = next((item for item in variants if item.uses_client_state), NO_VARIANT)
    changes_outputs = any(defense.changes_outputs() for defense in cell.defense.defenses)
    for observer in dict.fromkeys(attack.observer for attack in cell.attacks):
        if observer == "service" and changes_outputs:  # Checkpoints have the undefended outputs.
            continue
        loss_instance = create_loss_instance(observer, client_variant)
        series = [_Series(loss_instance, advantages) for advantages in loss_advantages]
        series += [item for item in round_series if item.instance.attack.observer == observer]
        epsilons = [math.inf] * len(learning_rows)
        if covers_attacks(cell_plan, (item.instance for item in series)):
            round_numbers = [row["round"] for row in learning_rows]
            epsilons = compute_round_epsilons(cell_plan, observer, round_numbers)
        for comparison in (name for name in COMPARISONS if name in comparisons):
            advantages, series_indices = select_on_earlier_trials(
                np.stack([item.advantages[comparison] for item in series])
            )
            estimates = estimate_means(advantages)
            columns = estimates.to_columns("advantage", (-1, 1))
            for index, learning_row in enumerate(learning_rows):
                strongest = series[series_indices[index]].instance
                yield {
                    "round": learning_row["round"],
                    "observer": observer,
                    "against": comparison,
                    "epsilon": epsilons[index],
                    "attack": strongest.name,
                    "knowledge": strongest.variant.name,
                    "trials": estimates.trial_counts[index],
                    **{name: values[index] for name, values in columns.items()},
                    **learning_row,
                }


def _compute_advantages(
    trial_scores: Sequence[FloatArray], comparisons: frozenset[str]
) -> dict[str, FloatArray]:
    """Return `_Series.advantages`. The first of `trial_scores` is that of the warm-up trial."""
    scores = np.stack(trial_scores, axis=2)
    return {
        name: compute_sequential_advantages(scores[:, 0], scores[:, role])[:, 1:]
        for name, role in COMPARISONS.items()
        if name in comparisons
    }
