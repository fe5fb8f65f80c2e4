"""User modules: valid ones train as in PyTorch, and leaking ones are rejected."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import fedmia
from fedmia.core.errors import PrivacyError
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec, get_tensors
from fedmia.training import module_checks
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.backends.module.runner import ModuleRunner
from fedmia.training.module_checks import find_module_errors, sample_records
from fedmia.training.settings import TrainingSettings
from fedmia.training.trainer import Trainer
from tests.layers import PRIVATE_LAYERS
from tests.support import (
    CPU,
    flatten_tensors,
    make_federation,
    make_random_table,
    run_study,
    train_federations,
)

TABLE = make_random_table(12)
RECORD = frozenset({"record"})
CLIENT = frozenset({"client"})
NO_DP = frozenset()
DEVICES = [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)]


def create_model_settings(*layers, **arguments):
    return {"factory": "tests.layers:build_module", "args": {"layers": layers, **arguments}}


def create_trainer(*layers, table=TABLE, device=CPU, hooks=(), **arguments):
    model_spec = TorchModuleSpec(
        ModelSettings(**create_model_settings(*layers, **arguments)), (5,), 2
    )
    settings = TrainingSettings(optimizer="sgd", learning_rate=0.5)
    return Trainer(table, model_spec, settings, device, hooks=hooks)


def find_errors(trainer, units):
    return find_module_errors(trainer.model_spec, sample_records(trainer.features), units)


def load_module(model_spec, weights):
    runner = ModuleRunner(model_spec, CPU, "train")
    runner.bind_weights(weights.clone().cpu())
    return runner.module


def compute_record_gradients(module, table=TABLE):
    losses = (
        cross_entropy(module(torch.tensor(features)[None]), torch.tensor([label]))
        for features, label in zip(table.features, table.labels, strict=True)
    )
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.stack(
        [
            flatten_tensors(torch.autograd.grad(loss, parameters, materialize_grads=True))
            for loss in losses
        ]
    )


def train_one_step(trainer, clip):
    federation = make_federation([12], batch=12, rounds=1, local_steps=1, clip=clip, noise=0)
    initial_weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    return initial_weights, train_federations(trainer, [federation])[0].cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layer", sorted(PRIVATE_LAYERS.keys() - {"offset", "attention", "stochastic"})
)
def test_dp_sgd_equals_a_loop_over_records(layer, device):
    trainer = create_trainer(layer, device=device)
    initial_weights, actual = train_one_step(trainer, clip=0.3)
    gradients = compute_record_gradients(load_module(trainer.model_spec, initial_weights))
    clipped = gradients * (0.3 / gradients.norm(dim=1, keepdim=True)).clamp(max=1)
    torch.testing.assert_close(
        actual, initial_weights - 0.5 * clipped.mean(dim=0), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [*PRIVATE_LAYERS, "spectral", "legacy_spectral"])
def test_analyzer_gradient_norms_match_autograd(layer, device):
    trainer = create_trainer(layer, device=device)
    assert find_errors(trainer, RECORD if layer in PRIVATE_LAYERS else NO_DP) == []
    _, weights = train_one_step(trainer, clip=math.inf)
    expected = compute_record_gradients(load_module(trainer.model_spec, weights).eval())
    weights = weights.to(device)
    gradient_analyzer = create_analyzer(trainer.model_spec, weights)
    statistics = gradient_analyzer.compute_pairwise_statistics(
        0.5 * weights[None], trainer.features, trainer.labels
    ).cpu()
    torch.testing.assert_close(statistics[0, :, 2], expected.norm(dim=1), atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_backward_pass_reuses_per_record_dropout_masks(device):
    runner = ModuleRunner(create_trainer("offset").model_spec, device, "train")
    logits, backward = runner.forward_records(torch.ones(20, 5, device=device))
    torch.rand(7, device=device)  # A loss hook may advance the generator.
    gradients = dict(zip(runner.parameters, backward(torch.ones_like(logits)), strict=True))
    # The gradient of the last layer's weight is its input.
    inputs = gradients["2.weight"].view(20, 2, -1)[:, 0]
    torch.testing.assert_close(runner.module[2](inputs), logits)
    assert len(logits.unique(dim=0)) > 3


def test_a_single_logit_trains_on_the_binary_cross_entropy():
    trainer = create_trainer(output_count=1)
    initial_weights, actual = train_one_step(trainer, clip=math.inf)
    module = load_module(trainer.model_spec, initial_weights)
    loss = binary_cross_entropy_with_logits(module(trainer.features)[:, 0], trainer.labels.float())
    expected = initial_weights - 0.5 * flatten_tensors(
        torch.autograd.grad(loss, list(module.parameters()))
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(train_one_step(trainer, clip=1e6)[1], expected)
    assert find_errors(trainer, RECORD) == []
    assert "sigmoid" in find_errors(create_trainer(output_count=1, sigmoid=True), NO_DP)[0]


@pytest.mark.parametrize("layer", ["spectral", "buffer", "frozen", "max_norm", "cache"])
def test_without_dp_state_evolves_as_in_pytorch_and_is_federated(layer):
    trainer = create_trainer(layer)
    assert find_errors(trainer, NO_DP) == []
    initial_weights, actual = train_one_step(trainer, clip=math.inf)
    module = load_module(trainer.model_spec, initial_weights)
    cross_entropy(module(trainer.features), trainer.labels).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    tensors = get_tensors(module)
    torch.testing.assert_close(
        actual, flatten_tensors(tensors[name] for name in trainer.model_spec.shapes)
    )
    torch.testing.assert_close(train_one_step(trainer, clip=math.inf)[1], actual)


@pytest.mark.parametrize(
    ("layer", "units", "message"),
    [
        ("max_norm", RECORD, "'1.table' (Embedding); remove max_norm"),
        ("spectral", RECORD, "remove the normalization"),
        ("spectral", CLIENT, "remove the normalization"),
        ("sequence_first", RECORD, "in the layer '1' (Recurrent), a record's output depends"),
        ("gated", RECORD, "in the layer '1' (Mixing)"),
        ("large_batch", RECORD, "in the layer '1' (Mixing)"),
        ("cumulative", RECORD, "in the layer '1' (Mixing)"),
        ("batch_size", RECORD, "the size of its batch"),
        ("buffer", CLIENT, "'1.buffer'"),
        ("frozen", CLIENT, "'1.frozen'"),
        ("trained", RECORD, "'1.trained'"),
        ("large_weights", RECORD, "'1.trained'"),
        ("attribute", CLIENT, "'1.attribute'"),
        ("cache", RECORD, "'1.last_mean'"),
        ("global", RECORD, "'class GlobalState'"),
        ("attribute", NO_DP, "'1.attribute' changes in the forward pass"),
        ("counter", NO_DP, "'1.call_count' changes in the forward pass"),
    ],
)
def test_leaking_layer_is_rejected_by_name(layer, units, message):
    [error] = find_errors(create_trainer(layer), units)
    assert message in error


@pytest.mark.parametrize("layer", ["trained", "attribute", "max_norm"])
def test_training_detects_state_changes_without_initial_check(layer):
    with pytest.raises(PrivacyError):
        train_one_step(create_trainer(layer), clip=1.0)


def test_the_trained_weights_are_verified(scenario_dict, monkeypatch):
    monkeypatch.setattr(module_checks, "_PERTURBATION_STDS", (0.0,))
    monkeypatch.setattr(module_checks, "_find_batch_size_dependence", lambda *_: ())
    with pytest.raises(fedmia.StudyError, match=r"at the trained weights, in the layer '1'"):
        run_study(
            scenario_dict,
            trials=1,
            model=create_model_settings("gated"),
            defenses=[{"kind": "local_dp", "noise_multiplier": 1}],
        )


def test_prediction_changes_no_weight():
    trainer = create_trainer("max_norm")
    weights = torch.from_numpy(trainer.model_spec.create_initial_weights(np.random.default_rng(0)))
    expected = weights.clone()
    trainer.compute_logits(weights, trainer.features)
    assert torch.equal(weights, expected)


def test_a_module_whose_backward_pass_fails_is_rejected_before_training():
    [error] = find_errors(create_trainer("in_place", "in_place"), NO_DP)
    assert "modified by an inplace operation" in error
