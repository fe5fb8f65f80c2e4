"""Per-class thresholds, the classifier of `combined`, and the selection of GMIA."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import fedmia
from fedmia.attacks import Attack
from fedmia.attacks.learned import compute_class_quantiles
from fedmia.attacks.learner import MembershipClassifier, MonotonePriorClassifier, TrainingExamples
from tests.attacks.test_strong_attacks import make_history
from tests.support import run_study


def test_per_class_thresholds_help_where_classes_differ_and_reach_combined(scenario_dict):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 900, p=[0.7, 0.2, 0.1])
    frame = pd.DataFrame(rng.random((900, 60))).assign(label=labels)
    advantages = run_study(
        scenario_dict,
        data={"frame": frame, "label": "label"},
        subpopulations={"kind": "random", "groups": 1},
        model={"hidden": []},
        federation={"clients": 1, "rounds": 1, "local_steps": 150},
        attacks=["loss", {"kind": "loss", "per_class": True}],
        combine=True,
        trials=12,
    ).trials.pivot(index="trial", columns="attack", values="advantage")
    gains = advantages.sub(advantages["loss(per_class=False)"], axis=0).mean()
    assert gains["loss(per_class=True)"] > 0.02
    assert gains["combined"] > gains["loss(per_class=True)"] - 0.01


@pytest.mark.parametrize("kind", ["correctness", "stratified", "outlier_reference"])
def test_per_class_requires_a_learned_threshold(kind):
    with pytest.raises(fedmia.InputError, match="per_class=true requires a learned threshold"):
        fedmia.Scenario(data={"name": "rand"}, attacks=[{"kind": kind, "per_class": True}])


def test_modified_entropy_is_per_class_by_default():
    assert Attack.from_config("modified_entropy").threshold_rule == "learned_per_class"
    attack = Attack.from_config({"kind": "modified_entropy", "per_class": False})
    assert attack.threshold_rule == "learned"


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 4)), min_size=1))
def test_class_quantiles_match_pandas(rows):
    scores, labels = np.transpose(rows)
    by_class = pd.Series(scores).groupby(labels)
    expected = (by_class.rank() - 0.5) / by_class.transform("size")
    np.testing.assert_allclose(compute_class_quantiles(scores, labels), expected, atol=1e-6)


def measure_auc(classifier_class, create_inputs, example_count):
    rng = np.random.default_rng(0)
    is_member = np.arange(example_count + 40_000) % 2 == 0
    inputs = create_inputs(is_member, rng)
    examples = TrainingExamples(inputs, is_member, np.ones(len(inputs)), is_member)
    classifier = classifier_class(examples[np.arange(example_count)])
    scores = classifier.predict_log_odds(inputs[example_count:])
    return roc_auc_score(is_member[example_count:], scores)


def test_monotone_prior_keeps_a_weak_input_among_uninformative_ones():
    def create_inputs(is_member, rng):
        inputs = rng.normal(size=(len(is_member), 16))
        inputs[:, 0] += 0.2 * is_member
        return inputs

    best_auc = stats.norm.cdf(0.2 / 2**0.5)
    auc = measure_auc(MonotonePriorClassifier, create_inputs, 16_000)
    assert auc > best_auc - 0.01
    assert auc > measure_auc(MembershipClassifier, create_inputs, 16_000)


def test_monotone_prior_learns_a_negative_weight():
    def create_inputs(is_member, rng):
        difficulty = rng.normal(size=len(is_member))
        return np.column_stack([difficulty + rng.normal(0.5 * is_member, 0.5), difficulty])

    auc = measure_auc(MonotonePriorClassifier, create_inputs, 4000)
    assert auc == pytest.approx(stats.norm.cdf(1 / 2**0.5), abs=0.015)


def create_outlier_history(rng, logits):
    roles = rng.permuted(np.tile([0, 1], (len(logits), 8)), axis=1).T
    margins = rng.normal(size=roles.shape) + 3 * (roles == 0)
    # IN logits must not affect the selection.
    trial_logits = np.where(roles[..., None] == 0, rng.normal(size=(16, *logits.shape)), logits)
    statistics = np.concatenate([margins[..., None], trial_logits], axis=2)
    return make_history(statistics, roles), make_history(margins, roles)


def test_outlier_reference_orders_selected_records_as_reference_does():
    rng = np.random.default_rng(0)
    history, margin_history = create_outlier_history(rng, rng.normal(size=(2000, 3)))
    is_member = np.arange(2000) < 500
    statistics = rng.normal(size=(2000, 4)) + 3 * is_member[:, None]
    attack = Attack.from_config({"kind": "outlier_reference", "distance": 0})
    scores = attack.decide(statistics, history)
    expected = Attack.from_config("reference").decide(statistics[:, 0], margin_history)
    is_lower = expected[:, None] < expected
    assert (scores[:, None] < scores)[is_lower].all()
    assert (scores[is_member] > 0).mean() > 0.5
    assert (scores[~is_member] > 0).mean() == pytest.approx(0.01, abs=0.007)


def test_outlier_reference_abstains_on_records_with_neighbors():
    rng = np.random.default_rng(0)
    logits = np.eye(6)[[0] * 10 + [1] * 10 + [2, 3, 4]] + rng.normal(0, 0.01, (23, 6))
    history, _ = create_outlier_history(rng, logits)
    scores = Attack.from_config("outlier_reference").decide(np.full((23, 7), 9.0), history)
    assert (scores[:20] == -1).all()
    assert (scores[20:] > 0).all()
