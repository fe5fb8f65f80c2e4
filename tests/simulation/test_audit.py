"""The canary audit: its bounds, and that it detects injected bugs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from typer.testing import CliRunner

import fedmia
from fedmia.cli import app
from fedmia.federation import client_dp
from fedmia.federation.stack import FederationStack
from fedmia.metrics.audit import (
    CanaryGuessCounts,
    compute_gaussian_bound,
    compute_gaussian_epsilon,
    compute_refutation_p_value,
    compute_steinke_bound,
)
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.backends import clipping
from tests.support import run_study

BUDGET = {"epsilon": 4, "adjacency": "add_remove"}
DEFENSES = {
    "record": {"kind": "local_dp", **BUDGET},
    "client": {"kind": "local_dp", "unit": "client", **BUDGET},
    "central": {"kind": "central_dp", **BUDGET},
}


@pytest.mark.parametrize(
    ("counts", "delta", "expected_bound"),
    [
        ((100, 100, 75), 0, 0.702),
        ((1000, 100, 75), 1e-4, 0.673),
        ((1000, 132, 86), 0, 0.312),
        ((9, 4, 0), 0, 0),
    ],
)
def test_steinke_bound_matches_published_values(counts, delta, expected_bound):
    assert compute_steinke_bound(CanaryGuessCounts(*counts), delta) == pytest.approx(
        expected_bound, abs=1e-3
    )


def test_gaussian_epsilon_matches_the_accountant():
    assert compute_gaussian_epsilon(20**0.5 / 4, 1e-5) == pytest.approx(4.9833, abs=1e-3)


@pytest.mark.parametrize("mu", [0, 1])
def test_the_bounds_keep_their_error_rate_on_a_gaussian_mechanism(mu):
    rng = np.random.default_rng(0)
    true_epsilon = compute_gaussian_epsilon(mu, 1e-5)
    runs = [
        CanaryGuessCounts.from_scores(mu * in_mask + rng.normal(size=2000), in_mask, 100)
        for in_mask in rng.random((300, 2000)) < 0.5
    ]
    steinke = np.array([compute_steinke_bound(run, 1e-5) for run in runs])
    gaussian = np.array([compute_gaussian_bound(run, 1e-5) for run in runs])
    max_error_count = stats.binom.ppf(0.999, 300, 0.05)
    assert max(np.sum(steinke > true_epsilon), np.sum(gaussian > true_epsilon)) <= max_error_count
    assert gaussian.mean() >= steinke.mean() >= 0.3 * true_epsilon


def test_pooled_runs_keep_the_error_rate_where_the_claim_is_exact():
    """Under randomised response each guess is correct with the probability that ε allows."""
    correct_counts = np.random.default_rng(0).binomial(400, 1 / (1 + np.exp(-1)), (1000, 3))
    p_values = [
        compute_refutation_p_value([CanaryGuessCounts(400, 400, count) for count in runs], 1, 0)
        for runs in correct_counts
    ]
    assert 20 < np.sum(np.array(p_values) < 0.05) <= stats.binom.ppf(0.999, 1000, 0.05)


def run_audit(scenario_dict, defense, **settings):
    return run_study(
        scenario_dict,
        trials=1,
        audit={"canaries": 20_000, "guesses": 500, "runs": 3, **settings},
        federation={"clients": 1, "rounds": 4, "local_steps": 1},
        model={"hidden": [2600]},
        training={"optimizer": "sgd", "learning_rate": 0.01, "batch_size": 1000},
        defenses=[DEFENSES[defense]],
    )


@pytest.mark.parametrize("defense", DEFENSES)
def test_a_correct_mechanism_is_approached_and_not_refuted(scenario_dict, defense):
    results = run_audit(scenario_dict, defense, runs=5)
    [row] = results.audit.itertuples()
    assert 2 <= row.epsilon_steinke < row.epsilon_gaussian < row.epsilon_claimed <= 4
    assert (row.runs_above_claim, results.has_alarm) == (0, False)


def reduce_noise(monkeypatch):
    monkeypatch.setattr(
        Mechanism,
        "noise_deviation",
        property(lambda self: self.noise_multiplier and self.noise_multiplier * self.clip / 4),
    )


def disable_clipping(monkeypatch):
    monkeypatch.setattr(
        clipping, "compute_clip_factors", lambda norms, clip: torch.ones_like(norms)
    )
    monkeypatch.setattr(client_dp, "clip_updates", lambda *_: None)


def reuse_noise_across_rounds(monkeypatch):
    create_jobs = FederationStack.create_jobs
    get_seeds = FederationStack.get_release_seeds
    monkeypatch.setattr(
        FederationStack,
        "get_release_seeds",
        lambda self, clients, round_number: get_seeds(self, clients, 1),
    )
    monkeypatch.setattr(
        FederationStack,
        "create_jobs",
        lambda self, clients, round_number: replace(
            create_jobs(self, clients, round_number), noise_seeds=clients
        ),
    )


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("inject_bug", [reduce_noise, disable_clipping, reuse_noise_across_rounds])
def test_each_injected_bug_raises_an_alarm(scenario_dict, defense, inject_bug, monkeypatch):
    inject_bug(monkeypatch)
    results = run_audit(scenario_dict, defense)
    assert results.audit["alarm"].tolist() == [True]
    assert results.audit["epsilon_steinke"][0] > 4


def test_one_run_can_refute_a_claim_among_several(scenario_dict, monkeypatch):
    reduce_noise(monkeypatch)
    disable_clipping(monkeypatch)
    results = run_study(
        scenario_dict,
        trials=1,
        audit={"canaries": 50, "guesses": 40, "runs": 1},
        defenses=[{"kind": "central_dp", "epsilon": [1, 2]}],
    )
    assert results.audit["alarm"].tolist() == [True, True]


def test_a_refuted_claim_sets_the_exit_status(hospitals, tmp_path, monkeypatch):
    scenario_path = tmp_path / "study.toml"
    scenario_path.write_text("""
        trials = 1
        data = { path = "patients.csv", label = "diagnosis" }
        audit = { canaries = 400, runs = 2 }
        federation = { rounds = 2 }
        defenses = [{ kind = "central_dp", epsilon = 1 }]
    """)
    reduce_noise(monkeypatch)
    disable_clipping(monkeypatch)
    result = CliRunner().invoke(
        app, ["run", str(scenario_path), "--out", str(tmp_path / "out"), "--workers=1"]
    )
    assert (result.exit_code, "the audit refutes a claimed" in result.stdout) == (3, True)
    assert fedmia.load(tmp_path / "out").audit["canary"].tolist() == ["update"]


def test_data_canaries_are_memorised_without_dp_and_change_no_attack(noise):
    noise |= {"trials": 2, "federation": {"clients": 2, "rounds": 5, "local_steps": 100}}
    noise["defenses"] = [
        "none",
        {"kind": "local_dp", "epsilon": 1},
        {"kind": "central_dp", "epsilon": 1},
    ]
    settings = {"kinds": ["mislabelled", "outlying"], "canaries": 200, "guesses": 60, "runs": 2}
    results = run_study(noise, audit=settings)
    audit_table = results.audit.set_index("audited")
    assert audit_table.loc["none", "epsilon_steinke"].min() > 1
    assert audit_table.drop("none")["runs_above_claim"].sum() == 0
    assert audit_table["adjacency"].tolist() == ["add_remove"] * 4 + ["replace_one"] * 2
    pd.testing.assert_frame_equal(results.summary, run_study(noise).summary)


def test_more_gradient_canaries_than_weights_are_rejected(scenario_dict):
    with pytest.raises(fedmia.InputError, match="requires a distinct weight"):
        run_study(scenario_dict, audit={}, defenses=[DEFENSES["record"]])
