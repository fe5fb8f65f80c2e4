"""The definitions of the distillation variants, the penalties and the data transformations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import mutual_info_score
from torch.nn.functional import cross_entropy

import fedmia
from fedmia.core.errors import PrivacyError
from fedmia.defenses.feature_range_reduction import compute_mutual_information
from fedmia.defenses.neuron_regularization import compute_imbalance
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.backends.network import create_network
from fedmia.training.hooks import Hooks
from fedmia.training.small_networks import apply_hidden_layers
from fedmia.training.step import Step
from tests.defenses.test_training_defenses import (
    INITIAL_WEIGHTS,
    RESERVE_INDICES,
    TABLE,
    create_defense,
    create_federation,
    create_first_steps,
    create_preparation_context,
    create_trainer,
    train_model,
)
from tests.support import (
    create_job,
    flatten_tensors,
    make_federation,
    run_study,
    to_module,
    train_federations,
)

CNN_SPEC = TorchModuleSpec(ModelSettings(kind="cnn", channels=(3, 4), hidden=(5,)), (1, 6, 6), 4)
PCKD = {"assignment": "folds", "models": 5, "left_out": 2, "epochs": 4}


def prepare_dataset(kind, table=TABLE, **settings):
    [dataset] = create_defense(kind, **settings).prepare(create_preparation_context(table))
    return dataset


def test_pckd_without_soft_labels_is_plain_training():
    actual = train_model(create_defense("selena", **PCKD, soft_weight=0), optimizer="sgd")
    torch.testing.assert_close(actual, train_model(optimizer="sgd"), atol=1e-6, rtol=0)


@pytest.mark.parametrize("pretraining_epochs", [0, 5])
def test_pckd_soft_label_depends_on_its_own_label_only_after_pretraining(pretraining_epochs):
    labels = TABLE.labels.copy()
    labels[7] = (labels[7] + 1) % 4
    before, after = (
        prepare_dataset("selena", table, **PCKD, pretraining_epochs=pretraining_epochs).targets
        for table in (TABLE, replace(TABLE, labels=labels))
    )
    assert torch.equal(before[7], after[7]) == (pretraining_epochs == 0)
    assert not torch.equal(before, after)


def test_folds_are_equal_and_each_is_left_out_of_the_same_teachers():
    mask = create_defense("selena", **PCKD)._sample_left_out_mask(60, np.random.default_rng(0))
    patterns, counts = np.unique(mask, axis=1, return_counts=True)
    assert counts.tolist() == [12] * 5
    assert patterns.sum(axis=0).tolist() == patterns.sum(axis=1).tolist() == [2] * 5


def test_one_unmasked_generation_is_the_teachers_prediction():
    tasks = [(0, np.arange(60), np.arange(200, 300))]
    [expected] = create_preparation_context().predict_with_teachers(tasks, 30)
    actual = prepare_dataset("distillation", generations=1, top_k=4, reserve_share=1)
    assert torch.equal(actual.targets, expected)


def test_distillation_masks_labels_and_selects_the_lowest_entropies():
    targets = prepare_dataset("distillation").targets
    masked_targets = targets * (targets >= targets.topk(2).values[:, 1:])
    torch.testing.assert_close(
        prepare_dataset("distillation", top_k=2).targets,
        masked_targets / masked_targets.sum(dim=1, keepdim=True),
    )
    row_indices = np.sort(stats.entropy(targets, axis=1).argsort()[:25])
    dataset = prepare_dataset("distillation", reserve_share=0.25)
    np.testing.assert_array_equal(dataset.features, TABLE.features[RESERVE_INDICES][row_indices])
    assert torch.equal(dataset.targets, targets[row_indices])


def test_later_generations_learn_the_teachers_labels_and_not_the_reserves():
    table = replace(TABLE, labels=np.where(np.arange(300) < 60, 2, 0))
    dataset = prepare_dataset("distillation", table, generations=3, epochs=5, top_k=2)
    assert dataset.targets[:, 2].min() > 0.9


def test_recursive_mixup_at_depth_one_is_mixup_and_labels_sum_to_one():
    mixup_weights = train_model(create_defense("mixup"))
    assert torch.equal(train_model(create_defense("recursive_mixup", depth=1)), mixup_weights)
    assert not torch.equal(train_model(create_defense("recursive_mixup")), mixup_weights)
    _, step = create_first_steps(create_defense("recursive_mixup", depth=3))
    targets = step.targets.mT[step.record_mask > 0]
    torch.testing.assert_close(targets.sum(dim=1), torch.ones(len(targets)))
    assert (targets > 0).sum(dim=1).max() > 2


def test_ear_at_zero_strength_is_plain_training():
    ear = create_defense("adversarial", loss="least_squares", strength=0)
    expected = train_model(optimizer="sgd")
    torch.testing.assert_close(train_model(ear, optimizer="sgd"), expected, atol=1e-6, rtol=0)


def test_ear_attack_outputs_one_half_on_identically_distributed_inputs():
    ear = create_defense("adversarial", loss="least_squares")
    outputs = []

    class Spy(Hooks):
        def change_losses(self, step, logits, losses):
            attack_outputs = ear._apply_attack(step.client_state, logits.detach(), step.targets)
            outputs.append(float(step.mean(attack_outputs)))
            return losses

    source_indices = np.arange(300) % 20  # The members and the reserve repeat the same 20 rows.
    table = replace(
        TABLE, features=TABLE.features[source_indices], labels=TABLE.labels[source_indices]
    )
    train_model(ear, Spy(), table=table, steps=150, learning_rate=0)
    assert np.mean(outputs[50:]) == pytest.approx(0.5, abs=0.03)


def test_damia_ignores_member_labels_and_at_zero_strength_their_features():
    is_member = np.arange(300) < 60
    relabeled = replace(TABLE, labels=(TABLE.labels + is_member) % 4)
    moved = replace(
        TABLE, features=np.where(is_member[:, None], 1 - TABLE.features, TABLE.features)
    )
    damia = create_defense("domain_adaptation")
    source_only = create_defense("domain_adaptation", strength=0)
    assert torch.equal(train_model(damia, table=relabeled), train_model(damia))
    assert torch.equal(train_model(source_only, table=moved), train_model(source_only))
    assert (train_model(damia, table=moved) - train_model(damia)).abs().max() > 1e-3


def test_damia_gradient_matches_autograd():
    damia = create_defense("domain_adaptation", strength=7)
    job = create_job(create_federation(), 0, 1)
    step = Step(create_trainer(damia), [job], INITIAL_WEIGHTS[None].clone(), None)
    step.begin_step(next(create_trainer().sample_batches([job])))
    is_record = step.record_mask[0] > 0
    source = step.features[0, is_record]
    members = step.round_state["member_features"][0, is_record]
    module = to_module(step.model_spec, INITIAL_WEIGHTS)
    discrepancy = (module[:2](source).mean(0) - module[:2](members).mean(0)).square().sum()
    loss = cross_entropy(module(source), step.targets[0].T[is_record]) + 7 * discrepancy
    expected = flatten_tensors(torch.autograd.grad(loss * len(source) / 16, module.parameters()))
    actual = train_model(damia, steps=1, optimizer="sgd", learning_rate=1)
    torch.testing.assert_close(INITIAL_WEIGHTS - actual, expected, atol=1e-5, rtol=0)


def test_imbalance_of_known_outputs():
    assert compute_imbalance(torch.tensor([1.0, 2, 3, 4])) == 4


def test_neuron_regularization_matches_a_loop_over_records():
    trainer = create_trainer()
    module = to_module(trainer.model_spec, INITIAL_WEIGHTS)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    history = [[] for _ in range(4)]
    for batch in trainer.sample_batches([create_job(create_federation(local_steps=5), 0, 1)]):
        row_indices = batch.rows[batch.record_mask > 0]
        labels = trainer.labels[row_indices]
        hidden = module[:2](trainer.features[row_indices])
        logits = module[2](hidden)
        for probabilities, label in zip(logits.detach().softmax(1), labels, strict=True):
            history[label].append(probabilities)
        means = torch.stack([torch.stack(history[label]).mean(0) for label in labels])
        imbalance = (hidden[:, :32].sum(1) - hidden[:, 32:].sum(1)).square().sum() / 64
        variance = (logits.softmax(1) - means).square().sum()
        loss = cross_entropy(logits, labels, reduction="sum") + 0.5 * imbalance + 20 * variance
        optimizer.zero_grad()
        (loss / 16).backward()
        optimizer.step()
    defense = create_defense("neuron_regularization", balance_weight=0.5, variance_weight=20)
    actual = train_model(defense, steps=5, optimizer="sgd", learning_rate=0.1)
    torch.testing.assert_close(actual, flatten_tensors(module.parameters()), atol=1e-5, rtol=0)


def test_hidden_layers_of_a_cnn_stack_match_the_module():
    modules = [CNN_SPEC.build_module(seed) for seed in (0, 1)]
    weights = torch.stack([flatten_tensors(module.parameters()) for module in modules])
    features = torch.rand(2, 7, 36)
    outputs = apply_hidden_layers(CNN_SPEC, weights, features)
    for layer_outputs, stop in zip(outputs, (3, 6, 9), strict=True):
        for module, inputs, actual in zip(modules, features, layer_outputs, strict=True):
            torch.testing.assert_close(actual, module[:stop](inputs.view(7, 1, 6, 6)).flatten(1))


def test_hidden_outputs_are_rejected_under_record_level_dp():
    class ActivationPenalty(Hooks):
        def change_losses(self, step, logits, losses):
            return losses + step.compute_hidden_outputs(step.features)[0].sum(dim=2)

    with pytest.raises(PrivacyError, match="not clipped"):
        train_federations(create_trainer(ActivationPenalty()), [make_federation([20], rounds=1)])


def test_spatial_dropout_drops_whole_channels_and_matches_autograd():
    modules = [CNN_SPEC.build_module(seed) for seed in (0, 1)]
    weights = torch.stack([flatten_tensors(module.parameters()) for module in modules])
    features = torch.rand(2, 7, 36)
    masks = {count: 2.0 * (torch.rand(2, 7, count) < 0.5) for count in (3, 4)}
    network = create_network(CNN_SPEC, weights)
    network.mask_sampler = masks.get
    actual = torch.zeros_like(weights)
    state = network.backward(2 * network.forward(features))
    network.add_gradient_sum(network.split_parameters(actual), state, scale=torch.ones(2, 7))
    for index, module in enumerate(modules):
        images = module[:3](features[index].view(7, 1, 6, 6)) * masks[3][index, ..., None, None]
        logits = module[6:](module[3:6](images) * masks[4][index, ..., None, None])
        expected = torch.autograd.grad(logits.square().sum(), module.parameters())
        torch.testing.assert_close(actual[index], flatten_tensors(expected))


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        ({"kind": "dropout", "spatial": True}, {}, 'requires model.kind = "cnn"'),
        ({"kind": "dropout"}, {"kind": "cnn"}, "requires spatial = true"),
        ({"kind": "neuron_regularization"}, {"hidden": []}, "with a hidden layer"),
        ({"kind": "neuron_regularization", "with": [{"kind": "digestive"}]}, {}, "cannot combine"),
        (
            {"kind": "label_smoothing", "with": [{"kind": "domain_adaptation"}]},
            {},
            "cannot combine",
        ),
        ({"kind": "domain_adaptation"}, {}, "game.reserve"),
        ({"kind": "generated_data", "generator": "autoencoder"}, {}, "game.reserve"),
        ({"kind": "generated_data", "generator": "energy", "epsilon": 1}, {}, "does not support"),
    ],
)
def test_unsupported_settings_are_rejected(config, model, message):
    scenario = {"data": {"name": "digits"}, "subpopulations": {"kind": "random"}, "model": model}
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario, defenses=[config])


def test_range_reduction_coarsens_only_the_most_informative_features():
    features = TABLE.features.copy()
    features[:, [3, 20]] = (features[:, [3, 20]] + TABLE.labels[:, None]) / 4
    table = replace(TABLE, features=features)
    actual = prepare_dataset("feature_range_reduction", table, share=2 / 36).features.numpy()
    assert np.flatnonzero((actual != features[:60]).any(axis=0)).tolist() == [3, 20]
    for column in (3, 20):
        order = features[:60, column].argsort()
        expected = features[order, column].reshape(4, 15).mean(axis=1).repeat(15)
        np.testing.assert_allclose(actual[order, column], expected, rtol=1e-6)


def test_mutual_information_matches_scikit_learn_on_binary_features():
    features = (TABLE.features < np.linspace(0.02, 0.98, 36)).astype(np.float32)
    expected = [mutual_info_score(column, TABLE.labels) for column in features.T]
    actual = compute_mutual_information(features, TABLE.labels, 4)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    "config", [{"kind": "feature_noise"}, {"kind": "domain_adaptation", "source": "noisy_members"}]
)
def test_feature_noise_is_relative_to_the_feature_ranges(config):
    defense = create_defense(**config, deviation=0.3)
    features = TABLE.features * np.geomspace(0.01, 100, 36, dtype=np.float32) - 5
    before, after = create_first_steps(
        defense, replace(TABLE, features=features, scaling="none", image_shape=None)
    )
    noise = (after.features - before.features)[before.record_mask > 0].numpy()
    assert stats.kstest((noise / np.ptp(features, axis=0) / 0.3).ravel(), "norm").pvalue > 0.001
