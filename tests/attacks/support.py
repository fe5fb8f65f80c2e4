"""The registered attacks with fast settings, and views of given models."""

import math
from dataclasses import replace

import numpy as np
import torch

from fedmia.attacks import Attack, RoundAttack
from fedmia.attacks.context import AttackContext
from fedmia.attacks.evidence import PublicSetup
from fedmia.attacks.inversion.attack import GradientInversion
from fedmia.attacks.query_views import LabelView, NetworkView
from fedmia.federation.settings import FederationSettings
from fedmia.game.game import Game
from fedmia.game.population import Population
from fedmia.game.settings import GameSettings, Partition
from fedmia.models.mlp import MlpSpec
from tests.support import make_random_table, make_trainer

FAST_ATTACK_SETTINGS = {
    "loss_trajectory": {"epochs": 1},
    "label_transfer": {"epochs": 1},
    "optimized_query": {"queries": 2, "steps": 3, "model_pairs": 1},
    "proxy_reference": {"models": 2},
    "weight_displacement": {"proxies": 1, "epochs": 1},
    "differential_comparison": {"batches": 1},
    "adversarial_distance": {"steps": 3},
}
BUILTIN_ATTACKS = {
    kind: attack
    for kind, attack in Attack.kinds.items()
    # An inversion reconstructs records, and gives no membership scores.
    if attack.__module__.startswith("fedmia.") and not issubclass(attack, GradientInversion)
}


def create_attack(kind, observer):
    trains_no_student = kind == "loss_trajectory" and observer in RoundAttack.observers
    settings = {} if trains_no_student else FAST_ATTACK_SETTINGS.get(kind, {})
    return Attack.from_config({"kind": kind, "observer": observer, **settings})


def list_compatible_kinds(table, model_spec):
    """Return the built-in attacks that support the task, the table and the model."""
    return [
        kind
        for kind, attack in BUILTIN_ATTACKS.items()
        if table.task in attack.tasks
        and not create_attack(kind, attack.observers[0]).check_compatibility(table, model_spec, 2)
    ]


def list_table_attacks():
    """Return the attacks on a classifier of a table, for "model" or else for each observer."""
    return [
        create_attack(kind, observer)
        for kind in list_compatible_kinds(make_random_table(), MlpSpec((5, 8, 2)))
        for observers in [BUILTIN_ATTACKS[kind].observers]
        for observer in (["model"] if "model" in observers else observers)
    ]


def make_context(table, row_indices=None, groups=None, subjects=None):
    groups = np.zeros(len(table), int) if groups is None else groups
    population = Population(table, tuple(map(str, np.unique(groups))), groups, subjects=subjects)
    game = Game(population, GameSettings(), Partition("iid", 1), 0)
    trainer = make_trainer(table)
    federation = FederationSettings(clients=1, rounds=2)
    setup = PublicSetup(federation, trainer.settings, math.inf, False, len(table) // 2)
    row_indices = np.arange(len(table)) if row_indices is None else row_indices
    return AttackContext(game, row_indices, trainer, setup)


def create_record_fields(features, labels, **table_fields):
    class_count = int(labels.max()) + 1
    table = make_random_table(*features.shape, classes=class_count)
    table = replace(table, features=features.numpy(), labels=labels.numpy(), **table_fields)
    return {
        "features": features,
        "labels": labels,
        "class_count": class_count,
        "rng": np.random.default_rng(0),
        "context": make_context(table),
    }


def make_label_view(features, labels, classify, **table_fields):
    fields = create_record_fields(features, labels, **table_fields)
    return LabelView(**fields, classify=classify, classify_auxiliary=classify)


def make_network_view(features, labels, model, **table_fields):
    fields = create_record_fields(features, labels, **table_fields)
    return NetworkView(**fields, model=model, transform_auxiliary=torch.clone)
