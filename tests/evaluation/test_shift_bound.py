"""The shift bound in a study's results."""

import math
import runpy
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.attacks.round_attack import RoundAttack
from fedmia.data.datasets import DATASETS
from fedmia.evaluation.shift_evaluator import ShiftEvaluator
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.split import MembershipSplit, Role
from fedmia.game.strata import compute_stratum_weights, compute_swap_weight
from fedmia.metrics.inference import compute_student_t_p_value
from fedmia.metrics.trial import AttackEvaluator
from fedmia.metrics.verdicts import BoundHypothesis, evaluate_bounds
from fedmia.planning.plan import plan_study
from fedmia.privacy.bounds import CLASSICAL_BOUND_NAMES
from fedmia.privacy.mechanism import SEES_UPDATES, Mechanism
from fedmia.privacy.shift_bound import compute_shift
from fedmia.report.findings import list_findings
from tests.support import make_game, run_study

RECORD_DP = {"kind": "local_dp", "epsilon": 1}
SHIFTED_GAME = {"kind": "shifted", "shift": 0.6, "member_groups": ["north"], "members": 100}


def test_every_game_reports_its_shift_and_bound(scenario_dict):
    results = run_study(
        scenario_dict,
        attacks=["loss", "stratified", "mean_loss"],
        game={**SHIFTED_GAME, "bias": 0.8},
        defenses=["none", RECORD_DP],
        sweep={"game.kind": ["iid", "biased", "shifted", "mixture"]},
    )
    summary = results.summary
    is_covered = (summary["defense"] == "local_dp") & (summary["attack"] != "mean_loss")
    assert summary["bound_shift"].notna().equals(is_covered)
    assert set(summary["bound_note"][~is_covered]) == {
        "no privacy guarantee",
        "the attacker is told the mean training loss, a private figure",
    }
    assert not summary["alarm"].any()
    non_member_weights = {"biased": [0.5, 0.5], "shifted": [0.2, 0.8]}
    for row in summary[is_covered].itertuples():
        expected = {"shift": 0, "bound_shift": row.bound_mechanism}
        if row.game in non_member_weights:
            expected = fedmia.compute_bounds(
                noise_multiplier=row.noise_multiplier,
                sampling_rate=row.sampling_rate,
                steps=row.steps,
                member_weights=[0.8, 0.2],
                non_member_weights=non_member_weights[row.game],
            )
            assert not row.bound_applies
        elif row.against == "outsiders":
            expected = {"shift": 1, "bound_shift": 1}
        assert row.shift == pytest.approx(expected["shift"], abs=1e-12)
        assert row.bound_shift == pytest.approx(expected["bound_shift"], abs=1e-12)
    # An attacker who knows the groups reaches about the shift whatever the noise.
    [row] = summary[is_covered].query("game == 'shifted' and attack == 'stratified'").itertuples()
    assert row.advantage == pytest.approx(0.6, abs=0.05)
    assert row.exceeds == "tight mechanism"
    assert "The shift bound allows for non-IID data" in " ".join(list_findings(results))


@pytest.mark.parametrize("kind", ["shifted", "mixture"])
def test_each_client_contributes_its_own_profile(scenario_dict, kind):
    """At a fixed noise multiplier, a small client has a high sampling rate and leaks more."""
    scenario_dict |= {
        "trials": 1,
        "game": {**SHIFTED_GAME, "kind": kind},
        "federation": {"partition": "dirichlet", "clients": 3, "rounds": 2},
        "defenses": [{"kind": "local_dp", "noise_multiplier": 4}],
    }
    [cell_plan] = plan_study(fedmia.Scenario.from_dict(scenario_dict), 1)
    [instance] = cell_plan.attack_instances
    comparison = "outsiders" if kind == "shifted" else "held_out"
    split = cell_plan.game.sample_split(0)
    strata = split.clients
    if kind == "shifted":
        strata = 2 * split.groups + cell_plan.game.population.table.labels
    member_weights = split.get_role_weights(Role.MEMBER)
    expected = 0
    for (stratum, client), weight in pd.Series(member_weights).groupby([strata, split.clients]):
        if not weight.sum():
            continue
        # By homogeneity, π·δ(ln(π'/π)) follows from the bound for the weights (π, 0, 1 − π).
        shares = [
            weights[strata == stratum].sum()
            for weights in (member_weights, split.comparisons[comparison])
        ]
        bound = fedmia.compute_bounds(
            noise_multiplier=4,
            sampling_rate=min(1, 32 / split.member_counts[client]),
            steps=20,
            member_weights=[shares[0], 0, 1 - shares[0]],
            non_member_weights=[shares[1], 1 - shares[1], 0],
        )["bound_shift"]
        expected += weight.sum() / shares[0] * (bound - 1 + shares[0])
    columns = ShiftEvaluator(cell_plan).compute_columns(0, instance, comparison)
    assert len(set(split.member_counts)) > 1
    assert columns["bound_shift"] == pytest.approx(expected, abs=1e-9)


def test_the_server_gets_target_client_strata_and_no_bound_under_central_dp(scenario_dict):
    summary = run_study(
        scenario_dict,
        attacks=["loss", {"kind": "loss_series", "observer": "server"}],
        game={**SHIFTED_GAME, "shift": 0},
        federation={"partition": "group", "clients": 2, "rounds": 2},
        defenses=[{**RECORD_DP, "unit": "client"}, {"kind": "central_dp", "epsilon": 1}],
    ).summary
    assert summary["shift"].tolist() == pytest.approx([0, 0.5, 0, 0.5], abs=0.05)
    assert summary["bound_shift"].notna().tolist() == [True, True, True, False]
    assert summary["bound_note"][3] == SEES_UPDATES


def create_large_scenario(scenario_dict, tmp_path, groups):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(len(groups)), "y": rng.integers(0, 2, len(groups))})
    frame.assign(hospital=[f"g{group}" for group in groups]).to_csv(tmp_path / "t.csv", index=False)
    return {
        **scenario_dict,
        "data": {"path": tmp_path / "t.csv", "label": "y"},
        "defenses": [{"kind": "local_dp", "epsilon": 0.1}],
    }


def test_a_participant_that_reads_target_clients_gets_their_strata(scenario_dict, tmp_path):
    groups = np.arange(900) % 3

    class TargetAccumulator:
        def __init__(self, target_client_ids):
            self.scores = (target_client_ids.cpu().numpy() == groups) - 0.5

        def on_round_end(self, evidence):
            pass

        def compute_statistics(self):
            return self.scores

    class TargetMatch(RoundAttack):
        kind: str = "target_match"
        threshold: ClassVar[str] = "above_zero"

        def create_accumulator(self, target_client_ids, client_count):
            return TargetAccumulator(target_client_ids)

    [row] = run_study(
        create_large_scenario(scenario_dict, tmp_path, groups),
        attacks=[TargetMatch(observer="participant")],
        game={"kind": "shifted", "shift": 0, "member_groups": ["g0"], "members": 300},
        federation={"partition": "group", "clients": 3, "rounds": 1, "local_steps": 1},
    ).summary.itertuples()
    assert row.advantage == pytest.approx(0.5, abs=0.05)
    assert row.shift == pytest.approx(row.advantage)
    assert not row.alarm


def test_rare_misses_among_few_members_raise_no_alarm(scenario_dict, tmp_path):
    """The attack is above the bound in every trial in which no rejected row is a member."""
    row_indices = np.arange(8000)

    class AlmostGroup(fedmia.Attack):
        kind: str = "almost_group"
        threshold: ClassVar[str] = "above_zero"

        def observe(self, view):
            return ((row_indices % 2 == 0) & (row_indices > 0)) - 0.5

    results = run_study(
        create_large_scenario(scenario_dict, tmp_path, row_indices % 2),
        attacks=[AlmostGroup()],
        game={"kind": "biased", "bias": 0.8, "member_groups": ["g0"], "members": 10},
        federation={"clients": 1, "rounds": 1, "local_steps": 1},
    )
    assert (results.trials["advantage"] > results.trials["bound_shift"]).all()
    assert not results.has_alarm


def test_rare_misses_in_external_scores_raise_no_alarm():
    """One non-member per trial has a low score, which holds for a member with probability 0.04."""
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 1], 200)
    frames = []
    for trial in range(7):
        member_indices = [*rng.choice(200, 8, replace=False), *(200 + rng.choice(200, 2, False))]
        member_mask = np.isin(np.arange(400), member_indices)
        scores = 1.0 - groups
        scores[np.flatnonzero(~member_mask)[0]] = -1
        columns = {"score": scores, "member": member_mask, "group": groups}
        frames.append(pd.DataFrame({**columns, "trial": trial, "record": np.arange(400)}))
    summary = fedmia.score(pd.concat(frames), epsilon=0.1, adjacency="replace_one").summary
    [row] = summary.query("against == 'non_members'").itertuples()
    assert row.advantage > row.bound_shift
    assert not row.alarm


@pytest.mark.parametrize("trial_count", [5, 20])
@pytest.mark.parametrize("miss_rate", [0.001, 0.003, 0.01, 0.03, 0.1])
def test_the_test_keeps_its_level_where_misses_are_rare(miss_rate, trial_count):
    rng = np.random.default_rng(0)
    # 20 members and 5,000 non-members are rejected at the same rate, so the mean is 0.
    advantages = (
        rng.binomial(5000, miss_rate, (1000, trial_count)) / 5000
        - rng.binomial(20, miss_rate, (1000, trial_count)) / 20
    )
    p_values = [compute_student_t_p_value(values, 0, 1 / 20 + 1 / 5000) for values in advantages]
    assert np.mean(np.array(p_values) <= 0.05) <= 0.05


def test_a_subject_is_swapped_with_all_of_its_rows():
    roles = np.array([Role.MEMBER] * 3 + [Role.OUTSIDER])
    split = MembershipSplit(roles, roles, roles, np.array([0.25, 0.25, 0.5, 1]), 1)
    assert compute_swap_weight(split, "outsiders", np.array([0, 1, 1, 2])) == 1.75


def test_skipped_noise_exceeds_the_bound_and_raises_the_alarm(noise, monkeypatch):
    sections = {
        "game": {"kind": "shifted", "shift": 0.3, "members": 60},
        "federation": {"clients": 1, "rounds": 1, "local_steps": 100},
        "defenses": [{"kind": "local_dp", "epsilon": 0.5}],
    }
    assert not run_study(noise, **sections).has_alarm
    monkeypatch.setattr(Mechanism, "noise_deviation", 0.0)
    results = run_study(noise, **sections)
    [row] = results.alarms.itertuples()
    assert row.advantage_low > row.bound_shift
    assert ("shift" in row.exceeds.split(), row.bound_applies) == (True, False)
    assert any(finding.startswith("ALARM") for finding in list_findings(results))


@pytest.mark.parametrize("betting_bounds", [frozenset(), frozenset({"shift"})])
@pytest.mark.parametrize(("excess", "expected"), [(0.2, True), (-0.01, False), (math.nan, False)])
def test_each_trial_is_compared_with_its_own_bound(excess, expected, betting_bounds):
    advantages = np.tile([0.2, 0.9], 20)
    bounds = {**dict.fromkeys(CLASSICAL_BOUND_NAMES, 1.0), "shift": advantages - excess}
    [verdict] = evaluate_bounds(
        [BoundHypothesis(advantages, bounds, frozenset({"shift"}), betting_bounds)]
    )
    assert verdict.alarm == expected


@pytest.mark.parametrize("shift", [0.3, 0.6, 0.9])
def test_attaining_the_bound_exactly_raises_no_alarm(shift):
    game = make_game([200_000, 150_000], kind="shifted", shift=shift, member_groups=["0"])
    evaluation_set = game.get_evaluation_set(0, EvaluationScope())
    evaluator = AttackEvaluator("above_zero", game.population.table.labels, 1)
    [metrics] = evaluator.compute_metrics(0.5 - game.population.groups, evaluation_set.split)
    weights = compute_stratum_weights(game, evaluation_set, "outsiders", is_client_specific=False)
    bound = compute_shift(weights.member_weights, weights.non_member_weights)
    assert metrics.advantage == pytest.approx(bound, abs=1e-10)
    assert compute_student_t_p_value(np.full(20, metrics.advantage), bound) > 0.5


@pytest.mark.parametrize("name", ["rand", "adult", "compas", "heart"])
def test_attacks_come_close_to_the_bound_and_stay_below_it(name):
    """A small version of the shipped check."""
    if DATASETS[name].missing_files:
        pytest.skip(f"{name} is not in FEDMIA_DATA")
    script = runpy.run_module("fedmia.scenarios.shift_bound_check")
    overrides = {
        "trials": 5,
        "attacks": ["loss", "stratified"],
        "federation.rounds": 3,
        "defenses.epsilon": [0.5, 2, 8] if name == "rand" else [2],
        "sweep": {"game.shift": [0, 0.6, 1]},
    }
    summary = fedmia.run(script["create_scenario"](name).replace(overrides), workers=1).summary
    table = script["compare_with_bound"](summary.assign(**{"defense.epsilon": summary["epsilon"]}))
    assert (table["advantage_low"] <= table["bound_shift"]).all()
    gaps = (table["bound_shift"] - table["advantage"]).reset_index(name="gap")
    assert gaps.query("`defense.epsilon` <= 2 and `game.shift` >= 0.6")["gap"].max() < 0.1
