"""The executed noise and samplers of DP-FTRL, distributed DP and adaptive clipping."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import linalg, stats

from fedmia.core.errors import TrainingError
from fedmia.federation.cohorts import CohortSampler
from fedmia.federation.correlated_noise import create_noise_filter
from fedmia.federation.discrete_mean import rotate_rows, round_within_norms, sample_skellam
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import create_noisy_mean, run_rounds
from fedmia.federation.stack import FederationStack
from fedmia.federation.views import SumView
from fedmia.privacy.components import (
    AdaptiveClip,
    BandedCorrelation,
    BltCorrelation,
    Discretization,
    NoiseShares,
    ParticipationLimits,
)
from tests.federation.test_client_dp import NO_RECORD_DP, extract_updates, make_wide_trainer
from tests.support import (
    CPU,
    Recorder,
    make_federation,
    make_random_table,
    make_trainer,
    train_federations,
    train_over_messages,
)
from tests.training.test_devices import HostReadCounter

BLT = BltCorrelation(decays=(0.9, 0.4), scales=(0.2, 0.3))
DISCRETE = Discretization(bits=16, dimension=2**14)
ADAPTIVE = AdaptiveClip(min_count_deviation=0.5)


def make_limits(cohort_size, min_separation=1, max_rounds=1000):
    return ParticipationLimits(
        cohort_size=cohort_size, min_separation=min_separation, max_rounds=max_rounds
    )


def make_private_federation(sizes, clip, noise, *, rounds=1, settings=(), trial=0, **components):
    settings = {"rounds": rounds, "local_steps": 2, **dict(settings)}
    federation = make_federation(
        sizes, central=(clip, noise), trial=trial, **NO_RECORD_DP, **settings
    )
    return replace(federation, central=replace(federation.central, **components))


def make_distributed_federation(sizes, clip, noise, *, dropouts=0, colluders=0, **options):
    shares = NoiseShares(dropout_count=dropouts, colluder_count=colluders)
    limits = make_limits(len(sizes))
    return make_private_federation(
        sizes, clip, noise, participation=limits, shares=shares, **options
    )


def get_global_steps(rounds):
    return np.array([views.participant.sent - views.participant.next_model for views in rounds])


def compute_impulse_response(correlation, round_count):
    outputs = torch.eye(round_count, 1, dtype=torch.float64)
    noise_filter = create_noise_filter(correlation, round_count, outputs[0])
    for output in outputs:
        noise_filter.correlate(output)
    return outputs[:, 0].numpy()


def test_blt_impulse_response_matches_reference_values():
    assert compute_impulse_response(BLT, 5) == pytest.approx([1, -0.5, -0.05, -0.035, -0.0275])


@pytest.mark.parametrize("correlation", [*map(BandedCorrelation, (1, 2, 7, 30, 50)), BLT])
def test_noise_filter_inverts_accounted_matrix(correlation):
    matrix = np.tril(linalg.toeplitz(correlation.compute_coefficients(30)))
    expected = np.linalg.inv(matrix)[:, 0]
    np.testing.assert_allclose(compute_impulse_response(correlation, 30), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("correlation", "sensitivity", "expected_error"),
    [
        (BandedCorrelation(1), 3.1623, 22.47),
        (BandedCorrelation(10), 4.2324, 9.611),
        (BLT, 4.4442, 10.603),
    ],
)
def test_executed_prefix_sum_error_matches_reference_value(
    correlation, sensitivity, expected_error
):
    federation = make_private_federation(
        [0] * 10,
        1,
        sensitivity,
        rounds=100,
        participation=make_limits(1, 10, 10),
        correlation=correlation,
    )
    noise = get_global_steps(Recorder(make_wide_trainer(0), federation).rounds)
    assert np.sqrt(np.square(noise.cumsum(axis=0)).mean()) == pytest.approx(
        expected_error, rel=0.02
    )
    matrix = np.tril(linalg.toeplitz(correlation.compute_coefficients(100)))
    np.testing.assert_allclose(np.cov(matrix @ noise / sensitivity), np.eye(100), atol=0.05)


@pytest.mark.parametrize("seed", range(20))
def test_sampler_enforces_participation_limits(seed):
    rng = np.random.default_rng(seed)
    client_count = int(rng.integers(1, 40))
    cohort_size = int(rng.integers(1, client_count + 1))
    separation = int(rng.integers(1, client_count // cohort_size + 1))
    limits = make_limits(cohort_size, separation, math.ceil(50 / separation))
    sampler = CohortSampler(limits, client_count, seed, 0)
    cohorts = np.array([sampler.sample_cohort(number) for number in range(1, 51)])
    assert cohorts.shape == (50, cohort_size)
    for client_id in range(client_count):
        round_indices, _ = np.nonzero(cohorts == client_id)
        assert len(round_indices) <= limits.max_rounds
        assert (np.diff(round_indices) >= separation).all()
    assert sampler.sample_cohort(7).tolist() == cohorts[6].tolist()


def test_sampler_raises_instead_of_exceeding_limits():
    with pytest.raises(TrainingError, match=r"round 5 requires 1 clients.*allow only 0"):
        CohortSampler(make_limits(1, max_rounds=2), 2, 0, 0).sample_cohort(5)


def test_cohorts_and_dropouts_are_uniform_and_independent_of_members():
    options = {"participation": make_limits(4, 2), "shares": NoiseShares(dropout_count=1)}
    full = make_private_federation([5] * 10, 1, 1, rounds=1000, **options)
    sparse = make_private_federation([5, 0] * 5, 1, 1, rounds=1000, **options)
    senders = np.array([full.sample_participants(number) for number in full.rounds])
    assert stats.chisquare(np.bincount(senders.ravel())).pvalue > 0.01
    for number, sender_ids in enumerate(senders[:20], 1):
        assert set(sender_ids) < set(full.sample_cohort(number))
        assert sparse.sample_participants(number).tolist() == [i for i in sender_ids if i % 2 == 0]


def test_each_message_contains_independent_noise_share():
    federation = make_distributed_federation([9] * 4, 0.5, 3, rounds=2)
    noise = extract_updates(train_over_messages(make_wide_trainer(0), federation)[1])
    assert noise.std(axis=1) == pytest.approx([0.5 * 3 / 2] * 8, rel=0.02)
    assert np.abs(np.corrcoef(noise) - np.eye(8)).max() < 0.04


@pytest.mark.parametrize("discretization", [None, DISCRETE])
@pytest.mark.parametrize("sizes", [[9] * 10, [0, 9, 0, 9, 9, 9, 0, 9, 9, 9]])
@pytest.mark.parametrize(("dropouts", "colluders"), [(0, 0), (0, 5), (0, 9), (3, 0), (3, 2)])
def test_each_observer_sees_accounted_noise(discretization, sizes, dropouts, colluders):
    federation = make_distributed_federation(
        sizes,
        0.1,
        5,
        rounds=3,
        dropouts=dropouts,
        colluders=colluders,
        discretization=discretization,
    )
    for number, views in enumerate(Recorder(make_wide_trainer(0), federation).rounds, 1):
        assert isinstance(views.server, SumView)
        step = views.participant.sent - views.participant.next_model
        residuals = step, views.server.mean_update, step - views.participant.own_contribution
        participant_count = max(colluders, 0 in federation.sample_senders(number))
        share_counts = 10 - dropouts - np.array([0, colluders, participant_count])
        expected = 0.1 * 5 * np.sqrt(share_counts / 10) / 10
        assert [float(noise.std()) for noise in residuals] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "discretization", [None, DISCRETE, Discretization(bits=32, dimension=63 * 2**8)]
)
def test_distributed_mean_without_noise_equals_central_mean(discretization):
    trainer = make_wide_trainer()
    sizes = [60, 9, 0, 30]
    [expected] = get_global_steps(Recorder(trainer, make_private_federation(sizes, 0.01, 0)).rounds)
    federation = make_distributed_federation(sizes, 0.01, 0, discretization=discretization)
    [actual] = get_global_steps(Recorder(trainer, federation).rounds)
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def test_discrete_sum_wraps_around_modulus():
    trainer = make_trainer(make_random_table())
    federation = make_distributed_federation(
        [9] * 4, 1, 0, discretization=Discretization(bits=8, dimension=128)
    )
    stack = FederationStack([federation], CPU)
    noisy_mean = create_noisy_mean(stack, trainer.model_spec)
    sent = torch.zeros(1, trainer.model_spec.size)
    noisy_mean.begin_round(sent, 1)
    noisy_mean.add_canaries(sent.clone(), torch.full_like(sent, 100))
    max_norm = 2**7 * math.sqrt(128) / federation.central.scale / 4
    assert 0 < noisy_mean.release(sent).norm() <= max_norm < 100


@pytest.mark.parametrize("bits", [0, 1, 5, 6, 11])
def test_rotation_equals_hadamard_matrix(bits):
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 2**bits)))
    expected = values.numpy() @ linalg.hadamard(2**bits) / math.sqrt(2**bits)
    np.testing.assert_allclose(rotate_rows(values), expected, atol=1e-12)


@pytest.mark.parametrize("dimension", [3, 31, 6, 19 * 2**6])
def test_rotation_is_flat_orthogonal_and_its_own_inverse(dimension):
    identity = torch.eye(dimension, dtype=torch.float64)
    matrix = rotate_rows(identity)
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(rotate_rows(matrix), identity)
    assert matrix.abs().max() <= math.sqrt(2 / dimension)


def test_rounding_is_unbiased_and_respects_norm_limit():
    values = torch.linspace(-3, 3, 16).repeat(2000, 1)
    seeds = np.arange(2000)
    unlimited = round_within_norms(values, np.full(2000, np.inf), seeds)
    torch.testing.assert_close(unlimited.mean(dim=0), values[0], atol=0.05, rtol=0)
    limit = Discretization(bits=16, dimension=16).compute_max_norm(float(values[0].norm()))
    limited = round_within_norms(values, np.full(2000, limit), seeds)
    assert limited.norm(dim=1).max() <= limit < unlimited.norm(dim=1).max()
    assert limited.equal(limited.round())
    assert (limited - values).abs().max() < 1
    assert limited[5:50].equal(round_within_norms(values[5:50], np.full(45, limit), seeds[5:50]))


@pytest.mark.parametrize("variance", [0.3, 7, 1e4, 1e12])
def test_skellam_samples_have_skellam_distribution(variance):
    samples = sample_skellam(variance, 200_000, np.random.default_rng(0))
    points = np.unique(np.round(np.linspace(-3, 3, 25) * math.sqrt(variance)))
    if variance < 1e9:
        expected = stats.skellam.cdf(points, variance / 2, variance / 2)
    else:
        expected = stats.norm.cdf(points, scale=math.sqrt(variance))
    np.testing.assert_allclose((samples[:, None] <= points).mean(axis=0), expected, atol=0.004)


def test_adaptive_clip_first_passes_constant_norm_in_round_47():
    model_spec = make_trainer(make_random_table()).model_spec
    federation = make_private_federation([9] * 4, 0.1, 0, adaptive_clip=ADAPTIVE)
    noisy_mean = create_noisy_mean(FederationStack([federation], CPU), model_spec)
    clips = []
    for number in range(1, 61):
        sent = torch.zeros(1, model_spec.size)
        noisy_mean.begin_round(sent, number)
        clips.append(noisy_mean.clips[0])
        replies = 10 * torch.eye(4, model_spec.size)
        noisy_mean.receive_replies(np.arange(4), replies)
        assert replies.norm(dim=1).tolist() == pytest.approx([min(10, clips[-1])] * 4)
        noisy_mean.release(sent)
    # `clips[47]` is the result of round 47.
    assert clips[46] < 10 < clips[47]
    assert all(9 < clip < 11.1 for clip in clips[47:])


def test_adaptive_noise_follows_clip_and_count_has_accounted_noise():
    trainer = make_wide_trainer(0)
    adaptive_clip = AdaptiveClip(min_count_deviation=5)
    federation = make_private_federation([3] * 8, 1, 1, rounds=12, adaptive_clip=adaptive_clip)
    transport = create_in_process_transport(trainer, [federation])
    noisy_mean = create_noisy_mean(transport.stack, trainer.model_spec)
    clips = []
    weights = [transport.stack.create_initial_weights(trainer.model_spec)]

    def record_round(number, global_weights):
        clips.append(noisy_mean.clips[0])
        weights.append(global_weights)

    run_rounds(trainer, transport, after_round=record_round, noisy_mean=noisy_mean)
    assert clips[-1] < 0.7
    deviations = torch.cat(weights).diff(dim=0).std(dim=1).numpy()
    assert deviations == pytest.approx(1.00504 * np.array(clips) / 8, rel=0.02)
    counts = [noisy_mean.query_quantile(np.zeros(8, int), np.zeros(8), n)[0] for n in range(2000)]
    assert (np.mean(counts), np.std(counts)) == pytest.approx((4, 5), abs=0.3)


MECHANISMS = {
    "adaptive": {"adaptive_clip": ADAPTIVE},
    "banded": {"participation": make_limits(2, 2), "correlation": BandedCorrelation(2)},
    "blt": {"participation": make_limits(2, 2), "correlation": BLT},
    "shares": {"participation": make_limits(4), "shares": NoiseShares(dropout_count=1)},
    "discrete": {
        "participation": make_limits(4),
        "shares": NoiseShares(colluder_count=2),
        "discretization": Discretization(bits=24, dimension=128),
    },
}


@pytest.mark.parametrize("components", MECHANISMS.values(), ids=MECHANISMS)
def test_result_is_equal_over_messages_in_stack_and_with_listener(components):
    trainer = make_trainer(make_random_table(), optimizer="sgd")
    federations = [
        make_private_federation(
            [30, 0, 9, 20, 14], clip, noise, rounds=4, trial=trial, **components
        )
        for trial, (clip, noise) in enumerate([(0.2, 0.3), (0.05, 0.9)])
    ]
    for federation, stacked in zip(
        federations, train_federations(trainer, federations), strict=True
    ):
        np.testing.assert_allclose(train_over_messages(trainer, federation)[0], stacked, atol=1e-5)
        torch.testing.assert_close(Recorder(trainer, federation).final, stacked)


def test_stack_rejects_different_mechanisms():
    federations = [
        make_private_federation([9] * 4, 1, 1, **MECHANISMS[name]) for name in ("blt", "shares")
    ]
    with pytest.raises(ValueError, match="only in their clip and noise"):
        FederationStack(federations, CPU)


@pytest.mark.parametrize(
    "settings", [{}, {"strategy": "scaffold", "local_layers": ["head"]}], ids=str
)
@pytest.mark.parametrize("components", MECHANISMS.values(), ids=MECHANISMS)
def test_round_stays_on_device(components, settings):
    trainer = make_trainer(make_random_table(), device=torch.device("meta"), optimizer="sgd")
    federation = make_private_federation([9] * 5, 1, 1, rounds=2, settings=settings, **components)
    with HostReadCounter():
        assert Recorder(trainer, federation).final.is_meta
