"""User-defined Flower strategies and client mods."""

import math
import random
import shutil

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.federation.flower.server import build_strategy
from tests import user_flower_code
from tests.support import (
    Recorder,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
)

USER_MODULE = "tests.user_flower_code"


def train_final_weights(**settings):
    federation = make_federation([30, 12, 21], rounds=3, **settings)
    return train_federations(make_trainer(make_random_table()), [federation])[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": f"{USER_MODULE}:Shrinking"},
        {"strategy": "flwr.serverapp.strategy:FedAvg"},
        {"mods": [f"{USER_MODULE}:untouched"]},
    ],
)
def test_identity_strategy_or_mod_matches_fedavg(settings):
    np.testing.assert_allclose(train_final_weights(**settings), train_final_weights(), atol=1e-5)


def test_strategy_receives_arguments_and_named_layers():
    weights = train_final_weights(strategy={"kind": f"{USER_MODULE}:Shrinking", "factor": 0})
    assert (weights[:40].any(), weights[40:].all()) == (False, True)


def test_mod_receives_partition_id_and_retains_state():
    trainer = make_trainer(make_random_table(), (3000,), learning_rate=0)
    federation = make_federation([9] * 3, rounds=2, local_steps=1, mods=[f"{USER_MODULE}:noisy"])
    biases = [
        views.server.updates[:, 15000:18000] for views in Recorder(trainer, federation).rounds
    ]
    np.testing.assert_allclose(
        np.std(biases, axis=2), [[0, 0.01, 0.02], [0, 0.02, 0.04]], rtol=0.05
    )
    assert abs(np.corrcoef(biases[0][1], biases[1][1])[0, 1]) < 0.08


def test_random_user_code_is_reproducible_has_no_guarantee_and_restores_global_rng(scenario_dict):
    scenario_dict["federation"] |= {"clients": 4, "mods": [f"{USER_MODULE}:noisy"]}
    scenario_dict["federation"]["strategy"] = {
        "kind": f"{USER_MODULE}:Shrinking",
        "fraction_train": 0.5,
    }
    state = random.getstate()
    serial_summary, parallel_summary = (
        run_study(scenario_dict, workers=workers, trials=9).summary for workers in (1, 2)
    )
    pd.testing.assert_frame_equal(serial_summary, parallel_summary, check_exact=True)
    assert random.getstate() == state
    assert set(serial_summary["epsilon"]) == {math.inf}


@pytest.mark.parametrize("name", ["user_module:Shrinking", "user_module.py:Shrinking"])
def test_reference_is_resolved_relative_to_scenario_file(tmp_path, name):
    shutil.copy(user_flower_code.__file__, tmp_path / "user_module.py")
    (tmp_path / "a.toml").write_text(f'data.name = "rand"\nfederation.strategy = "{name}"')
    strategy = fedmia.Scenario.from_file(tmp_path / "a.toml").federation.strategy
    assert build_strategy(strategy).factor == 1
    (tmp_path / "user_module.py").write_text(
        (tmp_path / "user_module.py").read_text().replace("factor=1.0", "factor=2.0")
    )
    assert build_strategy(strategy).factor == 2


@pytest.mark.parametrize(
    ("federation", "message"),
    [
        ({"strategy": "absent:Thing"}, "cannot load absent:Thing: ModuleNotFoundError"),
        ({"strategy": "pathlib:Path"}, "does not return a flwr"),
        ({"strategy": {"kind": f"{USER_MODULE}:Shrinking", "facter": 1}}, "cannot build .*facter"),
        ({"strategy": f"{USER_MODULE}:OwnLoop"}, "overrides start"),
        ({"mods": ["noisy"]}, "federation.mods.0: should be written module:name"),
        ({"strategy": f"{USER_MODULE}:Shrinking"}, "would void the guarantee of central_dp"),
    ],
)
def test_invalid_user_code_is_rejected_before_training(scenario_dict, federation, message):
    defense = {"kind": "central_dp", "epsilon": 1} if "central_dp" in message else "none"
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, federation=federation, defenses=[defense])


@pytest.mark.parametrize(
    ("federation", "message"),
    [
        ({"strategy": f"{USER_MODULE}:Personal"}, "differ from the global model"),
        ({"mods": [f"{USER_MODULE}:again"]}, "train only once"),
        (
            {"mods": [f"{USER_MODULE}:broken"]},
            "client 0 in round 1 of trial -1 failed: .*disk is gone",
        ),
    ],
)
def test_protocol_violation_fails_cell_with_cause(scenario_dict, federation, message):
    attacks = [{"kind": "loss_series", "observer": "server"}]
    with pytest.raises(fedmia.StudyError, match=message):
        run_study(scenario_dict, attacks=attacks, federation=federation)
