"""The batched averaging strategies, against Flower's classes."""

import pytest
import torch

from tests.support import (
    make_federation,
    make_random_table,
    make_trainer,
    train_federations,
    train_over_messages,
)


@pytest.mark.parametrize("central", [None, (0.5, 0.1)])
@pytest.mark.parametrize(
    "strategy",
    [
        "fedavg",
        {"kind": "fedprox", "proximal_mu": 2},
        {"kind": "fedavgm", "server_learning_rate": 0.7, "server_momentum": 0.6},
        {"kind": "fedavgm", "server_learning_rate": 1.3, "server_momentum": 0},
        {"kind": "fedadam", "eta": 0.03, "beta_1": 0.5, "beta_2": 0.8, "tau": 0.01},
        {"kind": "fedyogi", "eta": 0.03, "beta_1": 0.5, "beta_2": 0.8, "tau": 0.01},
    ],
    ids=str,
)
def test_stack_of_federations_matches_flower(strategy, central):
    trainer = make_trainer(make_random_table(), optimizer="sgd", learning_rate=0.2)
    options = {"rounds": 5, "local_steps": 2, "clients_per_round": 2, "strategy": strategy}
    federations = [
        make_federation([40, 9, 21], trial=trial, central=central, **options) for trial in (0, 1)
    ]
    for federation, weights in zip(
        federations, train_federations(trainer, federations), strict=True
    ):
        expected, _ = train_over_messages(trainer, federation)
        torch.testing.assert_close(weights, torch.from_numpy(expected))
