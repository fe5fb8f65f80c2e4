"""The audit passes each federated mechanism, and flags a planted fault in it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedmia.defenses.local_dp import LocalDp
from fedmia.federation import client_dp, discrete_mean, noisy_mean
from fedmia.federation.cohorts import CohortSampler
from fedmia.federation.stack import FederationStack
from fedmia.privacy.mechanism import Mechanism
from tests.support import run_study

ONE_ROUND = {"clients": 6, "rounds": 1}
COHORTS = {"clients": 8, "clients_per_round": 1, "rounds": 8}
CASES = {
    "distributed": ({"kind": "distributed_dp", "colluders": 2, "dropouts": 1}, ONE_ROUND),
    "discrete": ({"kind": "distributed_dp", "bits": 20}, ONE_ROUND),
    "adaptive": (
        {"kind": "central_dp", "clip": "adaptive", "initial_clip": 1e-3, "clip_learning_rate": 3},
        {"clients": 2, "rounds": 8},
    ),
    "banded": ({"kind": "dp_ftrl"}, COHORTS),
    "blt": ({"kind": "dp_ftrl", "correlation": "blt"}, COHORTS),
    "subject": ({"kind": "local_dp", "unit": "subject"}, {"clients": 1, "rounds": 4}),
}


@pytest.fixture
def run_audit(scenario_dict, hospitals):
    def run(case):
        defense, federation = CASES[case]
        if case == "subject":
            frame = pd.read_csv(hospitals)
            frame["person"] = np.arange(len(frame)) // 12 * 2 + np.arange(len(frame)) % 2
            scenario_dict["data"] = {"frame": frame, "label": "diagnosis", "subject": "person"}
        return run_study(
            scenario_dict,
            trials=1,
            warmup=1,
            audit={"canaries": 2000, "guesses": 200, "runs": 2},
            federation={**federation, "local_steps": 1},
            model={"hidden": [300]},
            training={"optimizer": "sgd", "learning_rate": 0.01, "batch_size": 40},
            defenses=[{**defense, "epsilon": 2, "adjacency": "add_remove"}],
        ).audit

    return run


@pytest.mark.parametrize("case", CASES)
def test_a_correct_mechanism_is_detected_and_not_refuted(run_audit, case):
    audit = run_audit(case)
    assert audit["canary"].tolist()[1:] == (["quantile"] if case == "adaptive" else [])
    assert not audit["alarm"].any()
    assert 0.3 < audit["epsilon_steinke"][0] < audit["epsilon_claimed"][0] <= 2


def divide_shares_by_the_cohort_size(monkeypatch):
    share_deviation = property(lambda self: self.noise_deviation / self.participation.cohort_size)
    monkeypatch.setattr(Mechanism, "share_deviation", share_deviation)


def pass_the_deviation_as_the_variance(monkeypatch):
    sample = discrete_mean.sample_skellam
    monkeypatch.setattr(
        discrete_mean, "sample_skellam", lambda variance, *args: sample(variance**0.5, *args)
    )


def omit_the_quantile_noise(monkeypatch):
    def count_votes(self, federation_indices, norms, round_number):
        votes = (norms <= self.clips[federation_indices]) - 0.5
        return np.bincount(federation_indices, votes, len(self.clips))

    monkeypatch.setattr(noisy_mean.AdaptiveMean, "query_quantile", count_votes)


def keep_the_initial_noise(monkeypatch):
    add_noise = client_dp.add_noise
    deviations = []

    def add_initial_noise(weights, seeds, standard_deviations):
        deviations.append(standard_deviations)
        add_noise(weights, seeds, deviations[0])

    monkeypatch.setattr(client_dp, "add_noise", add_initial_noise)


def ignore_the_participation_limits(monkeypatch):
    monkeypatch.setattr(CohortSampler, "sample_senders", lambda *_: np.arange(1))
    monkeypatch.setattr(CohortSampler, "sample_cohort", lambda *_: np.arange(8))


def reuse_noise_across_rounds(monkeypatch):
    get_seeds = FederationStack.get_release_seeds
    monkeypatch.setattr(
        FederationStack, "get_release_seeds", lambda self, clients, _: get_seeds(self, clients, 1)
    )


def account_for_one_row(monkeypatch):
    create = LocalDp.create_base_mechanism

    def create_for_one_row(self, default, setup):
        return create(self, default, replace(setup, rows_per_subject=1))

    monkeypatch.setattr(LocalDp, "create_base_mechanism", create_for_one_row)


@pytest.mark.parametrize(
    ("case", "plant_fault", "expected_alarms"),
    [
        ("distributed", divide_shares_by_the_cohort_size, [True]),
        ("discrete", pass_the_deviation_as_the_variance, [True]),
        ("adaptive", omit_the_quantile_noise, [False, True]),
        ("adaptive", keep_the_initial_noise, [True, False]),
        ("banded", ignore_the_participation_limits, [True]),
        ("banded", reuse_noise_across_rounds, [True]),
        ("blt", reuse_noise_across_rounds, [True]),
        ("subject", account_for_one_row, [True]),
    ],
)
def test_a_planted_fault_raises_an_alarm(
    run_audit, monkeypatch, case, plant_fault, expected_alarms
):
    plant_fault(monkeypatch)
    audit = run_audit(case)
    assert audit["alarm"].tolist() == expected_alarms
