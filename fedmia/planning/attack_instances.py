"""Expands a cell's attacks into instances, one per attack variant of its defense."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedmia.attacks import Attack, RoundAttack
from fedmia.attacks.learned import Combined
from fedmia.config.cells import Cell
from fedmia.defenses.attack_variants import (
    NO_VARIANT,
    SHARED_VARIANT,
    AttackVariant,
    list_personalization_variants,
)
from fedmia.game.evaluation_set import EvaluationScope


@dataclass(frozen=True)
class AttackInstance:
    """An attack under one attack variant, with the scope of the rows that it scores."""

    attack: Attack
    variant: AttackVariant
    scope: EvaluationScope
    name: str
    """The attack's kind, with the distinguishing settings if the study has that kind twice."""
    inputs: tuple["AttackInstance", ...] = ()
    """The instances whose scores this one combines."""

    @property
    def key_columns(self) -> dict[str, str]:
        """The column values that identify this instance in the result tables."""
        return {
            "observer": self.attack.observer,
            "attack": self.name,
            "knowledge": self.variant.name,
        }

    @property
    def is_client_specific(self) -> bool:
        """Whether a row's score depends on its target client, directly or through an input."""
        return (
            self.attack.is_client_specific
            or self.variant.uses_client_state
            or any(instance.is_client_specific for instance in self.inputs)
        )


def expand_attacks(cell: Cell) -> list[AttackInstance]:
    """Return one instance per attack and variant of `cell`. `combined` attacks come last."""
    instances: list[AttackInstance] = []
    for attack in sorted(cell.attacks, key=lambda attack: isinstance(attack, Combined)):
        for variant in _list_variants(cell, attack):
            inputs = [
                instance
                for instance in instances
                if attack.uses_scores_of(instance.attack) and instance.variant == variant
            ]
            has_own_input = any(item.attack.observer == attack.observer for item in inputs)
            is_personal = variant.uses_client_state and cell.scenario.federation.is_personalized
            if isinstance(attack, Combined) and is_personal and not has_own_input:
                continue  # The observer has only round attacks.
            uses_candidate_subset = attack.uses_candidate_subset or any(
                instance.attack.uses_candidate_subset for instance in inputs
            )
            scope = EvaluationScope(
                cell.scenario.candidates if uses_candidate_subset else None,
                attack.observer == "participant",
            )
            # An outsider's target client differs between scopes and a member's does not, so
            # client-specific scores from two scopes would reveal membership without any model.
            inputs = [
                replace(instance, scope=scope) if instance.is_client_specific else instance
                for instance in inputs
            ]
            name = _format_attack_name(attack, cell.scenario.attacks)
            implementation = attack.select_implementation()
            instances.append(AttackInstance(implementation, variant, scope, name, tuple(inputs)))
    return instances


def add_input_attacks(attack_instances: Sequence[AttackInstance]) -> list[AttackInstance]:
    """Return `attack_instances` and their inputs without duplicates, inputs first.

    An input with a changed scope is a new instance, which is scored but not reported.
    """
    instances: list[AttackInstance] = []
    for instance in attack_instances:
        instances += [*instance.inputs, instance]
    return list(dict.fromkeys(instances))


def select_primary_attacks(attack_instances: Sequence[AttackInstance]) -> list[AttackInstance]:
    """Return the instances of each observer's `combined` attack, or else of its first attack."""
    primary_attacks: dict[str, Attack] = {}
    for instance in sorted(attack_instances, key=lambda instance: not instance.inputs):
        primary_attacks.setdefault(instance.attack.observer, instance.attack)
    return [
        instance
        for instance in attack_instances
        if instance.attack == primary_attacks[instance.attack.observer]
    ]


def _list_variants(cell: Cell, attack: Attack) -> tuple[AttackVariant, ...]:
    if not attack.uses_model:
        return (NO_VARIANT,)
    personalization_variants = list_personalization_variants(cell.scenario.federation)
    if personalization_variants and isinstance(attack.select_implementation(), RoundAttack):
        return (SHARED_VARIANT,)  # No round contains a personal model.
    return personalization_variants or cell.defense.attack_variants


def _format_attack_name(attack: Attack, attacks: Sequence[Attack]) -> str:
    same_kind_attacks = [
        other for other in attacks if (other.kind, other.observer) == (attack.kind, attack.observer)
    ]
    differing_settings = [
        f"{key}={value}"
        for key, value in attack
        if any(getattr(other, key) != value for other in same_kind_attacks)
    ]
    return f"{attack.kind}({', '.join(differing_settings)})" if differing_settings else attack.kind
