"""Computes each trial's shift and shift bound from its realized weights."""

import math
from collections.abc import Hashable

import numpy as np

from fedmia.attacks.round_attack import RoundAttack
from fedmia.core.arrays import FloatArray
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.strata import StratumWeights, compute_stratum_weights, compute_swap_weight
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.privacy.mechanism import Guarantee
from fedmia.privacy.shift_bound import clip_rate, compute_overlap_term, compute_shift

type _Guarantees = dict[int, Guarantee]
"""By client size."""


class ShiftEvaluator:
    """Provides `shift`, `bound_shift` and the verdict's `swap_weight` for a cell's trial rows."""

    def __init__(self, cell_plan: CellPlan) -> None:
        self._cell_plan = cell_plan
        self._guarantees: dict[tuple[int, str], _Guarantees | None] = {}
        self._distinct_guarantees: dict[Hashable, _Guarantees] = {}
        self._trial: int | None = None
        self._trial_columns: dict[Hashable, dict[str, float]] = {}

    def compute_columns(
        self, trial: int, instance: AttackInstance, comparison: str
    ) -> dict[str, float]:
        """Return the three values. `bound_shift` is NaN where its conditions do not hold.

        Args:
            trial: The trial number. Attacks with the same strata and guarantee share the result.
            instance: One of the cell plan's attack instances.
            comparison: A comparison that the instance's rows have in `trial`.
        """
        if trial != self._trial:
            self._trial = trial
            self._trial_columns.clear()
        guarantees = self._select_guarantees(instance, comparison)
        is_client_specific = comparison == "outsiders" and _sees_target_clients(instance)
        key = (instance.scope, comparison, is_client_specific, id(guarantees))
        if key not in self._trial_columns:
            game = self._cell_plan.game
            evaluation_set = game.get_evaluation_set(trial, instance.scope)
            weights = compute_stratum_weights(
                game, evaluation_set, comparison, is_client_specific=is_client_specific
            )
            shift = compute_shift(weights.member_weights, weights.non_member_weights)
            bound = math.nan
            if guarantees is not None:
                bound = clip_rate(shift + self._sum_overlap_terms(trial, guarantees, weights))
            subject_ids = game.population.subjects
            if subject_ids is not None:
                subject_ids = subject_ids[evaluation_set.row_indices]
            self._trial_columns[key] = {
                "shift": shift,
                "bound_shift": bound,
                "swap_weight": compute_swap_weight(evaluation_set.split, comparison, subject_ids),
            }
        return self._trial_columns[key]

    def _select_guarantees(self, instance: AttackInstance, comparison: str) -> _Guarantees | None:
        """Return the row's guarantees, or None if the shift bound does not apply.

        Equal guarantees are one object.
        """
        # The plan keeps the instance alive, and hashing its settings in every trial is slow.
        key = (id(instance), comparison)
        if key not in self._guarantees:
            selection = select_guarantee(self._cell_plan, instance, comparison)
            by_size = self._cell_plan.get_guarantees(selection.defense, instance.attack.observer)
            by_size = self._distinct_guarantees.setdefault(tuple(by_size.items()), by_size)
            self._guarantees[key] = by_size if "shift" in selection.applicable_bounds else None
        return self._guarantees[key]

    def _sum_overlap_terms(
        self, trial: int, guarantees: _Guarantees, weights: StratumWeights
    ) -> float:
        """Evaluate each entry under the mechanism of its own client."""
        has_overlap = np.minimum(weights.member_weights, weights.non_member_weights) > 0
        if not has_overlap.any():
            return 0.0
        member_weights = weights.member_weights[has_overlap]
        non_member_weights = weights.non_member_weights[has_overlap]
        if len(guarantees) == 1:
            return _compute_term(member_weights, non_member_weights, *guarantees.values())
        full_split = self._cell_plan.game.get_evaluation_set(trial, EvaluationScope()).split
        client_sizes = self._cell_plan.compute_client_sizes(full_split)[
            weights.client_ids[has_overlap]
        ]
        masks = {size: client_sizes == size for size in set(client_sizes.tolist())}
        return math.fsum(
            _compute_term(member_weights[mask], non_member_weights[mask], guarantees[size])
            for size, mask in masks.items()
        )


def _sees_target_clients(instance: AttackInstance) -> bool:
    """Whether the rows' target clients are an input of `instance`, or of one of its inputs."""
    attack = instance.attack
    # A participant's `Evidence` omits them, but `create_accumulator` receives them.
    has_custom_accumulator = (
        isinstance(attack, RoundAttack)
        and type(attack).create_accumulator is not RoundAttack.create_accumulator
    )
    return (
        instance.is_client_specific
        or has_custom_accumulator
        or any(map(_sees_target_clients, instance.inputs))
    )


def _compute_term(
    member_weights: FloatArray, non_member_weights: FloatArray, guarantee: Guarantee
) -> float:
    if (member_weights == non_member_weights).all():
        return float(member_weights.sum()) * guarantee.advantage
    from fedmia.privacy.profile import compute_privacy_profile  # The accountant is slow to import.

    profile = compute_privacy_profile(guarantee.mechanism)
    return compute_overlap_term(member_weights, non_member_weights, profile)
