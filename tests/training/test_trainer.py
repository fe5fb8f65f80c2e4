"""Local training and batch sampling, with Opacus and PyTorch as references."""

import math

import numpy as np
import pytest
import torch
from opacus.grad_sample import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch.nn.functional import cross_entropy

from fedmia.models.mlp import MlpSpec
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.backends.batched import products
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.job import LocalTrainingJob
from fedmia.training.streams import NoiseStreams
from tests.support import flatten_tensors, make_random_table, make_trainer, to_module

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def create_job(row_indices, sampling_rate, step_count, *, clip=math.inf, noise=0.0, seed=0):
    mechanism = Mechanism(
        clip=clip, noise_multiplier=noise, sampling_rate=sampling_rate, steps_per_round=step_count
    )
    return LocalTrainingJob(
        np.asarray(row_indices), mechanism, batch_seed=2 * seed, noise_seed=2 * seed + 1
    )


def create_initial_weights(trainer, model_count):
    rng = np.random.default_rng(1)
    stack = np.stack([trainer.model_spec.create_initial_weights(rng) for _ in range(model_count)])
    return torch.from_numpy(stack).to(trainer.device)


def collect_batches(trainer, jobs, job_index=0):
    return [
        batch.rows[job_index][batch.record_mask[job_index] > 0].cpu()
        for batch in trainer.sample_batches(jobs)
        if job_index < len(batch.rows)
    ]


def train_with_opacus(trainer, table, weights, job, monkeypatch):
    """Train one job with Opacus, on fedmia's batches and standard normal samples."""
    module = GradSampleModule(to_module(trainer.model_spec, weights), loss_reduction="mean")
    optimizer_class = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[trainer.settings.optimizer]
    optimizer = DPOptimizer(
        optimizer_class(module.parameters(), lr=trainer.settings.learning_rate),
        noise_multiplier=job.mechanism.noise_multiplier,
        max_grad_norm=job.mechanism.clip,
        expected_batch_size=job.mechanism.sampling_rate * len(job.rows),
    )
    standard_noise = NoiseStreams([job.noise_seed], [1.0], weights.device)
    noise_samples = []
    monkeypatch.setattr(
        "opacus.optimizers.optimizer._generate_noise",
        lambda std, reference, **_: std * noise_samples.pop(0).view_as(reference),
    )
    features = torch.from_numpy(table.features)
    labels = torch.from_numpy(table.labels)
    for row_indices in collect_batches(trainer, [job]):
        noise = torch.empty(1, len(weights))
        standard_noise.fill(noise)
        noise_samples += noise[0].split([parameter.numel() for parameter in module.parameters()])
        optimizer.zero_grad()
        cross_entropy(module(features[row_indices]), labels[row_indices]).backward()
        optimizer.step()
    return flatten_tensors(module.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("hidden", [(), (7,), (16, 9, 5)])
@pytest.mark.parametrize("clip", [0.05, 1.0, 100.0])
def test_clipped_sums_match_opacus(hidden, clip, device):
    table = make_random_table(40, classes=3)
    trainer = make_trainer(table, hidden, torch.device(device), optimizer="sgd", learning_rate=1)
    jobs = [create_job(range(25), 1, 1, clip=clip), create_job(range(25, 40), 1, 1, clip=clip)]
    weights = 2 * create_initial_weights(trainer, 2)
    initial_stack = weights.cpu().clone()
    trainer.train(weights, jobs)
    for initial_weights, final_weights, job in zip(initial_stack, weights.cpu(), jobs, strict=True):
        module = GradSampleModule(
            to_module(trainer.model_spec, initial_weights), loss_reduction="sum"
        )
        optimizer = DPOptimizer(
            torch.optim.SGD(module.parameters(), lr=1),
            noise_multiplier=0,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        logits = module(torch.from_numpy(table.features[job.rows]))
        cross_entropy(logits, torch.from_numpy(table.labels[job.rows]), reduction="sum").backward()
        optimizer.clip_and_accumulate()
        expected = flatten_tensors(parameter.summed_grad for parameter in module.parameters())
        torch.testing.assert_close(
            (initial_weights - final_weights) * len(job.rows), expected, atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize("hidden", [(), (12, 6)])
@pytest.mark.parametrize(("optimizer", "learning_rate"), [("sgd", 0.3), ("adam", 0.01)])
def test_weights_match_opacus_after_several_steps(hidden, optimizer, learning_rate, monkeypatch):
    table = make_random_table(200, classes=3)
    trainer = make_trainer(table, hidden, optimizer=optimizer, learning_rate=learning_rate)
    jobs = [
        create_job(range(100), 0.2, 12, clip=0.7, noise=1.5, seed=1),
        create_job(range(100, 190), 0.3, 7, clip=0.4, noise=0.6, seed=2),
        create_job(range(190, 200), 1.0, 3, clip=1.1, noise=2.0, seed=3),
    ]
    weights = create_initial_weights(trainer, 3)
    initial_stack = weights.clone()
    trainer.train(weights, jobs)
    for initial_weights, final_weights, job in zip(initial_stack, weights, jobs, strict=True):
        expected = train_with_opacus(trainer, table, initial_weights, job, monkeypatch)
        assert (expected - initial_weights).abs().max() > 0.01
        torch.testing.assert_close(final_weights, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_non_private_training_matches_torch(optimizer_class):
    table = make_random_table(100)
    trainer = make_trainer(
        table, (9,), optimizer=optimizer_class.__name__.lower(), learning_rate=0.05
    )
    jobs = [create_job(range(100), 0.2, 70)]
    weights = create_initial_weights(trainer, 1)
    module = to_module(trainer.model_spec, weights[0])
    optimizer = optimizer_class(module.parameters(), lr=0.05)
    features = torch.from_numpy(table.features)
    labels = torch.from_numpy(table.labels)
    for row_indices in collect_batches(trainer, jobs):
        optimizer.zero_grad()
        (
            cross_entropy(module(features[row_indices]), labels[row_indices], reduction="sum") / 20
        ).backward()
        optimizer.step()
    trainer.train(weights, jobs)
    torch.testing.assert_close(
        weights[0], flatten_tensors(module.parameters()), atol=1e-4, rtol=1e-3
    )
    torch.testing.assert_close(
        trainer.compute_logits(weights[0], features), module(features), atol=1e-3, rtol=1e-3
    )


def test_layers_are_clipped_together():
    """Each layer's gradient has norm 1, so per-layer clipping would leave a total norm of √2."""
    model_spec = MlpSpec((1, 1, 1))
    gradient = torch.zeros(1, 4)
    network = DenseStack(model_spec, torch.tensor([[1.0, 0.0, 1.0, 0.0]]))
    network.forward(torch.ones(1, 1, 1))
    logit_gradients = torch.full((1, 1, 1), 0.5**0.5)
    ones = torch.ones(1, 1)
    network.add_gradient_sum(
        model_spec.split_layers(gradient), network.backward(logit_gradients), scale=ones, clip=ones
    )
    assert gradient[0].tolist() == pytest.approx([0.5] * 4, abs=1e-5)


def test_batches_are_poisson():
    step_count = 6000
    trainer = make_trainer(make_random_table(300))
    batches = collect_batches(trainer, [create_job(range(200, 300), 0.1, step_count)])
    inclusion_counts = np.zeros((step_count, 300), dtype=int)
    for step, row_indices in enumerate(batches):
        np.add.at(inclusion_counts[step], row_indices.numpy(), 1)
    assert len(batches) == step_count
    assert inclusion_counts.max() == 1
    assert not inclusion_counts[:, :200].any()
    assert inclusion_counts.sum(1).mean() == pytest.approx(10, abs=0.15)
    assert inclusion_counts.sum(1).var() == pytest.approx(9, abs=0.6)
    assert stats.chisquare(inclusion_counts[:, 200:].sum(0)).pvalue > 0.001
    assert np.mean(inclusion_counts[1:, 200:] * inclusion_counts[:-1, 200:]) == pytest.approx(
        0.01, abs=0.001
    )


def test_sampling_rate_of_one_includes_every_row():
    batches = collect_batches(make_trainer(make_random_table()), [create_job([7, 3, 9], 1, 130)])
    assert [row_indices.tolist() for row_indices in batches] == [[7, 3, 9]] * 130


def test_empty_batches_add_noise_and_count_as_steps():
    trainer = make_trainer(make_random_table(20), (600,), optimizer="sgd", learning_rate=1e-4)
    jobs = [create_job(range(20), 0.05, 100, clip=1, noise=50)]
    weights = create_initial_weights(trainer, 1)
    assert sum(len(row_indices) == 0 for row_indices in collect_batches(trainer, jobs)) > 25
    initial_stack = weights.clone()
    trainer.train(weights, jobs)
    standardized_update = ((weights - initial_stack) / (1e-4 * 50 * math.sqrt(100)))[0]
    assert standardized_update.std() == pytest.approx(1, abs=0.04)
    assert stats.kstest(standardized_update, "norm").pvalue > 0.001


def test_a_client_does_not_depend_on_its_stack():
    trainer = make_trainer(make_random_table(300), optimizer="sgd", learning_rate=0.05)
    jobs = [
        create_job(range(200), 0.3, 150, clip=1, noise=1, seed=1),
        create_job(range(200, 290), 0.05, 70, clip=1, noise=1, seed=2),
        create_job([299], 1, 2, clip=1, noise=1, seed=3),
    ]
    stacked_weights = create_initial_weights(trainer, 3)
    separate_weights = create_initial_weights(trainer, 3)
    trainer.train(stacked_weights, jobs)
    for job_index, job in enumerate(jobs):
        trainer.train(separate_weights[job_index : job_index + 1], [job])
        stacked_batches = collect_batches(trainer, jobs, job_index)
        separate_batches = collect_batches(trainer, [job])
        assert [row_indices.tolist() for row_indices in stacked_batches] == [
            row_indices.tolist() for row_indices in separate_batches
        ]
    torch.testing.assert_close(stacked_weights, separate_weights)


def test_stacks_partition_jobs_by_descending_step_count():
    trainer = make_trainer(make_random_table(), (700, 700))
    jobs = [create_job(range(10), 1, step_count) for step_count in (3, 9, 1, 9, 4)]
    stacks = list(trainer.group_into_stacks(jobs))
    assert len(stacks) > 1
    assert [job_index for stack in stacks for job_index in stack] == [1, 3, 4, 0, 2]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_step_stays_on_its_device(device):
    """The meta device rejects any tensor left on the CPU, and any read of a value."""
    device = torch.device(device)
    model_spec = MlpSpec((3, 4, 2))
    weights, gradient = torch.zeros(2, 5, model_spec.size, device=device)
    NoiseStreams(range(5), [1.0] * 5, device).fill(gradient)
    network = DenseStack(model_spec, weights)
    logits = network.forward(torch.ones(5, 6, 3, device=device))
    ones = weights.new_ones(5, 6)
    network.add_gradient_sum(
        model_spec.split_layers(gradient), network.backward(logits), scale=ones, clip=ones[:, :1]
    )
    assert (logits.device.type, logits.shape) == (device.type, (5, 2, 6))


@pytest.mark.parametrize("model_count", [1, 3])
@pytest.mark.parametrize("bias_shape", [None, (1, 130), (200, 1)])
def test_large_products_match_float64(model_count, bias_shape):
    left = torch.randn(model_count, 150, 200).mT
    right = torch.randn(model_count, 160, 130)[:, :150]
    bias = bias_shape and torch.randn(model_count, *bias_shape)
    exact = left.double() @ right.double()
    actual = products.compute_product(left, right, bias)
    products.add_product(actual, left, right.mT.contiguous().mT)
    expected = 2 * exact + (0 if bias is None else bias)
    torch.testing.assert_close(actual.double(), expected, atol=3e-4, rtol=0)
