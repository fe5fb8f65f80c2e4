"""ROC curves, learned thresholds, confidence intervals and verdicts."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve
from statsmodels.stats.multitest import multipletests

from fedmia.game.split import MembershipSplit, Role, compute_record_weights
from fedmia.metrics import inference
from fedmia.metrics.audit import compute_gaussian_epsilon
from fedmia.metrics.roc import Roc
from fedmia.metrics.trial import AttackEvaluator
from fedmia.metrics.verdicts import BoundHypothesis, evaluate_bounds
from fedmia.privacy.bounds import BOUND_NAMES
from tests.support import make_game


def create_roc(member_scores, non_member_scores):
    is_member = np.arange(len(member_scores) + len(non_member_scores)) < len(member_scores)
    scores = np.array([*member_scores, *non_member_scores], dtype=float)
    return Roc.from_scores(
        scores, is_member / len(member_scores), ~is_member / len(non_member_scores)
    )


def create_hypothesis(advantages, bound, applicable_bounds=(), use_betting=False):
    bounds = dict.fromkeys(BOUND_NAMES, bound)
    applicable_bounds = frozenset(applicable_bounds)
    return BoundHypothesis(
        np.array(advantages),
        bounds,
        applicable_bounds,
        applicable_bounds if use_betting else frozenset(),
    )


@given(st.permutations([True] * 5 + [False] * 3))
def test_equal_scores_give_no_advantage_in_any_order(order):
    is_member = np.array(order)
    curve = Roc.from_scores(np.ones(8), is_member / 5, ~is_member / 3)
    assert (curve.auc, curve.max_advantage, curve.compute_tpr(0)) == pytest.approx((0.5, 0, 0))


def test_points_lie_only_between_distinct_scores():
    assert create_roc([5, 4, 1, 1], [1, 1, 1, 1]).compute_tpr(0) == 0.5


def test_tpr_is_nan_below_the_fpr_resolution():
    assert np.isnan(create_roc(range(500), range(99)).compute_tpr(0.01))
    assert create_roc(range(500), range(100)).compute_tpr(0.01) == pytest.approx(401 / 500)


@given(st.integers(0, 1000))
def test_weighted_curves_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    is_member = np.arange(200) < 70
    weights = rng.random(200)
    scores = np.round(rng.normal(size=200) + is_member, 1)
    role_weights = [weights * mask / (weights * mask).sum() for mask in (is_member, ~is_member)]
    curve = Roc.from_scores(scores, *role_weights)
    fpr, tpr, _ = roc_curve(is_member, scores, sample_weight=weights)
    assert curve.auc == pytest.approx(roc_auc_score(is_member, scores, sample_weight=weights))
    assert curve.max_advantage == pytest.approx((tpr - fpr).max())
    assert curve.compute_tpr(0.1) == pytest.approx(tpr[fpr <= 0.1].max())


def test_a_constant_member_prediction_has_no_advantage():
    roles = np.repeat([Role.MEMBER, Role.HELD_OUT], [900, 100])
    zeros = np.zeros(1000, dtype=int)
    split = MembershipSplit(
        roles, zeros, zeros, compute_record_weights(roles, zeros, zeros, counted_groups=None), 1
    )
    [metrics] = AttackEvaluator("above_zero", zeros, 64).compute_metrics(np.ones(1000), split)
    assert (metrics.tpr, metrics.advantage) == (1, 0)


def evaluate_trials(game, compute_scores, rule="learned", trial_count=12):
    """Return each trial's metrics against outsiders, after one warm-up trial."""
    evaluator = AttackEvaluator(rule, game.population.table.labels, 64)
    splits = map(game.sample_split, range(-1, trial_count))
    return [evaluator.compute_metrics(compute_scores(split), split)[-1] for split in splits][1:]


def test_advantage_decomposes_into_record_and_population_parts():
    rng = np.random.default_rng(0)
    game = make_game([2000, 2000])
    means = np.array([1.0, 0.0, -1.0])
    trials = evaluate_trials(game, lambda split: means[split.roles] + rng.normal(size=4000))
    for trial in trials:
        assert trial.record_part + trial.population_part == pytest.approx(trial.advantage)
        assert trial.advantage <= trial.advantage_in_sample + 1e-12
    expected_record_part = stats.norm.cdf(1) - 0.5
    assert np.mean([trial.advantage for trial in trials]) == pytest.approx(
        2 * expected_record_part, abs=0.015
    )
    assert np.mean([trial.record_part for trial in trials]) == pytest.approx(
        expected_record_part, abs=0.03
    )


def test_the_threshold_is_robust_to_score_drift():
    rng = np.random.default_rng(0)
    game = make_game([300, 300], member_share=1)
    trials = evaluate_trials(
        game, lambda split: (split.roles == 0) + rng.random(600) + rng.normal(scale=50)
    )
    assert [trial.advantage for trial in trials[1:]] == [1] * 11


def test_the_threshold_is_robust_to_unequal_group_sizes():
    rng = np.random.default_rng(0)
    game = make_game([500, 100], member_share=1)
    trials = evaluate_trials(game, lambda split: 5 * (split.roles == 0) + rng.random(600))
    assert [trial.advantage for trial in trials] == [1] * 12


@pytest.mark.parametrize("reshuffled", [False, True])
def test_thresholds_are_learned_per_group(reshuffled):
    game = make_game([50, 60, 70], reshuffled=reshuffled, member_groups=3)
    trials = evaluate_trials(
        game, lambda split: 10.0 * split.groups + (split.roles == 0), "learned_per_group"
    )
    assert {metrics.advantage for metrics in trials} == {1}


def test_thresholds_are_learned_per_class():
    game = make_game([300, 300], member_share=1)
    offsets = 10.0 * game.population.table.labels
    trials = evaluate_trials(game, lambda split: offsets + (split.roles == 0), "learned_per_class")
    assert [trial.advantage for trial in trials] == [1] * 12


def test_predictions_do_not_depend_on_the_current_membership():
    """The predictions are the same for any roles, so swapping the roles negates the advantage."""
    game = make_game([400, 400], member_share=1)
    advantages = []
    first = game.sample_split(0)
    second = game.sample_split(1)
    swapped = MembershipSplit(2 - second.roles, second.groups, second.clients, second.weights, 3)
    for split in (second, swapped):
        rng = np.random.default_rng(0)
        evaluator = AttackEvaluator("learned", np.zeros(800), 64)
        evaluator.compute_metrics(rng.normal(size=800) + (first.roles == 0), first)
        [metrics] = evaluator.compute_metrics(rng.normal(size=800) + (second.roles == 0), split)
        advantages.append(metrics.advantage)
    assert advantages[0] == pytest.approx(-advantages[1])
    assert advantages[0] > 0.2


def test_interval_and_test_match_scipy():
    values = np.random.default_rng(0).normal(0.3, 0.1, 9)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert inference.compute_student_t_interval(values) == pytest.approx(tuple(expected))
    one_sided = stats.ttest_1samp(values, 0.25, alternative="greater").pvalue
    assert inference.compute_student_t_p_value(values, 0.25) == pytest.approx(one_sided)
    assert np.isnan(inference.compute_student_t_interval(values[:1])).all()


@given(st.lists(st.floats(0, 0.06), min_size=1, max_size=6))
def test_holm_matches_statsmodels(p_values):
    with mock.patch("gc.collect"):  # statsmodels runs a full garbage collection in each call.
        expected, *_ = multipletests(p_values, 0.05, method="holm")
    assert inference.compute_holm_rejections(np.array(p_values)).tolist() == expected.tolist()


def test_holm_accepts_no_hypotheses():
    assert inference.compute_holm_rejections(np.zeros(0)).tolist() == []


def test_holm_never_rejects_a_nan():
    assert inference.compute_holm_rejections(np.array([np.nan, 0.001])).tolist() == [False, True]


@pytest.mark.parametrize("mu", [0, 1e-6])
def test_gaussian_epsilon_is_zero_when_delta_covers_the_advantage(mu):
    assert compute_gaussian_epsilon(mu, 1e-5) == 0


def test_the_betting_p_value_matches_its_formula():
    wealth = np.mean(
        [(1 + bet * 0.7 / 1.1) * (1 + bet * 0.2 / 1.1) for bet in (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)]
    )
    assert inference.compute_betting_p_value(np.array([0.8, 0.3]), 0.1) == pytest.approx(1 / wealth)


def test_skewed_trials_raise_no_false_alarms():
    """The mean is exactly the bound, but a third of the studies contain no negative trial."""
    rng = np.random.default_rng(0)
    studies = np.where(rng.random((400, 20)) < 0.05, -0.85, 0.15) + rng.normal(0, 0.01, (400, 20))

    def compute_false_alarm_rate(use_betting):
        return np.mean(
            [
                evaluate_bounds([create_hypothesis(study, 0.1, BOUND_NAMES, use_betting)])[0].alarm
                for study in studies
            ]
        )

    assert (
        compute_false_alarm_rate(use_betting=True)
        <= 0.05
        < compute_false_alarm_rate(use_betting=False)
    )


def test_an_alarm_requires_an_exceeded_applicable_bound():
    high_advantages = [0.5, 0.52, 0.48, 0.51, 0.49]
    hypotheses = [
        create_hypothesis(high_advantages, 0.1),
        create_hypothesis(high_advantages, 0.1, BOUND_NAMES),
        create_hypothesis(high_advantages[:4], 0.1),
        create_hypothesis([1] * 9, 1),
    ]
    actual = [(verdict.exceeded, verdict.alarm) for verdict in evaluate_bounds(hypotheses)]
    assert actual == [(BOUND_NAMES, False), (BOUND_NAMES, True), ((), False), ((), False)]


def test_missing_rows_count_in_the_holm_correction():
    marginal = create_hypothesis([0.5, 0.52, 0.48, 0.51, 0.49], 0.48)
    assert evaluate_bounds([marginal])[0].exceeded
    assert not evaluate_bounds([marginal], missing_row_count=9)[0].exceeded


def test_yeoms_bound_alone_raises_no_alarm():
    """At a large δ it can lie below the true limit."""
    bounds = {**dict.fromkeys(BOUND_NAMES, 0.3), "yeom": 0.01}
    [verdict] = evaluate_bounds(
        [BoundHypothesis(np.linspace(0.2, 0.21, 9), bounds, frozenset(BOUND_NAMES))]
    )
    assert (verdict.exceeded, verdict.alarm) == (("yeom",), False)
