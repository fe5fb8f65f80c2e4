"""The generators of `generated_data`, with and without DP-SGD."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import binary_cross_entropy_with_logits

from fedmia.defenses.generated_data.energy import take_langevin_step
from fedmia.defenses.generated_data.gan import GanStack
from fedmia.defenses.generated_data.vae import VaeStack
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.feature_scale import FeatureScale
from fedmia.training.gradient_estimator import GradientEstimator
from fedmia.training.hooks import Hooks
from fedmia.training.optimizers import Adam
from tests.defenses.test_training_defenses import (
    TABLE,
    create_defense,
    create_federation,
    create_first_steps,
    create_preparation_context,
    create_trainer,
    train_model,
)
from tests.support import create_job, flatten_tensors, run_study, to_module

GENERATORS = ["vae", "gan", "energy", "autoencoder"]
PRIVATE_GENERATORS = ["vae", "gan", "autoencoder"]
IS_MEMBER = np.arange(300) < 60
SEPARABLE_TABLE = replace(
    TABLE, features=(0.5 * TABLE.features + 0.5 * (np.arange(36) // 9 == TABLE.labels[:, None]))
)
SEPARABLE_TABLE = replace(SEPARABLE_TABLE, features=SEPARABLE_TABLE.features.astype(np.float32))


def generate_dataset(generator, table=TABLE, steps=None, **mechanism):
    """Without `mechanism`, there is no DP."""
    context = create_preparation_context(table)
    settings = {}
    if mechanism:
        settings = {"noise_multiplier": 1}
        defaults = {"stage": "dataset", "sampling_rate": 0.25, "steps_per_round": steps}
        context.mechanisms = [Mechanism(**defaults | mechanism)]
    defense = create_defense("generated_data", generator=generator, steps=steps, **settings)
    return defense.prepare(context)[0]


def create_stack(stack_class):
    jobs = [create_job(create_federation((60, 9)), client, 1) for client in (0, 1)]
    return stack_class(create_trainer(), jobs, [*map(np.random.default_rng, (0, 1))], 3, 7)


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of every optimizer step, in order."""
    recorded_gradients = []
    step = Adam.step

    def record_step(self, weights, gradient):
        recorded_gradients.append(gradient[0].clone())
        step(self, weights, gradient)

    monkeypatch.setattr(Adam, "step", record_step)
    return recorded_gradients


def test_vae_gradient_matches_autograd():
    _, step = create_first_steps(Hooks())
    vae_stack = create_stack(VaeStack)
    noise = step.normal(3, by_record=True)
    actual = torch.zeros_like(vae_stack.weights)
    vae_stack.add_gradient(actual, step, noise.mT)
    is_record = step.record_mask[1] > 0
    encoder_size = vae_stack.encoder.size
    records = step.features[1, is_record]
    labels = step.targets[1].T[is_record]
    encoder = to_module(vae_stack.encoder, vae_stack.weights[1, :encoder_size])
    decoder = to_module(vae_stack.decoder, vae_stack.weights[1, encoder_size:])
    means, log_variances = encoder(torch.cat([records, labels], dim=1)).chunk(2, dim=1)
    posterior = Normal(means, (log_variances / 2).exp())
    reconstruction_logits = decoder(
        torch.cat([means + posterior.scale * noise[1, is_record], labels], dim=1)
    )
    reconstruction_loss = binary_cross_entropy_with_logits(
        reconstruction_logits, records, reduction="sum"
    )
    ((reconstruction_loss + kl_divergence(posterior, Normal(0, 1)).sum()) / len(records)).backward()
    expected = flatten_tensors(
        parameter.grad for parameter in (*encoder.parameters(), *decoder.parameters())
    )
    torch.testing.assert_close(actual[1], expected)


def test_gradient_penalty_matches_double_backpropagation():
    _, step = create_first_steps(Hooks())
    gan_stack = create_stack(GanStack)
    actual = gan_stack._compute_penalty_gradient(step.features, step.targets, step.record_mask)
    critic = to_module(gan_stack._critic, gan_stack._critic_weights[1])
    inputs = step.features[1].clone().requires_grad_()
    scores = (critic(inputs) * step.targets[1].T).sum()
    [input_gradients] = torch.autograd.grad(scores, inputs, create_graph=True)
    penalty = 10 * ((input_gradients.norm(dim=1) - 1).square() * step.record_mask[1]).sum()
    expected = torch.autograd.grad(penalty, critic.parameters(), materialize_grads=True)
    torch.testing.assert_close(actual[1], flatten_tensors(expected), atol=1e-4, rtol=1e-4)


def test_langevin_steps_have_the_stationary_variance_of_a_quadratic_energy():
    eta = 0.8
    samples = torch.zeros(20_000)
    for _ in range(30):
        samples = take_langevin_step(samples, samples, torch.randn(20_000), eta / 2, eta**0.5)
    assert samples.var() == pytest.approx(1 / (1 - eta / 4), rel=0.03)


def test_vae_matches_class_means():
    features = (0.5 * TABLE.features + 0.15 * TABLE.labels[:, None]).astype(np.float32)
    dataset = generate_dataset("vae", replace(TABLE, features=features))
    labels = dataset.targets.argmax(dim=1)
    assert labels.bincount().tolist() == (4 * np.bincount(TABLE.labels[IS_MEMBER])).tolist()
    for label in range(4):
        class_mean = dataset.features[labels == label].mean()
        assert class_mean == pytest.approx(0.25 + 0.15 * label, abs=0.03)


@pytest.mark.parametrize(
    ("generator", "mechanism"),
    [(name, {}) for name in GENERATORS]
    + [(name, {"steps": 400, "clip": 1, "noise_multiplier": 0.5}) for name in PRIVATE_GENERATORS],
    ids=str,
)
def test_samples_carry_the_classes_and_copy_no_member(generator, mechanism):
    features, targets = generate_dataset(generator, SEPARABLE_TABLE, **mechanism)
    predictions = features.view(-1, 4, 9).mean(dim=2).argmax(dim=1)
    assert (predictions == targets.argmax(dim=1)).float().mean() > 0.9
    members = torch.from_numpy(SEPARABLE_TABLE.features[IS_MEMBER])
    assert torch.cdist(features, members).min() > 0.2


def compute_nearest_sample_auc(samples):
    """The black-box attack of Chen et al. (CCS 2020): minus the distance to the nearest sample."""
    distances = torch.cdist(torch.from_numpy(SEPARABLE_TABLE.features), samples).amin(dim=1)
    return roc_auc_score(IS_MEMBER, -distances)


def test_nearest_sample_attack_is_perfect_on_copies_and_at_chance_on_private_gan_samples():
    assert compute_nearest_sample_auc(torch.from_numpy(SEPARABLE_TABLE.features[IS_MEMBER])) == 1
    assert compute_nearest_sample_auc(generate_dataset("gan", SEPARABLE_TABLE).features) < 0.9
    private_dataset = generate_dataset("gan", SEPARABLE_TABLE, 50, clip=1, noise_multiplier=20)
    # The standard deviation of the Mann–Whitney statistic under the null hypothesis.
    null_deviation = math.sqrt(301 / (12 * 60 * 240))
    assert compute_nearest_sample_auc(private_dataset.features) == pytest.approx(
        0.5, abs=3 * null_deviation
    )


@pytest.mark.parametrize("generator", GENERATORS)
def test_samples_are_equivariant_under_scaling(generator):
    features = (TABLE.features - TABLE.features.min(axis=0)) / np.ptp(TABLE.features, axis=0)
    features[:, :5] = features[:, :5].round()
    scales = np.geomspace(0.5, 50, 36, dtype=np.float32)
    scaled_table = replace(TABLE, features=features * scales - 3, scaling="none", image_shape=None)
    expected = generate_dataset(generator, replace(TABLE, features=features), 2).features
    actual = generate_dataset(generator, scaled_table, 2).features
    np.testing.assert_allclose((actual.numpy() + 3) / scales, expected, atol=2e-3)
    assert expected[:, :5].unique().tolist() == [0, 1]


def test_pickled_feature_scale_holds_no_rows():
    scale = pickle.loads(
        pickle.dumps(FeatureScale(replace(TABLE, scaling="none", image_shape=None)))
    )
    assert {name: array.shape for name, array in vars(scale).items()} == dict.fromkeys(
        ("minima", "spans", "is_binary"), (36,)
    )


def test_given_the_samples_the_model_does_not_depend_on_the_members():
    dataset = generate_dataset("gan", steps=3)

    class FixedSamples(Hooks):
        def prepare(self, context):
            return [dataset]

    other_table = replace(TABLE, features=1 - TABLE.features, labels=(TABLE.labels + 1) % 4)
    weights = train_model(create_defense("generated_data", generator="gan", steps=3))
    assert torch.equal(train_model(FixedSamples(), table=other_table), weights)


@pytest.mark.parametrize("generator", PRIVATE_GENERATORS)
def test_members_reach_private_samples_only_through_the_mechanism(generator, monkeypatch):
    add_batch_gradient = GradientEstimator.add_batch_gradient

    def add_only_noise(self, gradient, passes, step):
        record_mask = step.record_mask
        step.record_mask = 0 * record_mask
        add_batch_gradient(self, gradient, passes, step)
        step.record_mask = record_mask

    monkeypatch.setattr(GradientEstimator, "add_batch_gradient", add_only_noise)
    other_table = replace(
        TABLE,
        features=np.where(IS_MEMBER[:, None], TABLE.features.round(), TABLE.features),
        labels=np.where(IS_MEMBER, 0, TABLE.labels),
    )
    expected, actual = (
        generate_dataset(generator, table, 5, clip=1, noise_multiplier=1)
        for table in (TABLE, other_table)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("generator", PRIVATE_GENERATORS)
def test_replacing_a_member_moves_gradient_and_label_sums_by_at_most_twice_the_clip(
    generator, gradients, monkeypatch
):
    estimators = []
    initialize = GradientEstimator.__init__
    monkeypatch.setattr(
        GradientEstimator,
        "__init__",
        lambda self, *arguments: estimators.append(self) or initialize(self, *arguments),
    )
    other_table = replace(TABLE, features=TABLE.features.copy(), labels=TABLE.labels.copy())
    other_table.features[7] = 30
    other_table.labels[7] = (TABLE.labels[7] + 1) % 4
    sums = []
    for table in (TABLE, other_table):
        gradients.clear()
        generate_dataset(generator, table, 1, clip=0.1, sampling_rate=1)
        sums.append(60 * torch.cat([gradients[0], estimators[-1]._label_sums[0]]))
    assert 0.1 < (sums[0] - sums[1]).norm() <= 0.2


@pytest.mark.parametrize("generator", PRIVATE_GENERATORS)
@pytest.mark.parametrize("sampling_rate", [0.5, 1e-4])
def test_noise_has_the_mechanisms_deviation_even_on_empty_batches(
    generator, sampling_rate, gradients
):
    sums = []
    for noise_multiplier in (0, 3):
        gradients.clear()
        mechanism = {"noise_multiplier": noise_multiplier, "sampling_rate": sampling_rate}
        generate_dataset(generator, TABLE, 1, clip=0.5, **mechanism)
        sums.append(60 * sampling_rate * gradients[0])
    assert (sums[1] - sums[0]).std() == pytest.approx(1.5, rel=0.05)


def test_private_labels_follow_the_members_class_shares():
    table = replace(TABLE, labels=np.where(IS_MEMBER, np.arange(300) % 4 == 0, 3))
    targets = generate_dataset("vae", table, 100, clip=1, noise_multiplier=0.5).targets
    assert targets.mean(dim=0).tolist() == pytest.approx([0.75, 0.25, 0, 0], abs=0.08)


def test_epsilon_is_the_generators_and_independent_of_samples_and_rounds(scenario_dict):
    from opacus.accountants import PRVAccountant

    summary = run_study(
        scenario_dict,
        trials=1,
        game={"members": 40},
        training={"batch_size": 5},
        attacks=["loss", {"kind": "update_cosine", "observer": "server"}],
        defenses=[{"kind": "generated_data", "noise_multiplier": 2, "steps": 8, "samples": [1, 3]}],
        sweep={"federation.rounds": [1, 2]},
    ).summary.query("against == 'held_out'")
    accountant = PRVAccountant()
    accountant.history = [(2, 5 / 20, 8)]
    expected = accountant.get_epsilon(1e-5)
    assert summary["epsilon_add_remove"].tolist() == pytest.approx([expected] * 8, abs=0.02)
    assert summary["epsilon"].nunique() == 1
    assert summary["epsilon"].max() < math.inf
    assert summary["bound_applies"].all()
