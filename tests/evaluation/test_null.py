"""Under the null hypothesis, about 5% of the 95% intervals exclude 0."""

import numpy as np
import pytest
from scipy import stats

import fedmia
from fedmia.metrics.inference import compute_student_t_interval
from fedmia.metrics.trial import AttackEvaluator
from tests.support import make_game


def assert_calibrated(intervals):
    """Check the count that excludes 0 against a binomial at 5%, and the count above 0 at 2.5%."""
    low, high = np.transpose(intervals)
    min_count, max_count = stats.binom.interval(0.999, len(low), 0.05)
    assert min_count <= np.sum((low > 0) | (high < 0)) <= max_count
    assert np.sum(low > 0) <= stats.binom.ppf(0.999, len(low), 0.025)


@pytest.mark.parametrize("partition", [("iid", 3), ("dirichlet", 4, 0.3)])
def test_intervals_are_calibrated_for_scores_independent_of_membership(partition):
    """Each record has a fixed difficulty, and each model has independent noise and scale."""
    rng = np.random.default_rng(0)
    intervals = []
    in_sample_intervals = []
    for seed in range(600):
        game = make_game([150, 150], partition, seed=seed, reshuffled=True)
        labels = game.population.table.labels
        evaluator = AttackEvaluator("learned", labels, 64)
        difficulty = rng.normal(size=300) + labels
        trials = [
            evaluator.compute_metrics(
                rng.uniform(1, 2) * (difficulty + rng.normal(size=300)), game.sample_split(trial)
            )
            for trial in range(-1, 20)
        ][1:]
        advantages = np.array([[metrics.advantage for metrics in trial] for trial in trials])
        intervals.append([compute_student_t_interval(column) for column in advantages.T])
        in_sample_advantages = np.array([trial[0].advantage_in_sample for trial in trials])
        in_sample_intervals.append(compute_student_t_interval(in_sample_advantages))
    held_out, outsiders = np.swapaxes(intervals, 0, 1)
    assert_calibrated(held_out)
    assert_calibrated(outsiders)
    assert min(low for low, _ in in_sample_intervals) > 0


def test_intervals_are_calibrated_for_an_untrained_model(scenario_dict):
    summary = fedmia.run(
        fedmia.Scenario.from_dict(
            {
                **scenario_dict,
                "trials": 12,
                "attacks": ["loss", "modified_entropy"],
                "subpopulations": {"kind": "random"},
                "federation": {"clients": 2, "rounds": 1, "local_steps": 1},
                "training": {"learning_rate": 0},
                "sweep": {"seed": list(range(300))},
            }
        )
    ).summary
    for _, frame in summary.groupby(["attack", "against"]):
        assert len(frame) == 300
        assert_calibrated(frame[["advantage_low", "advantage_high"]].to_numpy())
