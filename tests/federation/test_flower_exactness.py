"""Flower's strategies and mods produce the exact result, or are rejected with a specific error."""

import math

import numpy as np
import pytest
import torch

import fedmia
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import run_rounds
from tests.attacks.test_strong_attacks import run_active_attack
from tests.support import (
    Recorder,
    make_federation,
    make_game,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
)
from tests.training.test_backends import create_module_trainer

USER_MODULE = "tests.user_flower_code"
FLOWER_MODULE = "flwr.serverapp.strategy"
NO_RECORD_DP = {"clip": math.inf, "noise": 0}
CUSTOM_MOMENTUM = {"kind": f"{FLOWER_MODULE}:FedAvgM", "server_momentum": 0.9}


@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm", CUSTOM_MOMENTUM])
def test_server_perturbation_is_excluded_from_momentum(strategy):
    trainer = make_trainer(make_random_table(), learning_rate=0)
    federation = make_federation([9, 9], rounds=20, local_steps=1, strategy=strategy)
    initial_weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    perturbation = 0.5 * torch.eye(len(initial_weights))[0]
    transport = create_in_process_transport(trainer, [federation])
    [final_weights] = run_rounds(
        trainer, transport, compute_perturbation=lambda weights: perturbation
    )
    assert (final_weights - initial_weights).norm() == pytest.approx(10, abs=1e-2)


@pytest.mark.parametrize(
    "strategy", ["fedavgm", "fedadam", "fedyogi", f"{FLOWER_MODULE}:FedAdagrad"]
)
def test_running_statistics_are_averaged_under_server_optimizer(strategy):
    trainer = create_module_trainer(make_random_table(), factory="tests.user_models:batch_norm")
    federation = make_federation([30, 10], rounds=3, strategy=strategy, **NO_RECORD_DP)
    state_offset = trainer.model_spec.trained_size
    for views in Recorder(trainer, federation).rounds:
        expected = views.server.sent - torch.tensor([0.75, 0.25]) @ views.server.updates
        torch.testing.assert_close(
            views.participant.next_model[state_offset:], expected[state_offset:]
        )


def test_isolated_client_applies_proximal_term():
    trainer = make_trainer(make_random_table())
    options = {"rounds": 3, "strategy": {"kind": "fedprox", "proximal_mu": 5}}
    federation = make_federation([30, 20], **options)
    recorder = Recorder(trainer, federation)
    attack = fedmia.Attack.from_config({"kind": "isolation", "observer": "server"})
    transport = create_in_process_transport(trainer, [federation])
    run_active_attack(attack, np.arange(9), trainer, transport, recorder)
    view = recorder.rounds[-1].server
    expected = Recorder(trainer, make_federation([30, 0], **options)).final
    torch.testing.assert_close(view.sent - view.updates[0], expected)


@pytest.mark.parametrize("strategy", ["krum", f"{FLOWER_MODULE}:Krum"])
def test_krum_selection_matches_double_precision(strategy):
    trainer = make_trainer(make_random_table(), (256, 256), optimizer="sgd", learning_rate=0.001)
    federation = make_federation(
        [40] * 5, rounds=10, local_steps=2, strategy=strategy, **NO_RECORD_DP
    )
    for views in Recorder(trainer, federation).rounds:
        updates = views.server.updates.double()
        distances = (updates[:, None] - updates).square().sum(dim=2).sort().values
        step = views.server.sent - views.participant.next_model
        assert (updates - step).norm(dim=1).argmin() == distances[:, 1:4].sum(dim=1).argmin()


@pytest.mark.parametrize("strategy", ["fedavgm", "krum", "fedmedian", "fedyogi"])
def test_arrays_are_matched_by_key(strategy):
    trainer = make_trainer(make_random_table(), (5, 5))
    actual, expected = (
        train_federations(
            trainer, [make_federation([9, 20, 14], rounds=3, strategy=strategy, mods=[mod])]
        )
        for mod in (f"{USER_MODULE}:reorder_arrays", f"{USER_MODULE}:untouched")
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("federation", "message"),
    [
        (
            {"strategy": f"{USER_MODULE}:ExtraInstructions"},
            r"config\['lr'\], which they would ignore",
        ),
        (
            {"strategy": {"kind": f"{USER_MODULE}:ExtraInstructions", "record_name": "control"}},
            r"control\['lr'\]",
        ),
        (
            {"strategy": {"kind": f"{FLOWER_MODULE}:QFedAvg", "client_learning_rate": 0.1}},
            "train_loss",
        ),
        ({"mods": ["flwr.client.mod:secaggplus_mod"]}, "set federation.secure_aggregation"),
        ({"mods": ["flwr.client.mod:secagg_mod"]}, "set federation.secure_aggregation"),
        ({"strategy": f"{USER_MODULE}:Twice"}, "one message to each client"),
        ({"strategy": f"{USER_MODULE}:Shrinking", "clients": 1}, "Decrease its min_train_nodes"),
    ],
)
def test_unsupported_protocol_is_rejected_before_training(scenario_dict, federation, message):
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, federation=federation)


def test_instruction_is_accepted_only_if_mod_reads_it():
    def train_with_mod(mod):
        settings = {
            "strategy": f"{USER_MODULE}:ExtraInstructions",
            "mods": [f"{USER_MODULE}:{mod}"],
        }
        federation = make_federation([9, 9], rounds=1, **settings)
        return train_federations(make_trainer(make_random_table()), [federation])[0]

    assert not train_with_mod("scale_bias_by_lr")[40:48].any()
    with pytest.raises(RuntimeError, match=r"config\['lr'\], which they would ignore"):
        train_with_mod("untouched")


@pytest.mark.parametrize(
    ("settings", "expected_groups"),
    [
        ({"member_groups": ["2", "0", "3"]}, [2, 0, 3]),
        ({"kind": "biased", "bias": 0.7, "member_groups": ["1"]}, [1, 0]),
    ],
)
def test_client_ids_follow_order_of_member_groups(settings, expected_groups):
    group_sizes = [20] * (max(expected_groups) + 1)
    game = make_game(group_sizes, ("group", len(expected_groups)), **settings)
    for split in map(game.sample_split, range(8)):
        groups = [set(split.groups[row_indices]) for row_indices in split.get_members_by_client()]
        assert groups == [{group} for group in expected_groups]
