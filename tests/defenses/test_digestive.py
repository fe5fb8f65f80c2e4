"""Digestive networks and their attack variants."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

import fedmia
from fedmia.defenses.digestive import Digestive
from fedmia.defenses.digestive.surrogate import SurrogateEstimator
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.spec import ClientKey
from fedmia.planning.plan import plan_study
from fedmia.training.input_transform import TRANSFORM_STATE, bind_feature_scale, transform_all_rows
from tests.support import (
    CPU,
    create_job,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    read_weights,
    run_study,
    to_module,
    train_over_messages,
)

NO_PRIVACY = {"clip": math.inf, "noise": 0}


def transform_with_module(module, features, table, max_change):
    means = torch.from_numpy(table.features.mean(axis=0))
    deviations = torch.from_numpy(table.features.std(axis=0))
    return features + max_change * deviations * module((features - means) / deviations).tanh()


def train_networks(trainer, federation):
    transport = create_in_process_transport(trainer, [federation])
    [weights] = run_rounds(trainer, transport)
    client_keys = [ClientKey(0, client) for client in range(len(federation.members))]
    return weights, transport.read_client_states(TRANSFORM_STATE, client_keys)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("distance_weight", "depth"), [(0, 1), (0.7, 2), (0.7, 0)])
def test_joint_training_over_rounds_matches_autograd(optimizer, distance_weight, depth):
    defense = Digestive(
        distance_weight=distance_weight,
        width=6,
        depth=depth,
        max_change=1.5,
        learning_rate=0.02,
        inner_learning_rate=0.005,
    )
    table = make_random_table()
    deviations = torch.from_numpy(table.features.std(axis=0))
    trainer = make_trainer(table, front=defense, optimizer=optimizer, learning_rate=0.05)
    federation = make_federation([50, 12], rounds=3, local_epochs=2, **NO_PRIVACY)
    transport = create_in_process_transport(trainer, [federation])
    client_keys = [ClientKey(0, 0), ClientKey(0, 1)]
    initial_states = transport.read_client_states(TRANSFORM_STATE, client_keys)
    [trained_weights] = run_rounds(trainer, transport)

    weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    transforms = [to_module(defense.front.create_spec(5), state) for state in initial_states]
    for round_number in federation.rounds:
        weighted_sum = 0
        for client, transform in enumerate(transforms):
            shared_model = to_module(trainer.model_spec, weights)
            job = create_job(federation, client, round_number)
            optimizer_class = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]
            *inner_parameters, output_bias = transform.parameters()
            torch_optimizers = [
                optimizer_class(shared_model.parameters(), 0.05),
                torch.optim.Adam(inner_parameters, 0.005),
                torch.optim.Adam([output_bias], 0.02),
            ]
            for batch in trainer.sample_batches([job]):
                row_indices = batch.rows[batch.record_mask > 0]
                features = trainer.features[row_indices]
                outputs = transform_with_module(transform, features, table, 1.5)
                losses = cross_entropy(
                    shared_model(outputs), trainer.labels[row_indices], reduction="none"
                )
                losses = losses - distance_weight * mse_loss(
                    outputs / deviations, features / deviations, reduction="none"
                ).mean(dim=1)
                (losses.sum() / job.expected_batch_size).backward()
                for torch_optimizer in torch_optimizers:
                    torch_optimizer.step()
                    torch_optimizer.zero_grad()
            weighted_sum += len(job.rows) * flatten_tensors(shared_model.parameters())
        weights = weighted_sum / 62
    torch.testing.assert_close(trained_weights, weights, atol=1e-4, rtol=0)
    expected = torch.stack([flatten_tensors(transform.parameters()) for transform in transforms])
    torch.testing.assert_close(
        transport.read_client_states(TRANSFORM_STATE, client_keys), expected, atol=1e-4, rtol=0
    )


def test_only_the_shared_weights_and_the_count_are_sent():
    trainer = make_trainer(make_random_table(), front=Digestive())
    for request, reply in train_over_messages(
        trainer, make_federation([30, 30], rounds=2, **NO_PRIVACY)
    )[1]:
        assert {name: list(record) for name, record in reply.items()} == {
            "arrays": ["weights"],
            "metrics": ["num-examples"],
        }
        assert (
            read_weights(reply).shape == read_weights(request).shape == (trainer.model_spec.size,)
        )


@pytest.mark.parametrize("owner_indices", [[0] * 700, [3, 0, 3, 1], [*range(5)] * 9 + [2] * 600])
def test_rows_are_transformed_by_their_owner_network(owner_indices):
    table = make_random_table(features=3)
    transform = bind_feature_scale(Digestive(width=4, max_change=1).front, table.features)
    rng = np.random.default_rng(0)
    transform_weights = torch.from_numpy(
        np.stack([transform.initialize_weights(3, rng) for _ in range(5)])
    )
    features = torch.rand(len(owner_indices), 3)
    owner_indices = rng.permutation(owner_indices)
    modules = [to_module(transform.create_spec(3), weights) for weights in transform_weights]
    expected = torch.stack(
        [
            transform_with_module(modules[owner], row, table, 1)
            for owner, row in zip(owner_indices, features, strict=True)
        ]
    )
    torch.testing.assert_close(
        transform.transform_rows(transform_weights, owner_indices, features),
        expected,
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("seed", range(3))
def test_change_is_bounded_and_follows_any_scaling_of_the_features(seed):
    rng = np.random.default_rng(seed)
    features = rng.lognormal(size=(200, 6)).astype(np.float32)
    features[:, 0] = 0.1
    factors = (10 ** rng.uniform(-3, 6, 6)).astype(np.float32)
    transform = Digestive(max_change=0.7).front
    weights = torch.from_numpy(transform.initialize_weights(6, rng))

    def compute_changes(inputs):
        bound_transform = bind_feature_scale(transform, inputs)
        return transform_all_rows(bound_transform, weights, torch.tensor(inputs)).numpy() - inputs

    changes = compute_changes(features)
    np.testing.assert_allclose(
        compute_changes((features - 3) * factors) / factors, changes, atol=1e-4
    )
    assert not changes[:, 0].any()
    assert 0.3 < np.abs(changes[:, 1:] / features[:, 1:].std(axis=0)).max() <= 0.7 + 1e-5


def test_distance_increases_with_its_weight():
    distances = []
    for distance_weight in (0, 0.1, 10):
        trainer = make_trainer(
            make_random_table(), front=Digestive(distance_weight=distance_weight)
        )
        _, [weights] = train_networks(trainer, make_federation([100], rounds=10, **NO_PRIVACY))
        outputs = transform_all_rows(trainer.input_transform, weights, trainer.features)
        distances.append(float(mse_loss(outputs, trainer.features)))
    assert distances[0] < distances[1] < distances[2]


def test_default_keeps_the_accuracy_on_digits_and_changes_the_records():
    scenario = fedmia.Scenario(
        data={"name": "digits"},
        federation={"clients": 10},
        defenses=["none", {"kind": "digestive", "surrogate_steps": 1}],
        trials=3,
    )
    summary = fedmia.run(scenario, workers=1).summary
    accuracies = summary.groupby("defense")["held_out_accuracy"].first()
    assert accuracies["digestive"] > accuracies["none"] - 0.05 > 0.85
    cell_plan = plan_study(scenario, 1)[1]
    trainer = cell_plan.create_trainer(CPU)
    federation = cell_plan.create_federation(0, cell_plan.game.sample_split(0))
    features = trainer.features
    for weights in train_networks(trainer, federation)[1]:
        outputs = transform_all_rows(trainer.input_transform, weights, features)
        assert mse_loss(outputs, features) > 0.5**2 * features.var(dim=0).mean()


def test_regression_is_learned_through_the_networks():
    features = np.random.default_rng(0).normal(size=(400, 8))
    frame = pd.DataFrame(features).add_prefix("x").assign(y=features.sum(axis=1))
    scenario = fedmia.Scenario(
        data={"frame": frame, "label": "y", "task": "regression", "scaling": "standard"},
        subpopulations={"kind": "random"},
        federation={"rounds": 10},
        defenses=[{"kind": "digestive", "surrogate_steps": 1}],
        trials=1,
    )
    summary = fedmia.run(scenario, workers=1).summary
    assert summary["held_out_rmse"].max() < 0.7 * frame["y"].std()


def test_surrogate_starts_from_the_identity_and_fits_the_shared_model_without_modifying_it():
    table = make_random_table()
    defense = Digestive()
    table.labels[:] = table.features[:, 0] > 0.5
    trainer = make_trainer(table, front=defense)
    federation = make_federation([100], **NO_PRIVACY)
    weights, _ = train_networks(trainer, federation)
    expected_weights = weights.clone()
    estimator = SurrogateEstimator(trainer, [federation], defense.surrogate_steps)

    def transform_table():
        return transform_all_rows(trainer.input_transform, estimator.weights[0], trainer.features)

    assert torch.equal(transform_table(), trainer.features)
    estimator.fit_final(weights[None])
    logits = trainer.compute_logits(weights, transform_table())
    assert (logits.argmax(dim=1) == trainer.labels).float().mean() > 0.98
    assert torch.equal(weights, expected_weights)
    assert trainer.input_transform.distance_weight == defense.distance_weight


def test_three_variants_are_reported_and_a_memorizing_network_reveals_membership(noise, tmp_path):
    results = run_study(
        noise,
        tmp_path / "out",
        attacks=["loss", "blind", {"kind": "update_cosine", "observer": "server"}],
        federation={"clients": 2, "rounds": 4, "local_steps": 60},
        defenses=[{"kind": "digestive", "surrogate_steps": 30, "inner_learning_rate": 0.01}],
    )
    frame = results.summary.query("against == 'held_out'").set_index(["attack", "knowledge"])
    variant_names = ("raw", "surrogate", "own")
    assert list(frame.index) == [
        *(("loss", name) for name in variant_names),
        ("blind", ""),
        *(("update_cosine", name) for name in variant_names),
    ]
    advantages = frame.loc["loss", "advantage"]
    assert advantages["own"] > max(0.6, advantages["raw"] + 0.3)
    assert frame["member_accuracy"].min() > 0.9
    assert {"model.loss.own", "server.update_cosine.raw", "model.blind"} < set(results.scores(0))
