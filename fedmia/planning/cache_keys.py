"""Computes cache keys from every input of a trial, so that no stale trial is reused."""

import hashlib
import inspect
import json
import secrets
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from fedmia.attacks import RoundAttack
from fedmia.core import user_code
from fedmia.core.fingerprint import Fingerprint
from fedmia.federation.strategies import Custom
from fedmia.models.mlp import MlpSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan

_LIBRARIES = ("torch", "opacus", "flwr", "numpy", "dp-accounting")


def compute_cell_key(cell_plan: CellPlan, fingerprint: Fingerprint) -> str:
    """Hash every input that determines the trained models of a cell, except the executor.

    The key does not depend on the trial count, the attacks, output defenses or the data's path.
    It is random if `fingerprint`, the result of `fingerprint_training`, is unverifiable.
    """
    scenario = cell_plan.cell.scenario
    population = cell_plan.game.population
    return _hash_values(
        _hash_package_code(),
        scenario.seed,
        population.table.sha256,
        population.table.encoder_digest,
        scenario.data.model_dump_json(exclude={"path", "frame"}),
        scenario.subpopulations.model_dump_json(),
        population.group_names,
        hashlib.sha256(np.ascontiguousarray(population.groups).data).hexdigest(),
        _create_key(fingerprint),
    )


def add_executor_to_key(cell_key: str, engine: str, device: str) -> str:
    """Return the key of the trials that `engine` trains on `device`."""
    return _hash_values(cell_key, engine, device)


def compute_attack_key(attack_instance: AttackInstance) -> str:
    """Hash the attack, its variant and its scope. The key names its cached statistics."""
    return _hash_values(
        _create_key(Fingerprint(attack_instance.attack)),
        attack_instance.variant.name,
        repr(attack_instance.scope),
    )


def compute_audit_key(cell_plan: CellPlan) -> str:
    """Hash the audit settings except `runs`, so that a larger audit reuses earlier runs."""
    audit = cell_plan.cell.scenario.audit
    return _hash_values(audit and audit.model_dump_json(exclude={"runs"}))


def list_cache_warnings(cell_plan: CellPlan, fingerprint: Fingerprint) -> list[str]:
    """Return one warning if a later run cannot reuse the cell's trials, and otherwise none."""
    attacks = [attack for attack in cell_plan.cell.attacks if isinstance(attack, RoundAttack)]
    reasons = fingerprint.unverifiable + Fingerprint(attacks).unverifiable
    return [
        f"Some trials are trained again on every run, because a change in your code's input "
        f"could not be detected: {reason}."
        for reason in reasons[:1]
    ]


def fingerprint_training(cell_plan: CellPlan) -> Fingerprint:
    """Hash the settings and the user code that a cell trains with. This builds a user's module."""
    scenario = cell_plan.cell.scenario
    federation = scenario.federation
    strategy_path = federation.strategy.path if isinstance(federation.strategy, Custom) else None
    factory: Any = scenario.model.factory and user_code.load(scenario.model.factory)
    model_spec = cell_plan.model_spec
    module = None
    if factory and not isinstance(model_spec, MlpSpec | PretrainedSpec):
        module = model_spec.build_module()
    constructors = (
        [type(layer).__init__ for layer in module.modules()] if module is not None else []
    )
    return Fingerprint(
        (scenario.game, federation, scenario.model, scenario.training),
        cell_plan.cell.defense.training_defenses,
        [
            user_code.load(path)
            for path in filter(None, (strategy_path, federation.train, *federation.mods))
        ],
        factory,
        # The built module covers any checkpoint that its factory and constructors load.
        module,
        captured_functions=tuple(map(inspect.unwrap, (factory, *constructors))),
    )


def _create_key(fingerprint: Fingerprint) -> str:
    return secrets.token_hex() if fingerprint.unverifiable else fingerprint.digest


@cache
def _hash_package_code() -> str:
    """Hash fedmia's source files, except the report's, and the versions of `_LIBRARIES`."""
    package = Path(str(files("fedmia")))
    paths = sorted(set(package.rglob("*.py")) - set(package.glob("report/*")))
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return _hash_values(source_hash, *map(version, _LIBRARIES))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]
