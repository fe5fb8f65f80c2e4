"""The attacks that read the final weights, against closed forms and autograd."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.functional import cross_entropy, pad

import fedmia
from fedmia.attacks import Attack
from fedmia.attacks.self_influence import compute_log_influences
from fedmia.attacks.weight_displacement import compute_displacements
from fedmia.models.mlp import MlpSpec
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.frozen_model import FrozenModel
from tests.attacks.support import make_label_view, make_network_view
from tests.support import to_module


def create_model(model_spec, scale=1):
    weights = model_spec.create_initial_weights(np.random.default_rng(0))
    return FrozenModel(model_spec, scale * torch.from_numpy(weights))


@pytest.mark.parametrize(
    "model_spec",
    [
        MlpSpec((16, 7, 5, 3)),
        TorchModuleSpec(ModelSettings(kind="cnn", channels=(2,), hidden=(5,)), (1, 4, 4), 3),
        TorchModuleSpec(ModelSettings(factory="tests.user_models:mlp"), (16,), 3),
    ],
    ids=["mlp", "cnn", "module"],
)
def test_frozen_model_matches_autograd(model_spec):
    model = create_model(model_spec)
    features = torch.rand(9, 16)
    inputs = features.clone().requires_grad_()
    if isinstance(model_spec, MlpSpec):
        module = to_module(model_spec, model.weights)
        embeddings = module[:-1](inputs)
    else:
        module = model_spec.build_module()
        nn.utils.vector_to_parameters(model.weights.clone(), module.parameters())
        embeddings = module[:-1](inputs.view(9, *model_spec.input_shape))
    expected_logits = module[-1](embeddings)
    logits, backpropagate = model.linearize(features)
    torch.testing.assert_close(logits, expected_logits)
    create_model(model_spec, scale=2).linearize(features)
    for coefficients in torch.randn(2, 9, 3):
        [expected] = torch.autograd.grad(expected_logits, inputs, coefficients, retain_graph=True)
        torch.testing.assert_close(backpropagate(coefficients), expected)
    torch.testing.assert_close(model.compute_embeddings(features), embeddings)


def test_self_influence_of_a_constant_curvature_is_that_of_least_squares():
    """At p = 1/2 the two-class loss has the Hessian of r²/2, halved."""
    embeddings = torch.randn(50, 4)
    logits = torch.randn(50, 2)
    labels = torch.arange(50) % 2
    design = pad(embeddings, [0, 1], value=1).double()
    residuals = logits.softmax(dim=1)[:, 1] - labels
    inverse = torch.linalg.inv(design.T @ design / 50 / 2 + 0.01 * torch.eye(5))
    expected = 2 * residuals.square() * (design @ inverse * design).sum(dim=1)
    log_influences = compute_log_influences(
        (embeddings, logits), labels, (embeddings, torch.zeros(50, 2)), 0.01
    )
    torch.testing.assert_close(log_influences.exp(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("class_count", "damping", "tolerance"), [(2, 0.01, 1e-5), (4, 0.01, 0.35), (4, 1e6, 1e-5)]
)
def test_self_influence_matches_the_exact_hessian(class_count, damping, tolerance):
    """It is exact for 2 classes, and for a large damping, where it is ‖g‖² / λ."""
    embeddings = torch.randn(200, 3, dtype=torch.float64)
    design = pad(embeddings, [0, 1], value=1)
    weights = torch.randn(4 * class_count, dtype=torch.float64) / 2
    labels = torch.arange(200) % class_count

    def compute_losses(weights):
        return cross_entropy(design @ weights.view(4, -1), labels, reduction="none")

    hessian = torch.func.hessian(lambda weights: compute_losses(weights).mean())(weights)
    gradients = torch.func.jacrev(compute_losses)(weights)
    inverse = torch.linalg.inv(hessian + damping * torch.eye(len(weights)))
    rows = (embeddings, design @ weights.view(4, -1))
    errors = compute_log_influences(rows, labels, rows, damping)
    errors -= (gradients @ inverse * gradients).sum(dim=1).log()
    assert errors.square().mean().sqrt() < tolerance


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_self_influence_rejects_a_wide_output_layer_before_training(kind):
    scenario = fedmia.Scenario(
        data={"name": "digits"},
        subpopulations={"kind": "random"},
        model={"kind": kind, "hidden": [3000]},
        attacks=["self_influence"],
    )
    with pytest.raises(fedmia.InputError, match="at most 2,048 inputs, got 3,000"):
        fedmia.run(scenario)


def test_displacement_of_a_gaussian_mean_has_the_theoretical_advantage():
    """The model of N(m, Id) has the logit m·x − ‖m‖²/2, and the true mean's proxy has 0."""
    rng = np.random.default_rng(0)
    advantages = []
    for _ in range(200):
        records = torch.from_numpy(rng.normal(size=(200, 100)))
        mean = records[:100].mean(dim=0)
        logits = pad((records @ mean - mean @ mean / 2)[:, None], [0, 1])
        # The shift of all logits must have no effect.
        scores = compute_displacements(logits + 7, logits * 0, torch.zeros(200, dtype=torch.long))
        advantages.append((scores[:100] > 0).mean() - (scores[100:] > 0).mean())
    assert np.mean(advantages) == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.02)


@pytest.mark.parametrize(("norm", "dual_order"), [("l2", 2), ("linf", 1), ("l1", math.inf)])
@pytest.mark.parametrize("scaling", ["minmax", "none"])
def test_adversarial_distance_of_a_linear_model_is_exact(norm, dual_order, scaling):
    model = create_model(MlpSpec((6, 5)), scale=5)
    features = torch.randn(300, 6) * torch.arange(1, 7) / 3
    logits = model.compute_logits(features)
    labels = logits.argmax(dim=1)
    labels[:30] = (labels[:30] + 1) % 5
    view = make_network_view(features, labels, model, scaling=scaling)
    matrix = model.weights[:30].view(5, 6) * view.context.feature_spans
    gaps = logits.gather(1, labels[:, None]) - logits
    norms = torch.linalg.vector_norm(matrix[labels, None] - matrix, dual_order, dim=2)
    expected = (gaps / norms).nan_to_num(nan=math.inf).amin(dim=1).clamp(min=0)
    distances = Attack.from_config({"kind": "adversarial_distance", "norm": norm}).observe(view)
    np.testing.assert_allclose(distances, expected, atol=1e-5)
    if norm == "l2":
        label_view = make_label_view(
            features, labels, lambda inputs: model.compute_logits(inputs).argmax(1), scaling=scaling
        )
        assert (Attack.from_config("boundary").observe(label_view) >= distances - 1e-5).all()


def test_adversarial_distance_of_a_relu_network_is_near_that_of_a_grid_search():
    model = create_model(MlpSpec((2, 16, 3)), scale=4)
    features = torch.rand(60, 2) * 2 - 1
    labels = model.compute_logits(features).argmax(dim=1)
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 401)] * 2)
    is_other = model.compute_logits(grid).argmax(dim=1) != labels[:, None]
    expected = torch.cdist(features, grid).where(is_other, math.inf).amin(dim=1).numpy()
    view = make_network_view(features, labels, model)
    distances = Attack.from_config("adversarial_distance").observe(view)
    assert (1.02 * distances > expected - 0.03).all()
    assert np.median(np.abs(distances - expected)) < 0.03
