"""The round loop: averaging, seeds, client sampling and client failures."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import Error, Message, MetricRecord, RecordDict

from fedmia.core.errors import ClientError, TrainingError
from fedmia.federation.flower import grid
from fedmia.federation.settings import FederationSettings
from fedmia.federation.stack import FederationStack
from tests.support import (
    CPU,
    create_job,
    make_federation,
    make_random_table,
    make_trainer,
    read_weights,
    train_federations,
    train_over_messages,
)


def create_echo_reply(request):
    return RecordDict(
        {"arrays": request.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    )


def test_stacked_training_matches_sequential_averaging():
    trainer = make_trainer(make_random_table(), optimizer="adam")
    federations = [
        make_federation(
            [90, 5, 0, 40, 1], trial=trial, rounds=3, clients_per_round=3, local_epochs=2
        )
        for trial in (-1, 0, 1)
    ]
    for federation, stacked_weights in zip(
        federations, train_federations(trainer, federations), strict=True
    ):
        weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
        for round_number in (1, 2, 3):
            weighted_sum = 0
            member_count = 0
            for client_id in federation.sample_participants(round_number):
                client_weights = weights[None].clone()
                trainer.train(client_weights, [create_job(federation, client_id, round_number)])
                weighted_sum += len(federation.members[client_id]) * client_weights[0]
                member_count += len(federation.members[client_id])
            weights = weighted_sum / member_count
        torch.testing.assert_close(stacked_weights, weights)


def test_reply_noise_has_configured_deviation():
    trainer = make_trainer(make_random_table(), (2000,), optimizer="sgd", learning_rate=0.5)
    noiseless, noisy = (
        make_federation([64, 64], clip=0.3, noise=noise, rounds=2, local_steps=1)
        for noise in (0, 2)
    )
    # Echoing the requests makes both rounds start from the same weights.
    options = {"tamper": lambda _, request: [Message(create_echo_reply(request), reply_to=request)]}
    noisy_traffic, noiseless_traffic = (
        train_over_messages(trainer, federation, **options)[1] for federation in (noisy, noiseless)
    )
    noises = [
        read_weights(noisy_reply) - read_weights(noiseless_reply)
        for (_, noisy_reply), (_, noiseless_reply) in zip(
            noisy_traffic, noiseless_traffic, strict=True
        )
    ]
    assert np.std(noises, axis=1) == pytest.approx([0.5 * 2 * 0.3 / 16] * 4, rel=0.02)
    assert np.abs(np.corrcoef(noises) - np.eye(4)).max() < 0.03


def test_reply_contains_only_weights_and_member_count():
    trainer = make_trainer(make_random_table())
    federation = make_federation([30])
    _, [(_, reply), *_] = train_over_messages(trainer, federation)
    assert {name: list(record) for name, record in reply.items()} == {
        "arrays": ["weights"],
        "metrics": ["num-examples"],
    }


def test_seeds_are_unique_in_large_federation():
    federation = make_federation([1] * 1000, rounds=150)
    stack = FederationStack([federation], CPU)
    seeds = []
    for round_number in federation.rounds:
        jobs = stack.create_jobs(np.arange(1000), round_number)
        seeds += [jobs.batch_seeds, jobs.noise_seeds]
        seeds += [stack.get_release_seeds(ids, round_number) for ids in (None, np.arange(1000))]
    seeds = (np.concatenate(seeds) % 2**32).tolist()
    assert len(set(seeds)) == len(seeds)


def test_client_sampling_is_exact_uniform_and_independent_of_global_rng():
    federation = make_federation([3] * 100 + [0], clients_per_round=29, rounds=400)
    client_ids_by_round = [
        federation.sample_participants(round_number) for round_number in federation.rounds
    ]
    random.random()
    np.testing.assert_array_equal(client_ids_by_round[0], federation.sample_participants(1))
    assert {len(set(client_ids)) for client_ids in client_ids_by_round} == {29}
    participation_counts = np.bincount(np.concatenate(client_ids_by_round))
    assert len(participation_counts) == 100
    assert np.abs(participation_counts - 116).max() < 40


@pytest.mark.parametrize(
    ("member_count", "expected_rate", "expected_steps"),
    [(1, 1, 3), (5, 1, 3), (49, 32 / 49, 3), (500, 0.064, 45)],
)
def test_sampling_rate_and_step_count_depend_on_member_count(
    member_count, expected_rate, expected_steps
):
    mechanism = FederationSettings(local_epochs=3, rounds=7).create_base_mechanism(member_count, 32)
    assert (mechanism.sampling_rate, mechanism.steps) == (expected_rate, 7 * expected_steps)


def test_divergence_error_identifies_client():
    trainer = make_trainer(make_random_table(), (8, 8), optimizer="sgd", learning_rate=1e30)
    with pytest.raises(TrainingError, match="client 0 in round 1 of trial 4 diverged"):
        train_federations(trainer, [make_federation([50], clip=np.inf, noise=0, trial=4)])


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda _, request: [Message(Error(0, "boom"), reply_to=request)], "client 0 .* boom"),
        (lambda *_: [], "client 0 in round 1 of trial 0 did not reply"),
    ],
)
def test_failed_or_missing_reply_raises_client_error(tamper, message):
    with pytest.raises(ClientError, match=message):
        train_over_messages(
            make_trainer(make_random_table()), make_federation([20, 20]), tamper=tamper
        )


def test_wait_for_nodes_times_out(monkeypatch):
    monkeypatch.setattr(grid, "JOIN_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(ClientError, match="only 1 of 2 nodes joined"):
        grid.GridTransport(
            grid.LocalGrid(1), make_trainer(make_random_table()), [make_federation([9, 9])]
        )


def test_importing_federation_disables_flower_telemetry():
    code = "import fedmia.federation.rounds, flwr.supercore.telemetry as t; "
    code += "print(t.FLWR_TELEMETRY_ENABLED)"
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("FLWR_")
    }
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"0"
