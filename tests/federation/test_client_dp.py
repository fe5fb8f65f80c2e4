"""Client-level DP, local and central, checked on the messages and on the models that result."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array
from scipy import stats

import fedmia
from tests.support import (
    Recorder,
    make_federation,
    make_random_table,
    make_trainer,
    read_weights,
    run_study,
    train_federations,
    train_over_messages,
)

NO_RECORD_DP = {"clip": math.inf, "noise": 0}
SCENARIO_DIRECTORY = Path(__file__).parents[2] / "scenarios"


def make_wide_trainer(learning_rate=0.5):
    return make_trainer(
        make_random_table(1100), (2000,), optimizer="sgd", learning_rate=learning_rate / 50
    )


def extract_updates(traffic):
    return np.array([read_weights(request) - read_weights(reply) for request, reply in traffic])


def get_first_round_updates(**defense):
    federation = make_federation([60, 9, 30], rounds=1, **NO_RECORD_DP, **defense)
    return extract_updates(train_over_messages(make_wide_trainer(), federation)[1])


@pytest.mark.parametrize("defense", ["local", "central"])
def test_reply_is_update_clipped_over_all_layers(defense):
    unclipped = get_first_round_updates()
    norms = np.linalg.norm(unclipped, axis=1, keepdims=True)
    clip = float(np.median(norms))
    sent_updates = get_first_round_updates(**{defense: (clip, 0 if defense == "local" else 5)})
    np.testing.assert_allclose(sent_updates, unclipped * np.minimum(1, clip / norms), atol=2e-7)
    assert norms.min() < clip < norms.max()


def test_local_dp_noise_has_configured_deviation():
    noise = get_first_round_updates(local=(0.01, 3)) - get_first_round_updates(local=(0.01, 0))
    assert noise.std(axis=1) == pytest.approx([0.03] * 3, rel=0.02)
    assert stats.kstest(noise.ravel() / 0.03, "norm").pvalue > 1e-3


def test_local_dp_noise_is_independent_across_clients_and_rounds():
    federation = make_federation([20, 20], rounds=2, local=(1, 1), **NO_RECORD_DP)
    noise = extract_updates(train_over_messages(make_wide_trainer(0), federation)[1])
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.03


def test_central_dp_clips_after_local_dp_noise():
    sent_updates = get_first_round_updates(local=(0.01, 3), central=(0.5, 1))
    assert np.linalg.norm(sent_updates, axis=1) == pytest.approx([0.5] * 3, rel=1e-4)


@pytest.mark.parametrize("defense", ["local", "central"])
def test_reply_contains_no_member_count_or_loss(defense):
    federation = make_federation([60, 9], rounds=1, **NO_RECORD_DP, **{defense: (1, 1)})
    for _, reply in train_over_messages(make_wide_trainer(), federation)[1]:
        assert list(reply) == ["arrays", "metrics"]
        assert dict(reply["metrics"]) == {"num-examples": 1}
    assert Recorder(make_wide_trainer(), federation).rounds[0].server.member_counts is None


def test_central_dp_weights_clients_equally():
    federation = make_federation([1000, 10, 10, 10], rounds=1, central=(0.01, 0), **NO_RECORD_DP)
    [views] = Recorder(make_wide_trainer(), federation).rounds
    assert views.server.updates.norm(dim=1).tolist() == pytest.approx([0.01] * 4, rel=1e-3)
    step = views.participant.sent - views.participant.next_model
    torch.testing.assert_close(step, views.server.updates.sum(dim=0) / 4, atol=1e-7, rtol=0)


def test_server_clips_unclipped_reply():
    federation = make_federation([20] * 4, rounds=1, central=(0.01, 0), **NO_RECORD_DP)

    def replace_with_unclipped_reply(reply, request):
        reply.content["arrays"]["weights"] = Array(read_weights(request.content) + 1)
        return [reply]

    final_weights, _ = train_over_messages(
        make_wide_trainer(), federation, tamper=replace_with_unclipped_reply
    )
    global_step = final_weights - federation.create_initial_weights(make_wide_trainer().model_spec)
    assert np.linalg.norm(global_step) == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("learning_rate", [0, 0.5])
def test_central_dp_divides_by_expected_client_count_and_adds_noise_every_round(learning_rate):
    federation = make_federation(
        [10] * 8,
        rounds=100,
        local_steps=1,
        clients_per_round=2,
        central=(0.02, 0.25),
        **NO_RECORD_DP,
    )
    rounds = Recorder(make_wide_trainer(learning_rate), federation).rounds
    assert {0, 1, 2, 3} <= {len(views.server.clients) for views in rounds}
    noise = np.array(
        [
            views.participant.sent
            - views.participant.next_model
            - views.server.updates.sum(dim=0) / 2
            for views in rounds
        ]
    )
    assert noise.std(axis=1) == pytest.approx([0.02 * 0.25 / 2] * 100, rel=0.03)
    assert np.abs(np.corrcoef(noise) - np.eye(100)).max() < 0.04


def test_central_sampling_is_poisson_and_independent_of_empty_clients():
    federation = make_federation(
        [3] * 50 + [0] * 50, clients_per_round=20, rounds=4000, central=(1, 1)
    )
    round_sizes = np.array(
        [len(federation.sample_participants(round_number)) for round_number in federation.rounds]
    )
    assert (round_sizes.mean(), round_sizes.var()) == pytest.approx((10, 8), rel=0.07)


def test_server_optimizer_is_applied_after_noise():
    strategy = {"kind": "fedavgm", "server_learning_rate": 3, "server_momentum": 0}
    baseline = make_federation([10, 10], rounds=1, central=(1, 1), **NO_RECORD_DP)
    tripled = make_federation([10, 10], rounds=1, central=(1, 1), **NO_RECORD_DP, strategy=strategy)
    initial_weights = torch.from_numpy(
        baseline.create_initial_weights(make_wide_trainer().model_spec)
    )
    steps = [
        train_federations(make_wide_trainer(0), [federation])[0] - initial_weights
        for federation in (baseline, tripled)
    ]
    torch.testing.assert_close(steps[1], 3 * steps[0])


def test_epsilon_matches_closed_form_and_only_central_dp_is_amplified_by_sampling(scenario_dict):
    """Noise 4 over 20 unsampled rounds is ε = 11.48, or 4.9833 for add/remove."""
    summary = run_study(
        scenario_dict,
        trials=1,
        federation={"clients": 10, "rounds": 20, "local_steps": 3},
        defenses=[
            {"kind": "local_dp", "unit": "client", "noise_multiplier": 4},
            {"kind": "central_dp", "noise_multiplier": 4},
        ],
        sweep={"federation.clients_per_round": [10, 2]},
    ).summary.drop_duplicates("cell")
    unsampled = summary[["epsilon", "epsilon_add_remove", "bound_mechanism"]][:3].to_numpy()
    np.testing.assert_allclose(unsampled, [[11.48, 4.9833, 0.7364]] * 3, rtol=2e-3)
    assert summary["sampling_rate"].tolist() == [1, 1, 1, 0.2]
    assert summary["epsilon"].iloc[3] < 2.5


def test_client_level_bound_applies_where_record_level_bound_does_not():
    scenario = fedmia.Scenario.from_file(
        SCENARIO_DIRECTORY / "client-level-bound.toml", {"defenses.epsilon": 0.25}
    )
    _, record, *client_level = (
        fedmia.run(scenario).summary.query("against == 'outsiders'").itertuples()
    )
    assert ("mechanism" in record.exceeds, record.bound_applies) == (True, False)
    assert [(row.exceeds, row.bound_applies) for row in client_level] == [("", True)] * 2
    assert [row.bound_mechanism for row in client_level] == pytest.approx([0.030] * 2, abs=1e-3)
