"""The built-in strategies, compared with reference implementations."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import cross_entropy

from fedmia.defenses.digestive import Digestive
from fedmia.federation.strategies import Strategy
from tests.support import (
    Recorder,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    to_module,
    train_federations,
    train_over_messages,
)

KINDS = [kind for kind in Strategy.kinds if kind != "custom"]
MEMBER_COUNTS = [50, 9, 30, 21, 14]


def create_reference_aggregator(kind):
    """Return the published aggregation rule, a function of the sent and the clients' models."""
    state = {"first_moment": 0, "second_moment": 0, "round": 0}

    def aggregate_models(sent_weights, models):
        delta = np.average(models, axis=0, weights=MEMBER_COUNTS) - sent_weights
        state["round"] += 1
        if kind == "fedavgm":
            state["first_moment"] = 0.9 * state["first_moment"] + delta
            return sent_weights + state["first_moment"]
        if kind in ("fedadam", "fedyogi"):
            state["first_moment"] = 0.9 * state["first_moment"] + 0.1 * delta
            difference = state["second_moment"] - delta**2
            state["second_moment"] -= 0.01 * (
                difference if kind == "fedadam" else delta**2 * np.sign(difference)
            )
            # Flower's FedAdam corrects for bias, counting the rounds from 2.
            power = state["round"] + 1
            rate = (
                0.1 * math.sqrt(1 - 0.99**power) / (1 - 0.9**power) if kind == "fedadam" else 0.01
            )
            return sent_weights + rate * state["first_moment"] / (
                np.sqrt(state["second_moment"]) + 1e-3
            )
        distances = np.sort(np.square(models[:, None] - models).sum(axis=2), axis=1)
        return {
            "fedmedian": np.median(models, axis=0),
            "fedtrimmedavg": stats.trim_mean(models, 0.25),
            "krum": models[distances[:, 1:4].sum(axis=1).argmin()],
        }.get(kind, sent_weights + delta)

    return aggregate_models


@pytest.mark.parametrize("kind", KINDS)
def test_strategy_matches_published_algorithm(kind):
    federation = make_federation(MEMBER_COUNTS, rounds=3, strategy=kind)
    aggregate_models = create_reference_aggregator(kind)
    recorder = Recorder(make_trainer(make_random_table()), federation)
    for views in recorder.rounds:
        sent_weights = views.server.sent.double().numpy()
        expected = aggregate_models(sent_weights, sent_weights - views.server.updates.numpy())
        np.testing.assert_allclose(views.participant.next_model, expected, atol=2e-5)
    assert recorder.final.dtype == torch.float32


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fedprox_clients_add_proximal_term(optimizer):
    table = make_random_table(16)
    strategy = {"kind": "fedprox", "proximal_mu": 2}
    trainer = make_trainer(table, optimizer=optimizer, learning_rate=0.1)
    federation = make_federation([16], rounds=1, clip=math.inf, noise=0, strategy=strategy)
    initial_weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    module = to_module(trainer.model_spec, initial_weights)
    optimizer_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]
    torch_optimizer = optimizer_class(module.parameters(), 0.1)
    for _ in range(10):
        torch_optimizer.zero_grad()
        loss = cross_entropy(module(trainer.features), trainer.labels)
        displacement = torch.nn.utils.parameters_to_vector(module.parameters()) - initial_weights
        (loss + 2 / 2 * displacement.square().sum()).backward()
        torch_optimizer.step()
    [trained_weights] = train_federations(trainer, [federation])
    torch.testing.assert_close(
        trained_weights, flatten_tensors(module.parameters()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "defense"),
    [
        *(({"strategy": kind}, None) for kind in KINDS),
        ({"local": (0.1, 0.1), "strategy": "fedmedian"}, None),
        ({"central": (0.1, 0.1), "clients_per_round": 1, "strategy": "fedprox"}, None),
        ({"local": (0.1, 0.1), "central": (0.1, 0.1)}, None),
        ({"clip": math.inf, "noise": 0, "central": (0.1, 0.1)}, Digestive(width=4)),
    ],
)
def test_client_app_matches_stacked_training(settings, defense):
    trainer = make_trainer(make_random_table(), front=defense, optimizer="sgd")
    federations = [
        make_federation(
            MEMBER_COUNTS, trial=trial, **{"rounds": 4, "clients_per_round": 4, **settings}
        )
        for trial in (0, 1)
    ]
    for federation, stacked_weights in zip(
        federations, train_federations(trainer, federations), strict=True
    ):
        np.testing.assert_allclose(
            train_over_messages(trainer, federation)[0], stacked_weights, atol=5e-5
        )
