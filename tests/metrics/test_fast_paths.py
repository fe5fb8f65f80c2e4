"""The sorted, incremental metrics against direct implementations of their definitions."""

import numpy as np
import pytest

from fedmia.game.split import Role
from fedmia.metrics.evaluator_group import EvaluatorGroup, split_by_scores
from fedmia.metrics.ranking import Ranking
from fedmia.metrics.risk import TrialOutcomes
from fedmia.metrics.roc import Roc
from fedmia.metrics.thresholds import ThresholdLearner
from fedmia.metrics.trial import AttackEvaluator
from tests.support import make_game


def compute_weighted_mean(mask, weights):
    return np.average(mask, weights=weights) if weights.any() else np.nan


def get_selected_mask(ranking, cutoff):
    return np.isin(np.arange(len(ranking.order)), ranking.order[: ranking.row_counts[cutoff]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [1, 2, 7, 200])
def test_cutoffs_match_direct_comparisons(dtype, row_count):
    rng = np.random.default_rng(row_count)
    special_values = [0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38, np.inf, -np.inf, 1, 1 + 2**-23]
    scores = rng.choice([*special_values, *rng.normal(size=30)], row_count).astype(dtype)
    ranking = Ranking.from_scores(scores)
    assert np.array_equal(ranking.thresholds, np.unique(scores)[::-1])
    for threshold in [*scores.tolist(), 1 + 2**-24, np.inf]:
        mask = get_selected_mask(ranking, ranking.find_score_cutoff(threshold))
        assert np.array_equal(mask, scores.astype(float) >= threshold)
    for quantile in [*np.linspace(0, 1, row_count + 1), *rng.random(20)]:
        mask = get_selected_mask(ranking, ranking.find_quantile_cutoff(quantile))
        assert np.array_equal(mask, scores > np.quantile(scores, quantile, method="inverted_cdf"))


@pytest.mark.parametrize("history", [1, 3, 64])
def test_learned_threshold_is_optimal_on_the_retained_trials(history):
    rng = np.random.default_rng(history)
    learner = ThresholdLearner(history, use_quantiles=False)
    levels = np.arange(12, dtype=np.float32)
    is_member = np.arange(40) < 20
    advantages = []
    for _ in range(20):
        scores = rng.integers(10, size=40).astype(np.float32) + is_member * rng.integers(3)
        learner.add_trial(Roc.from_scores(scores, is_member / 20, ~is_member / 20))
        advantages.append((scores >= levels[:, None]) @ (2 * is_member - 1))
        totals = np.append(np.sum(advantages[-history:], axis=0), 0)
        cutoff = learner.select_cutoff(Ranking.from_scores(levels))
        assert totals[len(levels) - cutoff] == totals.max()


@pytest.mark.parametrize("rule", ["learned", "learned_per_class", "above_zero"])
def test_rates_and_strata_match_the_predictions(rule):
    rng = np.random.default_rng(0)
    game = make_game([150, 100, 50], ("dirichlet", 6, 0.3), member_groups=2, reserve=0.1)
    labels = game.population.table.labels
    evaluator = AttackEvaluator(rule, labels, 3)
    for split in map(game.sample_split, range(6)):
        scores = (rng.normal(size=300) + (split.roles == Role.MEMBER)).round(1).astype(np.float32)
        all_metrics = evaluator.compute_metrics(scores, split)
        decisions = {name: evaluator.predict_members(name) for name in split.comparisons}
        member_weights = split.get_role_weights(Role.MEMBER)
        for metrics in all_metrics:
            mask = decisions[metrics.against]
            weights = split.comparisons[metrics.against]
            assert (metrics.tpr, metrics.fpr) == pytest.approx(
                (member_weights @ mask, weights @ mask)
            )
            for strata in (split.clients, split.groups, labels):
                tprs, fprs = np.array(
                    [
                        [compute_weighted_mean(mask, side * (strata == i)) for i in range(6)]
                        for side in (member_weights, weights)
                    ]
                )
                np.testing.assert_allclose(
                    TrialOutcomes(split, decisions).compute_advantages(strata, 6)[metrics.against],
                    tprs - np.where(np.isnan(fprs), metrics.fpr, fprs),
                    atol=1e-12,
                )
        held_out_fpr = split.comparisons["held_out"] @ decisions["outsiders"]
        assert all_metrics[1].record_part == pytest.approx(all_metrics[1].tpr - held_out_fpr)


def test_shared_evaluators_match_separate_ones_after_scores_diverge():
    rng = np.random.default_rng(0)
    game = make_game([100, 100])
    labels = game.population.table.labels
    first_divergent_trials = {"a": 9, "b": 9, "c": 3, "d": 0}
    evaluators = {name: AttackEvaluator("learned_per_class", labels, 8) for name in "abcd"}
    groups = [EvaluatorGroup(AttackEvaluator("learned_per_class", labels, 8), list("abcd"))]
    for trial in range(-1, 7):
        split = game.sample_split(trial)
        shared_scores = rng.normal(size=200) + (split.roles == Role.MEMBER)
        scores = {
            name: shared_scores + rng.normal(size=200) * (trial in (start, start + 1))
            for name, start in first_divergent_trials.items()
        }
        groups = [subgroup for group in groups for subgroup in split_by_scores(group, scores)]
        for evaluator, names in groups:
            expected = [
                repr(evaluators[name].compute_metrics(scores[name], split)) for name in names
            ]
            if trial < 0:
                evaluator.update_thresholds(scores[names[0]], split)
            else:
                assert set(expected) == {repr(evaluator.compute_metrics(scores[names[0]], split))}
    assert sorted(group.attacks for group in groups) == [["a", "b"], ["c"], ["d"]]
