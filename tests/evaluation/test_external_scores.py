"""`fedmia score`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.evaluation.external_scores import _compute_newcombe_interval
from tests.support import run_study


def make_gaussian_scores(rng, shift, row_count=400):
    member = np.arange(row_count) % 2
    return pd.DataFrame({"score": rng.normal(size=row_count) + shift * member, "member": member})


def test_scores_of_a_study_reproduce_its_metrics(scenario_dict, tmp_path):
    results = run_study(
        scenario_dict, tmp_path / "out", trials=9, federation={"clients": 1, "rounds": 2}
    )
    scores = results.scores(0).rename(columns={"model.loss": "score"})
    report = fedmia.score(
        scores.assign(member=scores["role"] == "member").sample(frac=1, random_state=0)
    )
    expected_metrics = (
        results.trials.query("trial > 0").groupby("against")[["auc", "advantage_in_sample"]].mean()
    )
    np.testing.assert_allclose(report.summary[["auc", "advantage_in_sample"]], expected_metrics)
    assert "groups that have no members" in report.notes[-1]


def test_single_model_interval_has_nominal_coverage_and_states_its_condition():
    rng = np.random.default_rng(0)
    reports = [
        fedmia.score(make_gaussian_scores(rng, 0), epsilon=1, adjacency="replace_one")
        for _ in range(200)
    ]
    summary = pd.concat(report.summary for report in reports)
    excludes_zero = (summary["advantage_low"] > 0) | (summary["advantage_high"] < 0)
    assert excludes_zero.sum() <= stats.binom.ppf(0.999, 200, 0.05)
    assert "conditional on this model" in " ".join(reports[0].notes)
    [row] = fedmia.score(
        make_gaussian_scores(rng, 2, row_count=20_000), epsilon=0.1, adjacency="replace_one"
    ).summary.itertuples()
    assert (row.advantage, row.exceeds) == (pytest.approx(2 * stats.norm.cdf(1) - 1, abs=0.03), "")


@pytest.mark.parametrize(
    ("tpr", "member_count", "fpr", "non_member_count", "expected_interval"),
    [
        (56 / 70, 70, 48 / 80, 80, (0.0524, 0.3339)),
        (0, 10, 0, 20, (-0.1611, 0.2775)),
        (1, 10, 0, 20, (0.6791, 1)),
    ],
)
def test_newcombe_interval_matches_reference_values(
    tpr, member_count, fpr, non_member_count, expected_interval
):
    interval = _compute_newcombe_interval(
        SimpleNamespace(tpr=tpr, fpr=fpr),
        np.full(member_count, 1 / member_count),
        np.full(non_member_count, 1 / non_member_count),
    )
    assert interval == pytest.approx(expected_interval, abs=1e-4)


def test_groups_in_different_shares_give_a_warning_and_no_advantage():
    frame = make_gaussian_scores(np.random.default_rng(0), 0, row_count=20_000)
    frame["group"] = np.where((frame.index % 10 < 8) == frame["member"], "north", "south")
    report = fedmia.score(frame.assign(score=frame["score"] + 9 * (frame["group"] == "north")))
    assert "in different shares" in report.notes[-1]
    assert report.summary["auc"][0] == pytest.approx(0.5, abs=0.02)


def test_score_command_exits_with_3_when_a_bound_is_exceeded(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.concat(
        make_gaussian_scores(rng, 2).assign(Trial=trial, id=range(400)) for trial in range(12)
    )
    frame = frame.assign(member=frame["member"].map({0: "No", 1: "yes"}))
    path = tmp_path / "scores.csv"
    frame.to_csv(path, index=False, sep=";", decimal=",")
    result = CliRunner().invoke(
        app,
        [
            "score",
            str(path),
            "--epsilon=0.5",
            "--adjacency=replace_one",
            f"--out={tmp_path / 'a.csv'}",
        ],
    )
    assert (result.exit_code, "erlingsson tight" in result.stdout) == (3, True)
    assert pd.read_csv(tmp_path / "a.csv")["trials"].tolist() == [11]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"score": [1, None], "member": [0, 1]}, "no score or no trial in row 1"),
        ({"score": [1, 2], "member": ["0", "perhaps"]}, "not perhaps"),
        ({"scores": [1, 2], "member": [0, 1]}, "did you mean 'scores'"),
        ({"score": ["a", "b"], "member": [0, 1]}, "must hold numbers"),
        ({"score": [1, 2], "member": [0, 1]}, "too few members"),
    ],
)
def test_invalid_tables_are_rejected_with_the_reason(columns, message):
    with pytest.raises(fedmia.InputError, match=message):
        fedmia.score(pd.DataFrame(columns))


@pytest.mark.parametrize("has_record_ids", [False, True])
def test_seeds_on_one_split_raise_no_false_alarm(has_record_ids):
    rng = np.random.default_rng(0)
    summaries = []
    for _ in range(20):
        split = make_gaussian_scores(rng, 0, row_count=200).assign(record=range(200))
        frame = pd.concat(
            split.assign(trial=trial, score=split["score"] + rng.normal(0, 0.1, 200))
            for trial in range(10)
        )
        frame = (
            frame.sample(frac=1, random_state=0) if has_record_ids else frame.drop(columns="record")
        )
        report = fedmia.score(frame, epsilon=0.1, adjacency="replace_one")
        assert "share their members" in " ".join(report.notes)
        summaries.append(report.summary)
    summary = pd.concat(summaries)
    assert not summary["alarm"].any()
    assert (summary["advantage_low"] > 0).sum() <= stats.binom.ppf(0.999, 20, 0.025)


def test_members_of_a_group_without_held_out_rows_still_count_against_outsiders():
    rng = np.random.default_rng(0)
    strata = [("a", 1, 3, 4000), ("b", 1, 0, 200), ("b", 0, 0, 200), ("c", 0, 0, 4000)]
    frame = pd.concat(
        pd.DataFrame({"score": rng.normal(mean, size=row_count), "group": group, "member": member})
        for group, member, mean, row_count in strata
    )
    report = fedmia.score(frame)
    expected = (4000 * stats.norm.cdf(3 / 2**0.5) + 100) / 4200
    assert report.summary["auc"][1] == pytest.approx(expected, abs=0.01)
    assert report.summary["against"].tolist() == ["held_out", "outsiders"]
    assert "4,000 of the 4,200 member rows" in " ".join(report.notes)


@pytest.mark.parametrize("split_count", [1, 2, 20])
def test_trials_that_repeat_their_members_on_other_rows_are_rejected(split_count):
    rng = np.random.default_rng(0)
    splits = [
        make_gaussian_scores(rng, 0).assign(record=rng.permutation(400)) for _ in range(split_count)
    ]
    frame = pd.concat(
        splits[trial % split_count].sample(390, random_state=rng).assign(trial=trial)
        for trial in range(20)
    )
    if split_count == 20:
        assert fedmia.score(frame).summary["trials"].tolist() == [19]
    else:
        with pytest.raises(fedmia.InputError, match="largely the same members"):
            fedmia.score(frame)


def test_reversed_scores_give_a_warning():
    assert "negate" in fedmia.score(make_gaussian_scores(np.random.default_rng(0), -1)).notes[-1]


def make_site_scores(column="hospital", alternate=False):
    """Six trials whose scores show only the site, which decides membership."""
    rng = np.random.default_rng(0)
    frame = pd.concat(
        make_gaussian_scores(rng, 2, row_count=100).assign(trial=trial) for trial in range(6)
    )
    is_north = frame["member"] ^ (frame["trial"] % 2 * alternate)
    return frame.assign(**{column: np.where(is_north, "north", "south")})


@pytest.mark.parametrize(
    ("column", "alternate"), [("hospital", False), ("Site", True), ("cohort_2", False)]
)
def test_an_ignored_column_that_predicts_membership_is_rejected(column, alternate):
    frame = make_site_scores(column, alternate)
    budget = {"epsilon": 0.5, "adjacency": "replace_one"}
    with pytest.raises(fedmia.InputError, match=f"--group {column}"):
        fedmia.score(frame, **budget)
    [row] = fedmia.score(frame, group=column, **budget).summary.itertuples()
    assert (row.against, row.bound_applies, row.alarm) == ("outsiders", False, False)
    assert fedmia.score(frame, drop=[column]).summary["against"].tolist() == ["held_out"]


def test_an_unrelated_column_is_listed_in_a_note_without_control_characters(tmp_path):
    frame = make_gaussian_scores(np.random.default_rng(0), 1)
    frame["ward\x1b[31m"] = frame.index // 2 % 3
    path = tmp_path / "a\x07.csv"
    frame.assign(role=frame["member"]).to_csv(path, index=False)
    result = CliRunner().invoke(app, ["score", str(path), "--set=data.drop=['role']"], color=True)
    assert "These columns are ignored: 'ward\\x1b[31m'." in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("adjacency", [None, "bounded"])
def test_epsilon_requires_an_adjacency(adjacency):
    with pytest.raises(fedmia.InputError, match="--adjacency add_remove"):
        fedmia.score(make_site_scores(), epsilon=1, adjacency=adjacency)


@pytest.mark.parametrize(
    ("epsilon", "delta", "expected_bound"),
    [
        (0.5, 0, np.tanh(0.5)),
        (0.5, 0.01, (np.e - 1 + 0.02 * (1 + np.exp(0.5))) / (np.e + 1)),
        (1000, 1e-5, 1),
    ],
)
def test_an_add_remove_guarantee_is_converted_by_group_privacy(epsilon, delta, expected_bound):
    frame = make_gaussian_scores(np.random.default_rng(0), 1)
    report = fedmia.score(frame, epsilon=epsilon, delta=delta, adjacency="add_remove")
    assert report.summary["bound_tight"][0] == pytest.approx(expected_bound)


def make_shifted_scores(trial_count, record_effect, row_count=2000):
    """80% of the members and 50% of the non-members are from north, whose scores are 9 higher."""
    rng = np.random.default_rng(0)
    frame = pd.concat(
        make_gaussian_scores(rng, record_effect, row_count).assign(trial=trial)
        for trial in range(trial_count)
    )
    is_north = frame.index // 2 % 10 < np.where(frame["member"], 8, 5)
    return frame.assign(score=frame["score"] + 9 * is_north, site=np.where(is_north, "n", "s"))


@pytest.mark.parametrize(("trial_count", "row_count"), [(1, 20_000), (7, 2000)])
def test_a_group_column_gives_both_parts_and_the_shift_bound(trial_count, row_count):
    frame = make_shifted_scores(trial_count, 0, row_count)
    report = fedmia.score(frame, epsilon=0.5, adjacency="replace_one", group="site")
    held_out, row = report.summary.itertuples()
    assert (held_out.shift, held_out.bound_shift) == (0, pytest.approx(held_out.bound_tight))
    assert (row.against, row.bound_applies, row.alarm) == ("non_members", False, False)
    assert (row.shift, row.bound_shift) == pytest.approx((0.3, 0.3092), abs=1e-4)
    assert (row.record_part, row.population_part) == pytest.approx((0, 0.3), abs=0.02)
    assert row.record_part + row.population_part == pytest.approx(row.advantage)
    assert row.exceeds == ("tight" if trial_count > 1 else "")
    assert fedmia.score(frame, group="site").summary["bound_shift"].isna().all()


def test_scores_above_the_shift_bound_raise_the_alarm():
    report = fedmia.score(
        make_shifted_scores(7, 3), epsilon=0.5, adjacency="replace_one", group="site"
    )
    row = report.summary.set_index("against").loc["non_members"]
    assert (row["alarm"], row["exceeds"].split()[-1]) == (True, "shift")


def test_groups_of_one_side_count_towards_the_shift():
    frame = make_shifted_scores(1, 0)
    budget = {"epsilon": 0.5, "adjacency": "replace_one", "group": "site"}
    report = fedmia.score(frame.query("site == 'n' or member == 0"), **budget)
    assert report.summary["shift"].tolist() == [0, 1]
    assert "together, the shift is 0.500" in " ".join(report.notes)
    summary = fedmia.score(frame.query("site == 'n' or member == 1"), **budget).summary
    assert summary["shift"].tolist() == pytest.approx([0, 0.2])
    assert summary["record_part"].isna().all()
