"""Attacks on the final model's outputs, and the blind baseline."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedmia
from fedmia.attacks import Attack
from fedmia.attacks.blind import quantize_columns
from fedmia.federation.views import InformedView, ModelView


def compute_scores(kind, logits, labels):
    return Attack.from_config(kind).observe(ModelView(np.float32(logits), np.array(labels)))


def run_and_summarize(scenario_dict, comparison, **sections):
    summary = fedmia.run(
        fedmia.Scenario.from_dict({**scenario_dict, **sections}), workers=1
    ).summary
    return summary[summary["against"] == comparison].set_index("attack")


@pytest.mark.parametrize("kind", ["loss", "modified_entropy"])
@pytest.mark.parametrize("scale", [1, 100])
def test_extreme_logits_produce_finite_decreasing_scores(kind, scale):
    scores = compute_scores(
        kind, scale * np.array([[120, 0], [100, 0], [0, 120]]), [0, 0, 0]
    ).astype("f4")
    assert np.isfinite(scores).all()
    assert scores[0] > scores[1] > scores[2]


@given(st.lists(st.integers(-60, 60), min_size=2, max_size=5), st.integers(0, 4))
def test_scores_match_published_formulas_on_log_scale(logits, label):
    label %= len(logits)
    with mpmath.workdps(120):
        probabilities = [mpmath.exp(logit) / sum(map(mpmath.exp, logits)) for logit in logits]
        other_class_terms = sum(
            probability * mpmath.log(1 - probability)
            for class_index, probability in enumerate(probabilities)
            if class_index != label
        )
        expected = {
            "loss": mpmath.log(probabilities[label] / (1 - probabilities[label])),
            "confidence": mpmath.log(max(probabilities) / (1 - max(probabilities))),
            "entropy": -mpmath.log(
                -sum(probability * mpmath.log(probability) for probability in probabilities)
            ),
            "modified_entropy": -mpmath.log(
                -(1 - probabilities[label]) * mpmath.log(probabilities[label]) - other_class_terms
            ),
        }
    for kind, value in expected.items():
        assert compute_scores(kind, [logits], [label])[0] == pytest.approx(float(value), abs=1e-9)


def test_correctness_and_mean_loss_apply_fixed_thresholds():
    logits = np.log([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]])
    labels = np.zeros(3, dtype=int)
    assert compute_scores("correctness", logits, labels).tolist() == [1, 1, 0]
    informed_view = InformedView(logits, labels, mean_training_loss=-np.log(0.7))
    assert Attack.from_config("mean_loss").observe(informed_view).tolist() == [1, 0, 0]


def test_all_attacks_except_blind_detect_memorization(noise):
    attacks = [
        "loss",
        "mean_loss",
        "correctness",
        "confidence",
        "entropy",
        "modified_entropy",
        "blind",
    ]
    federation = {"clients": 1, "rounds": 1, "local_steps": 500}
    summary = run_and_summarize(noise, "held_out", attacks=attacks, federation=federation)
    assert summary.drop("blind")["advantage_low"].min() > 0.15
    assert summary.loc["loss", "advantage"] > 0.7
    assert abs(summary.loc["blind", "advantage"]) < 0.1


def test_blind_separates_fixed_groups_but_not_sampled_groups(scenario_dict):
    untrained = {"attacks": ["blind"], "trials": 40, "training": {"learning_rate": 0}}
    fixed_summary = run_and_summarize(
        scenario_dict, "outsiders", game={"member_groups": ["north"]}, **untrained
    )
    sampled_summary = run_and_summarize(
        scenario_dict, "outsiders", federation={"partition": "group", "rounds": 1}, **untrained
    )
    assert fixed_summary.loc["blind", "advantage"] > 0.9
    assert abs(fixed_summary.loc["blind", "record_part"]) < 0.02
    assert (
        sampled_summary.loc["blind", "advantage_low"]
        < 0
        < sampled_summary.loc["blind", "advantage_high"]
    )


def test_chance_success_of_blind_attack_exceeds_no_bound(scenario_dict):
    """One study in 32 predicts all 5 sampled groups, for which a t-test estimates variance 0."""
    summary = run_and_summarize(
        scenario_dict,
        "outsiders",
        attacks=["blind"],
        trials=5,
        federation={"partition": "group", "rounds": 1, "local_steps": 1},
        defenses=[{"kind": "local_dp", "epsilon": 0.5}],
        sweep={"seed": list(range(100))},
    )
    assert (summary["advantage_low"] > 0.7).any()
    assert set(summary["exceeds"]) == {""}


@pytest.mark.parametrize("row_count", [1, 10, 11, 95, 400])
def test_quantization_preserves_order_and_frequent_values(row_count):
    rng = np.random.default_rng(row_count)
    inputs = np.column_stack(
        [rng.random(row_count), rng.geometric(0.3, row_count), rng.random(row_count) < 0.15]
    )
    for original, quantized in zip(inputs.T, quantize_columns(inputs, 10).T, strict=True):
        assert min(len(set(original)), 10) >= len(set(quantized))
        assert (np.diff(quantized[np.argsort(original)]) >= 0).all()
        is_frequent = (original[:, None] == original).sum(axis=1) >= row_count / 10
        assert (quantized[is_frequent] == original[is_frequent]).all()


@pytest.mark.parametrize("rows_per_subject", [1, 3])
def test_blind_does_not_separate_identically_distributed_groups(scenario_dict, rows_per_subject):
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame(rng.random((1000, 6))).assign(
        person=range(1000),
        hospital=rng.choice(["a", "b"], 1000),
        diagnosis=rng.integers(0, 2, 1000),
    )
    data = {
        "frame": pd.concat([subjects] * rows_per_subject),
        "label": "diagnosis",
        "subject": "person",
    }
    game = {"member_groups": ["a"]}
    summary = run_and_summarize(scenario_dict, "outsiders", attacks=["blind"], data=data, game=game)
    assert abs(summary.loc["blind", "advantage"]) < 0.1
