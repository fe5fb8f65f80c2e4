"""Properties of every registered defense."""

import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

import fedmia
from fedmia.execution.worker import BatchWorker
from fedmia.planning.plan import plan_study
from fedmia.simulation.trial_batch import TrialBatch
from tests.defenses.registry import (
    DEFAULT_DEFENSES,
    VARIANT_CONFIGS,
    create_default_config,
    format_config,
    speed_up_config,
)
from tests.training.test_devices import HostReadCounter

KINDS = [kind for kind in DEFAULT_DEFENSES if kind != "none"]
LOCAL_DP = {"kind": "local_dp", "noise_multiplier": 1.0}


def create_scenario(config, **sections):
    return fedmia.Scenario.from_dict(
        {
            "trials": 1,
            "data": {"name": "digits"},
            "subpopulations": {"kind": "random"},
            "game": {"members": 40, "reserve": 0.1},
            "federation": {"clients": 2, "rounds": 2, "local_steps": 12},
            "model": {"hidden": [16]},
            "training": {"learning_rate": 0.05},
            "attacks": [{"kind": "loss", "observer": "service"}],
            "defenses": [config],
            **sections,
        }
    )


def compute_served_scores(config, **sections):
    plan = plan_study(create_scenario(config, **sections), 1)
    [result] = BatchWorker(plan)([TrialBatch(0, range(1))], torch.device("cpu"))
    assert result.failure is None
    return result.trial_statistics[0].attack_statistics[0]


@cache
def compute_undefended_scores():
    return compute_served_scores({"kind": "none"})


@pytest.mark.parametrize(
    "config", [*map(create_default_config, KINDS), *VARIANT_CONFIGS], ids=format_config
)
def test_defense_changes_the_model_or_its_outputs(config):
    scores = compute_served_scores(speed_up_config(config))
    assert np.isfinite(scores).all()
    assert np.abs(scores - compute_undefended_scores()).max() > 0.01


@pytest.mark.parametrize(
    "config", [{"kind": "weight_decay", "strength": 0}, {"kind": "top_k", "k": 10}], ids=str
)
def test_defense_without_an_effect_would_be_detected(config):
    assert np.abs(compute_served_scores(config) - compute_undefended_scores()).max() < 0.01


@pytest.mark.parametrize("config", VARIANT_CONFIGS, ids=format_config)
def test_variant_differs_from_the_default(config):
    default_scores = compute_served_scores(speed_up_config({"kind": config["kind"]}))
    assert np.abs(compute_served_scores(speed_up_config(config)) - default_scores).max() > 0.01


@pytest.mark.parametrize(
    "config",
    [
        *({"kind": kind} for kind in ("recursive_mixup", "neuron_regularization")),
        *({"kind": kind} for kind in ("domain_adaptation", "feature_range_reduction")),
        *VARIANT_CONFIGS,
    ],
    ids=format_config,
)
def test_record_level_dp_is_rejected_with_defenses_that_couple_records(config):
    with pytest.raises(fedmia.InputError, match=f"cannot be combined with {config['kind']}"):
        plan_study(create_scenario({**LOCAL_DP, "with": [config]}), 1)


@pytest.mark.parametrize(
    "config",
    [
        *VARIANT_CONFIGS,
        {"kind": "generated_data", "generator": "gan", "noise_multiplier": 1.0},
        {"kind": "order_preserving"},
        {"kind": "output_perturbation", "steps": 1},
        {"kind": "ensemble_exclusion", "shards": 2, "radius": 0.1},
    ],
    ids=format_config,
)
def test_tensors_stay_on_the_training_device(config):
    if config["kind"] == "generated_data":
        config = {**config, "steps": 1}
    federation = {"clients": 2, "rounds": 1, "local_steps": 1}
    plan = plan_study(create_scenario(speed_up_config(config), federation=federation), 1)
    with HostReadCounter():
        [result] = BatchWorker(plan)([TrialBatch(0, range(1))], torch.device("meta"))
    assert result.failure is None


def test_benchmark_and_manual_cover_every_defense():
    text = files("fedmia.scenarios").joinpath("defense-benchmark.toml").read_text(encoding="utf-8")
    benchmarked_kinds = {entry["kind"] for entry in tomllib.loads(text)["defenses"]}
    assert set(DEFAULT_DEFENSES) - benchmarked_kinds == {"augmentation"}
    manual = (Path(__file__).parents[2] / "docs/defenses.md").read_text(encoding="utf-8")
    first_table = manual.split("\n## ")[0]
    assert [kind for kind in KINDS if f"| `{kind}`" not in first_table] == []
