"""Distributed DP, DP-FTRL, adaptive clipping and subject-level DP, from scenario to results."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian
from scipy import stats

import fedmia
from fedmia.attacks import Attack, History
from fedmia.attacks.base import PreviousTrial
from fedmia.execution.calibration_cache import CalibrationCache
from fedmia.game.split import MembershipSplit, Role
from fedmia.planning.plan import plan_study
from tests.support import (
    CPU,
    create_job,
    make_random_table,
    run_study,
    train_federations,
    train_over_messages,
)

OBSERVERS = ("service", "model", "participant", "server")
LOSS_ATTACKS = [{"kind": "loss", "observer": observer} for observer in OBSERVERS]
SUBJECT_DP = {"kind": "local_dp", "unit": "subject", "epsilon": 4}
DEFENSES = [
    {"kind": "central_dp", "epsilon": 4, "clip": [0.5, "adaptive"]},
    {"kind": "distributed_dp", "epsilon": 4, "clip": 0.5, "colluders": [0, 1]},
    {"kind": "distributed_dp", "epsilon": 4, "bits": 16},
    {"kind": "dp_ftrl", "epsilon": 4, "correlation": ["banded", "blt"]},
]


def plan_cells(scenario_dict, **sections):
    return plan_study(fedmia.Scenario.from_dict({**scenario_dict, **sections}), 1)


@pytest.fixture
def subject_scenario(scenario_dict):
    """150 subjects with 1 to 6 similar rows, whose labels can only be memorised."""
    rng = np.random.default_rng(0)
    subject_ids = rng.permutation(np.repeat(np.arange(150), rng.integers(1, 7, 150)))
    frame = pd.DataFrame(rng.random((150, 20))[subject_ids] + rng.random((len(subject_ids), 20)))
    frame = frame.assign(person=subject_ids, ill=rng.integers(2, size=150)[subject_ids])
    data = {"frame": frame, "label": "ill", "subject": "person"}
    return {**scenario_dict, "data": data, "subpopulations": {"kind": "random"}}


def test_each_observer_has_its_own_epsilon_in_every_table(scenario_dict):
    results = run_study(
        scenario_dict,
        trials=2,
        attacks=LOSS_ATTACKS,
        federation={"clients": 10, "rounds": 20, "local_steps": 1},
        defenses=[{"kind": "distributed_dp", "noise_multiplier": 5, "colluders": [0, 9]}],
    )
    summary = results.summary.query("against == 'held_out'")
    expected = [3.8486, 3.8486, 4.0892, 3.8486, 3.8486, 3.8486, 15.456, 15.456]
    assert summary["epsilon_add_remove"].tolist() == pytest.approx(expected, rel=1e-4)
    mus = 2 * np.sqrt(20 / np.array([1, 1, 0.9, 1, 1, 1, 0.1, 0.1])) / 5
    assert summary["bound_applies"].all()
    for column in ("bound_mechanism", "bound_shift"):
        assert summary[column].tolist() == pytest.approx(2 * stats.norm.cdf(mus / 2) - 1, rel=1e-4)
    rounds = results.rounds.query("cell == 1 and observer == 'server'")
    assert len(rounds)
    for row in rounds.itertuples():
        mu = 2 * math.sqrt(row.round * 10) / 5
        assert row.epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, 1e-5), rel=1e-3)


def test_distributed_dp_stops_the_server_where_central_dp_does_not(noise):
    kinds = ("central_dp", "distributed_dp")
    results = run_study(
        noise,
        attacks=[{"kind": "update_cosine", "observer": "server"}],
        federation={"clients": 4, "rounds": 4, "local_steps": 10},
        defenses=[{"kind": kind, "noise_multiplier": 10, "clip": 0.01} for kind in kinds],
    )
    central, distributed = results.summary.query("against == 'held_out'").itertuples()
    assert central.epsilon == distributed.epsilon
    assert distributed.advantage_high < distributed.bound_mechanism < central.advantage_low


def test_a_cell_has_the_same_results_alone_and_with_other_mechanisms(scenario_dict):
    scenario_dict |= {
        "trials": 2,
        "attacks": LOSS_ATTACKS,
        "federation": {"clients": 4, "clients_per_round": 2, "rounds": 3, "local_steps": 2},
    }
    results = run_study(scenario_dict, defenses=DEFENSES)
    summary = results.summary.query("against == 'held_out'")
    is_covered = (summary["observer"] != "server") | (summary["defense"] == "distributed_dp")
    assert summary["bound_applies"].equals(is_covered)
    assert summary["bound_shift"].notna().equals(is_covered)
    assert summary.groupby("cell")["epsilon"].max().between(3.99, 4).all()
    defenses = [
        grid[-1].defenses[0]
        for grid in fedmia.Scenario(data=scenario_dict["data"], defenses=DEFENSES).defenses
    ]
    for cell_number, defense in zip((1, 3, 4, 6), defenses, strict=True):
        expected = run_study(scenario_dict, defenses=[defense]).trials["auc"]
        actual = results.trials["auc"][results.trials["cell"] == cell_number]
        assert actual.tolist() == pytest.approx(expected.tolist(), abs=2e-3, nan_ok=True)


def test_cached_guarantees_equal_the_computed_ones(scenario_dict, tmp_path):
    scenario_dict["federation"] |= {"clients": 4, "clients_per_round": 2}
    entries = [
        (defense, guarantee.mechanism, guarantee)
        for cell_plan in plan_cells(scenario_dict, defenses=DEFENSES)
        for defense, by_size in cell_plan.guarantees.items()
        for guarantee in by_size.values()
        if defense.stage
    ]
    cache = CalibrationCache(tmp_path)
    for entry in entries:
        cache.add(*entry)
    (tmp_path / "cache").mkdir()
    cache.save()
    for defense, mechanism, guarantee in entries:
        assert CalibrationCache(tmp_path).load(defense, mechanism) == guarantee
        clips = {item.mechanism.clip for item in (guarantee, *guarantee.observer_guarantees)}
        assert clips == {0.1 if defense.clip == "adaptive" else defense.clip}


def test_distributed_dp_leaves_out_attacks_on_single_updates(scenario_dict):
    attacks = ["loss", {"kind": "cross_client", "observer": "server"}]
    scenario_dict["federation"]["clients"] = 4
    defenses = [{"kind": kind, "epsilon": 4} for kind in ("central_dp", "distributed_dp")]
    plan = plan_cells(scenario_dict, attacks=attacks, defenses=defenses)
    assert [len(cell_plan.attack_instances) for cell_plan in plan] == [2, 1]


@pytest.mark.parametrize(
    ("defense", "message"),
    [
        ({"kind": "distributed_dp", "colluders": 1, "dropouts": 1}, "below the 2 clients"),
        ({"kind": "distributed_dp", "bits": 8, "epsilon": 0.1}, "Increase epsilon, bits"),
        ({"kind": "distributed_dp", "with": [{"kind": "dp_ftrl", "epsilon": 1}]}, "one mechanism"),
        ({"kind": "dp_ftrl", "min_separation": 2}, "requires 4 clients"),
        ({"kind": "dp_ftrl", "buffers": 2}, "buffers has no effect"),
        ({"kind": "dp_ftrl", "correlation": "blt", "bands": 2}, "bands has no effect"),
        ({"kind": "central_dp", "initial_clip": 2}, "initial_clip has no effect"),
        ({"kind": "central_dp", "clip": "auto"}, "or \"adaptive\", not 'auto'"),
        ({"kind": "local_dp", "clip": "adaptive"}, "valid number"),
        ({"kind": "local_dp", "max_rows_per_subject": 2}, "has no effect"),
        ({"kind": "local_dp", "unit": "subject"}, "requires data.subject"),
    ],
)
def test_invalid_settings_are_rejected_before_training(scenario_dict, defense, message):
    with pytest.raises(fedmia.InputError, match=message):
        plan_cells(scenario_dict, defenses=[{"epsilon": 4, **defense}])


def test_subject_level_dp_restores_the_bounds_with_more_noise(subject_scenario):
    defenses = [
        {**SUBJECT_DP, "unit": "record"},
        {**SUBJECT_DP, "max_rows_per_subject": [2, 100]},
    ]
    results = run_study(subject_scenario, trials=2, defenses=defenses)
    summary = results.summary.query("against == 'held_out'")
    assert summary["bound_applies"].tolist() == [False, True, True]
    assert summary["bound_shift"].notna().tolist() == [False, True, True]
    assert summary["epsilon"].between(3.99, 4).all()
    assert summary["noise_multiplier"].is_monotonic_increasing


@pytest.mark.parametrize("row_limit", [None, 3])
def test_swapping_subjects_of_different_sizes_changes_only_the_rows(subject_scenario, row_limit):
    subject_scenario["federation"] = {"clients": 2, "rounds": 2, "local_epochs": 3}
    subject_scenario["training"] = {"batch_size": 2}
    defense = {**SUBJECT_DP, "max_rows_per_subject": row_limit}
    [cell_plan] = plan_cells(subject_scenario, defenses=[defense])
    subject_ids = cell_plan.game.population.subjects
    row_counts = np.bincount(subject_ids)[subject_ids]
    split = cell_plan.game.sample_split(0)
    roles = split.roles.copy()
    for old_role, new_role, row_count in [
        (Role.MEMBER, Role.HELD_OUT, 1),
        (Role.HELD_OUT, Role.MEMBER, 6),
    ]:
        row_mask = (split.roles == old_role) & (split.clients == 0) & (row_counts == row_count)
        roles[subject_ids == subject_ids[row_mask][0]] = new_role
    specs = [cell_plan.create_federation(0, item) for item in (split, replace(split, roles=roles))]
    first, second = (create_job(spec, 0, 1) for spec in specs)
    assert len(second.rows) - len(first.rows) == (row_limit or 6) - 1
    assert np.bincount(subject_ids[second.rows]).max() == (row_limit or 6)
    assert specs[0].mechanisms[specs[0].member_counts[0]].rows_per_subject == (row_limit or 6)
    assert first.mechanism == second.mechanism
    assert first.expected_batch_size == second.expected_batch_size == pytest.approx(2)
    assert specs[0].get_reported_count(0) == specs[1].get_reported_count(0)


@pytest.mark.parametrize(
    "defense",
    [
        {**SUBJECT_DP, "max_rows_per_subject": 4},
        {"kind": "teacher_voting", "epsilon": 4, "teachers": 3, "epochs": 1},
    ],
    ids=["subject", "pate"],
)
def test_flower_clients_execute_the_same_record_level_mechanism(subject_scenario, defense):
    [cell_plan] = plan_cells(subject_scenario, game={"reserve": 0.2}, defenses=[defense])
    federation = cell_plan.create_federation(0, cell_plan.game.sample_split(0))
    trainer = cell_plan.create_trainer(CPU)
    [expected] = train_federations(trainer, [federation])
    actual, _ = train_over_messages(trainer, federation)
    assert actual == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("defense", "mu"),
    [
        ({"kind": "distributed_dp", "colluders": 3}, 2 * math.sqrt(2 * 4)),
        ({"kind": "dp_ftrl", "bands": 2}, 2 * math.hypot(1, 1.5)),
    ],
)
def test_the_shift_bound_uses_the_observers_gaussian_profile(scenario_dict, defense, mu):
    weights = {"member_weights": (0.6, 0.4), "non_member_weights": (0.5, 0.5)}
    groups = {
        key: dict(zip(("north", "south"), pair, strict=True)) for key, pair in weights.items()
    }
    scenario_dict["federation"]["clients"] = 4
    results = run_study(
        scenario_dict,
        trials=1,
        attacks=[{"kind": "loss", "observer": "server" if "colluders" in defense else "model"}],
        game={"kind": "shifted", "members": 100, **groups},
        defenses=[{**defense, "noise_multiplier": 10}],
    )
    mu /= 10
    epsilons = np.log([0.6 / 0.5, 0.5 / 0.4])
    deltas = stats.norm.cdf(mu / 2 - epsilons / mu)
    deltas -= np.exp(epsilons) * stats.norm.cdf(-mu / 2 - epsilons / mu)
    assert results.summary["bound_shift"].item() == pytest.approx(
        0.1 + deltas @ [0.5, 0.4], abs=5e-3
    )


@pytest.mark.parametrize("row_count", [1, 4, 9])
def test_subject_mean_attains_the_gaussian_advantage(row_count):
    rng = np.random.default_rng(0)
    gap = 0.5
    subject_ids = rng.permutation(np.arange(6000).repeat(row_count))
    size = len(subject_ids)
    history = History(make_random_table(size), np.arange(size), 0, 64, {}, subject_ids)
    zeros = np.zeros(size, dtype=int)
    held_out_split = MembershipSplit(zeros + Role.HELD_OUT, zeros, zeros, np.ones(size), 1)
    offsets = rng.normal(0, 5, size)
    for _ in range(64):
        history.add(PreviousTrial(offsets + rng.normal(size=size), held_out_split))
    is_member = subject_ids % 2 == 0
    margins = offsets + rng.normal(size=size) + gap * is_member
    is_predicted = (
        Attack.from_config("subject_mean").decide(margins, history) > gap * math.sqrt(row_count) / 2
    )
    advantage = is_predicted[is_member].mean() - is_predicted[~is_member].mean()
    # Three standard errors.
    expected = 2 * stats.norm.cdf(gap * math.sqrt(row_count) / 2) - 1
    assert advantage == pytest.approx(expected, abs=0.04)
