"""Every built-in attack, defense, task and way to train runs on a GPU, and repeats exactly."""

import numpy as np
import pandas as pd
import pytest

import fedmia
from tests.attacks.support import list_table_attacks
from tests.defenses import registry

pytestmark = pytest.mark.gpu

BASE_SCENARIO = {
    "trials": 2,
    "warmup": 2,
    "candidates": 300,
    "data": {"name": "digits"},
    "subpopulations": {"kind": "random"},
    "game": {"members": 200, "reserve": 0.1},
    "federation": {"clients": 4, "rounds": 3, "local_steps": 4},
    "model": {"hidden": [16]},
}
ROUND_ATTACKS = ["loss", {"kind": "update_cosine", "observer": "server"}]
DEFENSES = [
    *map(registry.create_default_config, registry.DEFAULT_DEFENSES),
    *registry.VARIANT_CONFIGS,
    {"kind": "central_dp", "epsilon": 8, "clip": "adaptive"},
    {"kind": "distributed_dp", "epsilon": 8, "bits": 16},
    {"kind": "generated_data", "generator": "gan", "epsilon": 8},
]
OVERRIDES = {
    "tuning": {"tuning": {}, "defenses": ["none", {"kind": "local_dp", "epsilon": 8}]},
    "scaffold": {"federation.strategy": "scaffold", "attacks": ROUND_ATTACKS},
    "local_layers": {"federation.local_layers": ["head"], "attacks": ROUND_ATTACKS},
    "fine_tuning": {"federation.fine_tune_epochs": 1},
    "train": {
        "federation": {"clients": 2, "rounds": 2, "train": "tests.user_training:train"},
    },
    "inversion": {"attacks": [{"kind": "gradient_inversion", "observer": "server"}]},
}


def assert_repeats_on_gpu(overrides):
    scenario = fedmia.Scenario(**BASE_SCENARIO).replace(overrides)
    first, second = (fedmia.run(scenario, workers=1, device="cuda") for _ in range(2))
    assert first.run["device"] != "cpu"
    assert first.trials["advantage"].notna().all()
    pd.testing.assert_frame_equal(first.trials, second.trials, check_exact=True)


@pytest.mark.parametrize(
    "attack", list_table_attacks(), ids=lambda item: f"{item.kind}-{item.observer}"
)
def test_attack(attack):
    inputs = ["loss", "entropy"] if attack.kind == "combined" else []
    assert_repeats_on_gpu({"attacks": [*inputs, attack.model_dump(exclude_unset=True)]})


@pytest.mark.parametrize("config", DEFENSES, ids=registry.format_config)
def test_defense(config):
    attacks = [{"kind": "loss", "observer": "service"}, *ROUND_ATTACKS]
    assert_repeats_on_gpu({"attacks": attacks, "defenses": [registry.speed_up_config(config)]})


@pytest.mark.parametrize("name", OVERRIDES)
def test_feature(name):
    assert_repeats_on_gpu(OVERRIDES[name])


@pytest.mark.parametrize(
    "defense", ["none", {"kind": "local_dp", "epsilon": 8}], ids=["none", "dp"]
)
@pytest.mark.parametrize("task", ["regression", "head", "lora", "all", "language_model"])
def test_task(task, defense, tmp_path):
    from tests.pretrained_models import make_reviews, save_checkpoint

    frame = make_reviews(240)
    data = {"frame": frame, "label": "label", "text": "review", "drop": ["site"]}
    overrides = {"defenses": [defense], "game.members": 40, "attacks": ROUND_ATTACKS}
    if task == "regression":
        values = np.random.default_rng(0).normal(size=len(frame))
        data |= {"frame": frame.assign(label=values), "task": task}
    elif task == "language_model":
        data = {"frame": frame[["review"]], "text": "review", "task": task}
        overrides["model"] = {"kind": "pretrained", "name": save_checkpoint(tmp_path, "gpt2")}
        overrides["attacks"] = ["token_loss", "min_k", "reference_ratio"]
    else:
        name = save_checkpoint(tmp_path, "bert")
        overrides["model"] = {"kind": "pretrained", "name": name, "trainable": task}
    assert_repeats_on_gpu({**overrides, "data": data})
