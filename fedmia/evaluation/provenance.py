"""Creates the contents of `run.json`, from which a study can be verified or repeated."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fedmia.config.scenario import Scenario
from fedmia.defenses.attack_variants import list_personalization_variants
from fedmia.metrics.group_distance import estimate_group_distances
from fedmia.planning.attack_instances import select_primary_attacks
from fedmia.planning.plan import CellPlan, collect_warnings
from fedmia.storage.results import FORMAT_VERSION

_LIBRARIES = ("fedmia", "torch", "flwr", "dp-accounting", "numpy", "scipy", "scikit-learn")


def describe_run(
    scenario: Scenario,
    plan: Sequence[CellPlan],
    failures: Mapping[int, str],
    executor_description: Mapping[str, str],
    cache_keys: Sequence[str],
    cache_warnings: Sequence[str],
) -> dict[str, Any]:
    """Return the contents of `run.json`.

    Args:
        scenario: The study, including its sweep.
        plan: The plans, indexed by cell number.
        failures: The error message of each failed cell, by cell number.
        executor_description: `Executor.description`.
        cache_keys: The cache key of each cell.
        cache_warnings: The reasons why trials cannot be reused.
    """
    swept_settings = [item for cell_plan in plan for item in cell_plan.cell.swept_settings.items()]
    versions = {name: version(name) for name in _LIBRARIES}
    return {
        "format_version": FORMAT_VERSION,
        "scenario": scenario.to_json(),
        **executor_description,
        "versions": {"python": platform.python_version(), **versions},
        "notes": [*collect_warnings(plan), *dict.fromkeys(cache_warnings)],
        "varied_columns": list(dict(swept_settings)),
        "text_columns": list(
            {key: None for key, value in swept_settings if isinstance(value, str)}
        ),
        "distances": _estimate_distances(plan),
        "cells": [
            {**_describe_cell(cell_plan, failures.get(cell_plan.cell.number)), "cache": key}
            for cell_plan, key in zip(plan, cache_keys, strict=True)
        ],
    }


def _estimate_distances(plan: Sequence[CellPlan]) -> list[dict[str, Any]]:
    """Return the distances in each population whose groups are natural, under its first cell."""
    first_plans: dict[int, CellPlan] = {}
    for cell_plan in plan:
        if cell_plan.cell.scenario.subpopulations.kind == "column":
            first_plans.setdefault(id(cell_plan.game.population), cell_plan)
    return [
        {"cell": cell_plan.cell.number, **row}
        for cell_plan in first_plans.values()
        for row in estimate_group_distances(cell_plan.game.population)
    ]


def _describe_cell(cell_plan: CellPlan, failure: str | None) -> dict[str, Any]:
    cell = cell_plan.cell
    population = cell_plan.game.population
    table = population.table
    subpopulations = cell.scenario.subpopulations
    stratum_name = "quartile of the label" if table.task == "regression" else "class"
    grouping_descriptions = {
        "column": f"the column {subpopulations.column}",
        "kmeans": "k-means over features and label"
        if subpopulations.pairing == "joint"
        else f"k-means within each {stratum_name} ({subpopulations.pairing} pairing)",
        "random": "chance",
    }
    return {
        "cell": cell.number,
        "name": cell.name,
        "failure": failure,
        "scenario": cell.scenario.to_json(),
        "tuned_settings": cell.tuned_settings,
        "output_defenses": [
            defense.kind for defense in cell.defense.defenses if defense.changes_outputs()
        ],
        "attack_variants": [
            {
                "defense": defense.kind,
                "title": defense.title or defense.kind,
                "descriptions": {
                    variant.name: variant.description for variant in defense.attack_variants
                },
            }
            for defense in cell.defense.defenses
            if defense.attack_variants
        ],
        "personal_variants": {
            variant.name: variant.description
            for variant in list_personalization_variants(cell.scenario.federation)
        },
        "headline": {
            instance.attack.observer: instance.name
            for instance in select_primary_attacks(cell_plan.attack_instances)
        },
        "data": {
            "source": cell.scenario.data.description,
            "sha256": table.sha256,
            "rows": len(table),
            "features": len(table.feature_names),
            "task": table.task,
            "classes": list(table.classes),
            "encoder_sha256": table.encoder_digest,
            "grouped_by": grouping_descriptions.get(
                str(subpopulations.kind), f"the rule {subpopulations.kind}"
            ),
            "groups": dict(
                zip(population.group_names, population.group_sizes.tolist(), strict=True)
            ),
        },
    }
