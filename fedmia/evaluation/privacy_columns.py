"""The ε and the bounds of a cell, as the result tables show them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fedmia.defenses import Defense
from fedmia.planning.applicability import find_protecting_defense
from fedmia.planning.plan import CellPlan
from fedmia.privacy.bounds import CLASSICAL_BOUND_NAMES, compute_closed_form_bounds
from fedmia.privacy.observers import Observer


def get_privacy_columns(
    cell_plan: CellPlan, defense: Defense, observer: Observer | None = None
) -> dict[str, float]:
    """Return the summary's columns on the mechanism of `defense` at its worst client."""
    guarantees = cell_plan.get_guarantees(defense, observer).values()
    weakest_guarantee = cell_plan.get_weakest_guarantee(defense, observer)
    return {
        "epsilon": weakest_guarantee.epsilon,
        "delta": weakest_guarantee.delta,
        "epsilon_add_remove": max(guarantee.epsilon_add_remove for guarantee in guarantees),
        "noise_multiplier": weakest_guarantee.mechanism.noise_multiplier,
        "sampling_rate": weakest_guarantee.mechanism.sampling_rate,
        "steps": weakest_guarantee.mechanism.steps,
    }


def compute_classical_bounds(
    cell_plan: CellPlan, defense: Defense, observer: Observer | None = None
) -> dict[str, float]:
    """Return each bound's maximum over the client sizes of all trials."""
    member_count = cell_plan.split_statistics.max_member_count
    client_bounds = [
        {
            **compute_closed_form_bounds(guarantee.epsilon, guarantee.delta, member_count),
            "mechanism": guarantee.advantage,
        }
        for guarantee in cell_plan.get_guarantees(defense, observer).values()
    ]
    return {name: max(bounds[name] for bounds in client_bounds) for name in CLASSICAL_BOUND_NAMES}


def compute_round_epsilons(
    cell_plan: CellPlan, observer: Observer, round_numbers: Sequence[int]
) -> list[float]:
    """Return the ε that hides a member from `observer` after each of `round_numbers`."""
    defense = find_protecting_defense(cell_plan, observer)
    if defense is None:
        return [math.inf] * len(round_numbers)
    from fedmia.privacy.accounting import compute_epsilon_and_advantage  # Slow to import.

    by_size = cell_plan.get_guarantees(defense, observer)
    weakest_guarantee = cell_plan.get_weakest_guarantee(defense, observer)
    # The share of ε that early rounds spend changes with the client's size.
    guarantees = {weakest_guarantee, by_size[min(by_size)], by_size[max(by_size)]}
    # ε does not depend on the clip, so cells that differ only in it share the cached result.
    deltas = {replace(item.mechanism, clip=1.0): item.delta for item in guarantees}
    return [
        weakest_guarantee.epsilon
        if round_number == weakest_guarantee.mechanism.rounds
        else max(
            compute_epsilon_and_advantage(
                mechanism.truncate_rounds(round_number), delta, "replace_one"
            )[0]
            for mechanism, delta in deltas.items()
        )
        for round_number in round_numbers
    ]
