"""Determines which privacy guarantee and which bounds apply to a row of the summary."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fedmia.attacks import Attack
from fedmia.defenses import Defense
from fedmia.defenses.attack_variants import NO_VARIANT, AttackVariant
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.privacy.bounds import BOUND_NAMES
from fedmia.privacy.mechanism import SEES_UPDATES, UNPROTECTED_RESERVE
from fedmia.privacy.observers import Observer, get_included_observers


@dataclass(frozen=True)
class ApplicableGuarantee:
    """The guarantee that a summary row is compared with."""

    defense: Defense
    """The defense that provides the guarantee."""
    applicable_bounds: frozenset[str]
    """The subset of `BOUND_NAMES` whose assumptions hold."""
    note: str
    """Why the bounds do or do not apply. It becomes the `bound_note` column."""


def select_guarantee(
    cell_plan: CellPlan, attack_instance: AttackInstance, comparison: str
) -> ApplicableGuarantee:
    """Select the guarantee under which most bounds apply. Ties go to the lowest effective ε.

    Args:
        cell_plan: The cell, with one guarantee per defense that has a mechanism.
        attack_instance: The attack of the summary row.
        comparison: The non-members of the summary row, `held_out` or `outsiders`.
    """
    observer = attack_instance.attack.observer
    candidates = [
        ApplicableGuarantee(
            defense, *_find_applicable_bounds(cell_plan, defense, attack_instance, comparison)
        )
        for defense in cell_plan.guarantees
        if defense.stage != "output" or observer == "service"
    ]

    def get_sort_key(candidate: ApplicableGuarantee) -> tuple[int, bool, float]:
        guarantee = cell_plan.get_weakest_guarantee(candidate.defense, observer)
        is_unprotected = not guarantee.mechanism.protects_against(observer)
        epsilon = guarantee.epsilon
        return -len(candidate.applicable_bounds), is_unprotected or epsilon == math.inf, epsilon

    return min(candidates, key=get_sort_key)


def find_protecting_defense(cell_plan: CellPlan, observer: Observer) -> Defense | None:
    """Return the defense with the lowest ε that hides a member from `observer`, if there is one."""
    guarantee = select_guarantee(cell_plan, create_loss_instance(observer), "held_out")
    return guarantee.defense if guarantee.applicable_bounds else None


def create_loss_instance(observer: Observer, variant: AttackVariant = NO_VARIANT) -> AttackInstance:
    """Return the `loss` attack, which needs nothing but one output per row."""
    attack = Attack.from_config({"kind": "loss", "observer": observer})
    return AttackInstance(attack, variant, EvaluationScope(), attack.kind)


def covers_attacks(cell_plan: CellPlan, instances: Iterable[AttackInstance]) -> bool:
    """Whether a guarantee covers each of `instances` against held-out records."""
    return all(
        select_guarantee(cell_plan, item, "held_out").applicable_bounds for item in instances
    )


def _find_applicable_bounds(
    cell_plan: CellPlan, defense: Defense, attack_instance: AttackInstance, comparison: str
) -> tuple[frozenset[str], str]:
    """Return the names of the bounds that apply under `defense`, and the `bound_note` text."""
    game = cell_plan.game
    is_record_level = cell_plan.get_weakest_guarantee(defense).mechanism.unit == "record"
    if reason := _find_violated_assumption(cell_plan, defense, attack_instance):
        return frozenset(), reason
    if comparison == "held_out":
        note = "members and held-out records are exchangeable"
        if is_record_level and cell_plan.cell.defense.uses_reserve:
            note += f"; {UNPROTECTED_RESERVE}"
        return frozenset(BOUND_NAMES), note
    # `compute_stratum_weights` gives every split strata in which the swap argument holds.
    if game.settings.kind != "mixture":
        return frozenset({"shift"}), (
            "members and non-members are drawn from different mixtures, so only the shift bound "
            "applies"
        )
    if is_record_level:
        reason = "record-level DP does not hide which subpopulation trained"
    elif game.has_equal_group_weights:
        return frozenset(BOUND_NAMES), "each drawn group is one client, whom client-level DP hides"
    else:
        reason = "client-level DP hides a subpopulation only if it is drawn and is one client"
    # Reserve rows come from the member groups, and record-level noise does not cover them.
    reserve_reveals_group = is_record_level and cell_plan.cell.defense.uses_reserve
    if _satisfies_group_bound_assumptions(game, attack_instance) and not reserve_reveals_group:
        return frozenset({"group", "shift"}), reason
    return frozenset({"shift"}), reason


def _find_violated_assumption(
    cell_plan: CellPlan, defense: Defense, attack_instance: AttackInstance
) -> str | None:
    """Return the reason why no bound applies, or `None` if the common assumptions hold."""
    attack = attack_instance.attack
    guarantee = cell_plan.get_weakest_guarantee(defense, attack.observer)
    mechanism = guarantee.mechanism
    if guarantee.epsilon == math.inf:
        return "no privacy guarantee"
    if attack.requires_training_loss:
        return "the attacker is told the mean training loss, a private figure"
    if attack.observer == "service":
        components = cell_plan.cell.defense.defenses
        # Noise on the answers also covers the output defenses that run before it.
        first_index = components.index(defense) if mechanism.stage == "output" else 0
        for component in components[first_index:]:
            if component.serves_from_members:
                return f"{component.kind} is fitted to the members, which no noise covers"
    if mechanism.stage == "output":
        row_count = len(cell_plan.game.population.table)
        # A threshold may be a quantile of all scores, so each decision depends on every answer.
        if mechanism.steps < row_count or _sends_queries(attack_instance):
            return f"the guarantee covers {mechanism.steps:,} queries, and the attack may use more"
    variant = attack_instance.variant
    is_record_level = mechanism.unit == "record"
    if variant.uses_client_state and not (variant.has_record_level_noise and is_record_level):
        return "the attacker has the client's private state, which no noise covers"
    has_subjects = cell_plan.game.population.subjects is not None
    if is_record_level and has_subjects and mechanism.rows_per_subject is None:
        return "record-level DP covers one row, and a subject has several"
    if not mechanism.protects_against(attack.observer):
        return SEES_UPDATES
    visible_observers = ("service", *get_included_observers(attack.observer))
    for instance in attack_instance.inputs:
        if instance.attack.active or instance.attack.observer not in visible_observers:
            return f"the attack uses the scores of {instance.name} from another observer or run"
        if reason := _find_violated_assumption(cell_plan, defense, instance):
            return reason
    return None


def _sends_queries(attack_instance: AttackInstance) -> bool:
    """Whether the attack or one of its inputs receives more than one answer per table row."""
    return attack_instance.attack.access != "outputs" or any(
        map(_sends_queries, attack_instance.inputs)
    )


def _satisfies_group_bound_assumptions(game: Game, attack_instance: AttackInstance) -> bool:
    """The group bound requires zero advantage without the model, and a fixed member count."""
    has_two_groups = len(game.population.group_names) == 2
    # A participant's records reveal which of the two groups was sampled.
    is_group_hidden = (
        game.samples_member_groups and has_two_groups and not attack_instance.scope.participant
    )
    is_symmetric = game.has_equal_group_weights or is_group_hidden
    has_fixed_sizes = game.settings.members is not None and game.partition.kind != "dirichlet"
    return is_symmetric and has_fixed_sizes
