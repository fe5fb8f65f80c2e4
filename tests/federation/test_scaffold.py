"""SCAFFOLD against the paper's algorithm in NumPy and autograd."""

import numpy as np
import pytest
import torch

import fedmia
from fedmia.training.trainer import Trainer
from tests.federation.test_client_dp import NO_RECORD_DP
from tests.federation.test_mechanisms import make_distributed_federation
from tests.support import (
    Recorder,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    to_module,
    train_federations,
    train_over_messages,
)


@pytest.mark.parametrize(("strategy", "expected"), [("scaffold", 0.8), ("fedavg", 0.68988)])
def test_two_quadratics_converge_to_reference_value(strategy, expected):
    class Quadratics(fedmia.Defense):
        """The losses x²/2 at the client with 5 rows, and 2(x − 1)² at the one with 6."""

        def change_gradient(self, step, gradient):
            is_first = step.member_counts == 5
            gradient.copy_(torch.where(is_first, step.weights, 4 * (step.weights - 1)))

    hooks = [Quadratics(kind="quadratics")]
    trainer = make_trainer(make_random_table(), hooks=hooks, optimizer="sgd", learning_rate=0.05)
    # Client-level DP with a large clip and no noise gives the clients equal weights.
    federation = make_federation(
        [5, 6], rounds=30, strategy=strategy, local=(1e3, 0), **NO_RECORD_DP
    )
    assert train_federations(trainer, [federation]).numpy() == pytest.approx(expected, abs=1e-5)


def compute_gradient(trainer: Trainer, weights, row_indices):
    module = to_module(trainer.model_spec, weights)
    logits = module(trainer.features[row_indices])
    loss = torch.nn.functional.cross_entropy(logits, trainer.labels[row_indices])
    return flatten_tensors(torch.autograd.grad(loss, module.parameters()))


@pytest.mark.parametrize("central", [None, (1e3, 0)])
def test_rounds_and_server_view_match_slow_implementation(central):
    trainer = make_trainer(make_random_table(), optimizer="sgd", learning_rate=0.2)
    federation = make_federation(
        [30, 9, 20, 14],
        batch=100,
        rounds=6,
        local_steps=3,
        clients_per_round=4 if central else 2,
        strategy="scaffold",
        central=central,
        **NO_RECORD_DP,
    )
    counts = torch.tensor([federation.get_reported_count(index) for index in range(4)]).float()
    weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    variates = torch.zeros(4, len(weights))
    for views in Recorder(trainer, federation).rounds:
        server_variate = counts @ variates / counts.sum()
        models = []
        for client_id, observed in zip(views.server.clients, views.server.updates, strict=True):
            model = weights.clone()
            gradient_sum = 0
            for _ in range(3):
                gradient = compute_gradient(trainer, model, federation.members[client_id])
                model -= 0.2 * (gradient - variates[client_id] + server_variate)
                gradient_sum += gradient
            variates[client_id] += (weights - model) / (3 * 0.2) - server_variate
            models.append(model)
            torch.testing.assert_close(observed, 0.2 * gradient_sum)
        round_counts = counts[views.server.clients]
        weights = round_counts @ torch.stack(models) / round_counts.sum()
        torch.testing.assert_close(views.participant.next_model, weights)


@pytest.mark.parametrize(
    "options",
    [
        {"local_epochs": 1, "clients_per_round": 2},
        {"local": (0.3, 0.01)},
        {"central": (0.3, 0.01), "clients_per_round": 2},
        {"local_layers": ["head"]},
    ],
)
def test_messages_give_same_result_and_replies_contain_only_weights(options):
    trainer = make_trainer(make_random_table(), optimizer="sgd", learning_rate=0.1)
    federation = make_federation([60, 9, 35], rounds=4, strategy="scaffold", **options)
    final_weights, traffic = train_over_messages(trainer, federation)
    np.testing.assert_allclose(
        final_weights, train_federations(trainer, [federation])[0], atol=1e-5
    )
    assert all(list(reply) == ["arrays", "metrics"] for _, reply in traffic)


def test_noise_share_does_not_enter_client_variate():
    trainer = make_trainer(make_random_table(), (2000,), optimizer="sgd", learning_rate=0)
    federation = make_distributed_federation(
        [9] * 4, 1e3, 1e-3, rounds=2, settings={"strategy": "scaffold"}
    )
    _, traffic = train_over_messages(trainer, federation)
    updates = [
        request["arrays"]["weights"].numpy() - reply["arrays"]["weights"].numpy()
        for request, reply in traffic
    ]
    # Round 2 repeats the public mean of round 1, and nothing else of a client's first share.
    residuals = np.array(updates[4:]) - np.mean(updates[:4], axis=0)
    correlations = np.corrcoef(updates[:4], residuals)
    np.testing.assert_allclose(correlations, np.eye(8), atol=0.04)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"training": {"optimizer": "adam"}}, "requires training.optimizer='sgd'"),
        (
            {"federation": {"local_epochs": 1, "secure_aggregation": True}},
            "Set federation.local_steps",
        ),
        ({"federation": {"mods": ["tests.user_flower_code:untouched"]}}, "mods could change"),
        ({"defenses": [{"kind": "central_dp", "epsilon": 1, "clip": "adaptive"}]}, "fixed clip"),
    ],
)
def test_unsupported_combination_is_rejected(scenario_dict, sections, message):
    federation = {"strategy": "scaffold", **sections.get("federation", {})}
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, **{**sections, "federation": federation})
