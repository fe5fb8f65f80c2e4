"""Utility equals scikit-learn's with the same weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import fedmia
from fedmia.data.table import rescale_table
from fedmia.game.split import Role, compute_held_out_weights
from fedmia.planning.plan import plan_study
from fedmia.tasks.classification import Classification
from fedmia.tasks.utility import RecordsByRole, WeightedRecords
from tests.support import make_game, run_study

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def measure_with_sklearn(logits, labels, weights):
    predictions = logits.argmax(axis=1)
    probabilities = softmax(logits.astype(float), axis=1)
    classes = np.unique(labels)
    expected = {
        "held_out_accuracy": metrics.accuracy_score(labels, predictions, sample_weight=weights)
    }
    if len(classes) == 1:
        return expected | {"held_out_auroc": np.nan, "held_out_balanced_accuracy": np.nan}
    aurocs = [
        metrics.roc_auc_score(labels == label, probabilities[:, label], sample_weight=weights)
        for label in classes
    ]
    return expected | {
        "held_out_auroc": np.mean(aurocs),
        "held_out_balanced_accuracy": metrics.balanced_accuracy_score(
            labels, predictions, sample_weight=weights
        ),
    }


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("distinct_count", [1, 4, 1000])
def test_stratified_utility_equals_sklearn(class_count, distinct_count):
    rng = np.random.default_rng(distinct_count)

    def sample_records(count):
        logits = rng.normal(size=(distinct_count, class_count)).astype(np.float32)
        strata = rng.choice(5, count, p=[0.6, 0.3, 0.05, 0.05, 0])
        labels = np.where(strata == 3, 1, rng.integers(class_count, size=count))
        return WeightedRecords(rng.choice(logits, count), labels, rng.random(count), strata, 5)

    records = RecordsByRole(sample_records(200), sample_records(200), sample_records(0))
    utility = Classification(class_count).measure_utility(records)
    member, held_out, _ = records
    for stratum in range(4):
        rows = held_out.strata == stratum
        labels, weights = held_out.labels[rows], held_out.weights[rows]
        expected = measure_with_sklearn(held_out.outputs[rows], labels, weights)
        is_member = member.strata == stratum
        baseline = DummyClassifier().fit(
            member.outputs[is_member], member.labels[is_member], member.weights[is_member]
        )
        expected["baseline_accuracy"] = baseline.score(held_out.outputs[rows], labels, weights)
        actual = {name: utility[name][stratum] for name in expected}
        assert actual == pytest.approx(expected, nan_ok=True)
    assert all(np.isnan(values[4]) for values in utility.values())
    assert np.isnan(utility["outsider_accuracy"]).all()


def test_the_tables_equal_sklearn_on_the_stored_models_and_scores(
    scenario_dict, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedmia.report.page.write_report", lambda *_: None)
    scenario_dict |= {
        "prior": 0.1,
        "trials": 4,
        "attacks": ["correctness"],
        "game": {"member_groups": 2},
        "model": {"hidden": []},
        "federation": {"clients": 3, "rounds": 2, "partition": "dirichlet", "alpha": 5},
    }
    results = run_study(scenario_dict, tmp_path / "out")
    table = plan_study(fedmia.Scenario(**scenario_dict), 1)[0].game.population.table
    scores = results.scores(0)

    def measure_trials(rows):
        measurements = []
        for trial, frame in rows[rows["role"] == "held_out"].groupby("trial"):
            weights = results.weights(0, trial)
            indices = np.searchsorted(table.row_numbers, frame["row"])
            logits = table.features[indices] @ weights["0.weight"].T + weights["0.bias"]
            measurements.append(
                measure_with_sklearn(logits, table.labels[indices], frame["weight"])
            )
        return pd.DataFrame(measurements)

    [summary] = results.summary.to_dict("records")
    by_stratum = results.utility.set_index(["by", "value"])
    for row, expected in (
        (summary, measure_trials(scores)),
        (by_stratum.loc["group", "north"], measure_trials(scores[scores["group"] == "north"])),
        (by_stratum.loc["client", "1"], measure_trials(scores[scores["client"] == 1])),
    ):
        for name, values in expected.items():
            low, high = np.clip(stats.t.interval(0.95, 3, values.mean(), values.sem()), 0, 1)
            actual = [row[name], row[f"{name}_low"], row[f"{name}_high"]]
            assert actual == pytest.approx([values.mean(), low, high], abs=1e-6)
    gap = summary["member_accuracy"] - summary["held_out_accuracy"]
    assert summary["generalization_gap"] == pytest.approx(gap)
    is_member = scores["role"] == "member"
    decisions = scores["model.correctness"] > 0
    weights = scores["weight"] * np.where(is_member, 0.1, 0.9)
    for name, function in (
        ("attack_accuracy", metrics.accuracy_score),
        ("precision", metrics.precision_score),
        ("recall", metrics.recall_score),
        ("f1", metrics.f1_score),
    ):
        assert summary[name] == pytest.approx(function(is_member, decisions, sample_weight=weights))
    aucs = [
        metrics.roc_auc_score(
            frame["role"] == "member", frame["model.correctness"], sample_weight=frame["weight"]
        )
        for _, frame in scores.groupby("trial")
    ]
    interval = stats.t.interval(0.95, 3, np.mean(aucs), stats.sem(aucs))
    assert (summary["auc_low"], summary["auc_high"]) == pytest.approx(interval)


def test_utility_without_held_out_records_uses_the_members_mixture():
    split = make_game([300, 200], kind="biased", bias=0.9, members=100).sample_split(0)
    weights = compute_held_out_weights(split)
    assert np.bincount(split.groups, weights) == pytest.approx([0.9, 0.1])
    assert not weights[split.roles == Role.MEMBER].any()
    split = make_game([300, 200], member_share=1).sample_split(0)
    assert not compute_held_out_weights(split).any()


def test_scaling_changes_the_features_and_not_the_splits(scenario_dict):
    scenario_dict |= {"subpopulations": {"kind": "kmeans"}}
    scenario_dict["data"]["drop"] = ["hospital"]
    sweep = {"data.scaling": ["minmax", "standard", "none"]}
    games = [item.game for item in plan_study(fedmia.Scenario(**scenario_dict, sweep=sweep), 1)]
    minmax, standard, unscaled = (game.population.table for game in games)
    raw = pd.read_csv(scenario_dict["data"]["path"])[["age", "marker"]].to_numpy()
    assert unscaled.features[:, :2] == pytest.approx(raw, abs=1e-4)
    assert standard.features[:, :2] == pytest.approx(stats.zscore(raw), abs=1e-5)
    indicators = minmax.features[:, 2:]
    assert standard.features[:, 2:] == pytest.approx(indicators - indicators.mean(axis=0), abs=1e-5)
    assert rescale_table(minmax, "none").feature_spans[:2] == pytest.approx(np.ptp(raw, axis=0))
    assert len({game.sample_split(3).roles.tobytes() for game in games}) == 1
