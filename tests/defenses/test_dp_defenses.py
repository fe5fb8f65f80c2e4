"""PATE and DP-logits: what they execute, and whom their guarantees cover."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from dp_accounting import get_epsilon_gaussian
from scipy import stats

import fedmia
from fedmia.defenses.base import PredictionContext
from fedmia.defenses.dp_logits import DpLogits
from fedmia.defenses.teacher_voting import TeacherVoting
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.plan import plan_study
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.job import LocalTrainingJob
from fedmia.training.preparation import DatasetPreparationContext
from tests.support import make_random_table, make_trainer, run_study

OBSERVERS = ("service", "model", "participant", "server")
LOSS_ATTACKS = [{"kind": "loss", "observer": observer} for observer in OBSERVERS]


def run_observers(scenario_dict, defense):
    results = run_study(
        scenario_dict, trials=2, attacks=LOSS_ATTACKS, game={"reserve": 0.3}, defenses=[defense]
    )
    return results.summary.query("against == 'held_out'")


def test_pate_is_one_gaussian_mechanism_for_every_observer(scenario_dict):
    defense = {"kind": "teacher_voting", "noise_multiplier": 20, "queries": 50, "teachers": 3}
    summary = run_observers(scenario_dict, {**defense, "epochs": 1})
    expected = get_epsilon_gaussian(20 / math.sqrt(2 * 50), 1e-5)
    for column in ("epsilon", "epsilon_add_remove"):
        assert summary[column].tolist() == pytest.approx([expected] * 4, rel=1e-4)
    assert summary["bound_applies"].all()


def prepare_votes(table, member_rows, reserve_rows, queries, noise, predict):
    """Run PATE on one client, with `predict(shard, rows)` in place of a teacher's labels."""
    trainer = make_trainer(table)
    plain_mechanism = Mechanism(sampling_rate=1, steps_per_round=queries)
    mechanism = replace(plain_mechanism, stage="dataset", clip=1, noise_multiplier=noise)
    job = LocalTrainingJob(member_rows, plain_mechanism, 0, 1, reserve=reserve_rows)
    context = DatasetPreparationContext(trainer, [job], None, mechanisms=[mechanism])
    context.predict_with_teachers = lambda tasks, epochs: [
        torch.eye(2)[predict(shard, rows)] for _, shard, rows in tasks
    ]
    [dataset] = TeacherVoting(noise_multiplier=noise, teachers=10).prepare(context)
    return dataset


@pytest.mark.parametrize("member_count", [4, 95])
def test_each_member_is_in_one_shard_and_only_reserve_rows_are_released(member_count):
    table = make_random_table(300)
    shards = []

    def predict(shard, rows):
        shards.append(shard)
        return np.ones(len(rows), dtype=int)

    dataset = prepare_votes(table, np.arange(member_count), np.arange(200, 300), 30, 0, predict)
    assert 1 < len(shards) <= min(10, member_count)
    assert sorted(np.concatenate(shards)) == list(range(member_count))
    matches = (dataset.features.numpy()[:, None] == table.features).all(axis=2)
    assert (matches[:, :200].sum(), matches[:, 200:].any(axis=0).sum()) == (0, 30)
    assert dataset.targets.tolist() == [[0, 1]] * 30


@pytest.mark.parametrize(("queries", "repeats"), [(10_000, 1), (45_000, 4)])
def test_the_vote_has_the_accounted_noise(queries, repeats):
    dataset = prepare_votes(
        make_random_table(10_200),
        np.arange(200),  # Enough for each of the 10 teachers to have a member.
        np.arange(200, 10_200),
        queries,
        20,
        lambda shard, rows: np.ones(len(rows), dtype=int),
    )
    expected = stats.norm.cdf(10 / (20 * math.sqrt(2 / repeats)))
    assert dataset.targets[:, 1].mean().item() == pytest.approx(expected, abs=0.015)


def test_dp_logits_clips_and_adds_the_accounted_noise():
    mechanism = Mechanism(clip=2, noise_multiplier=0.25, sampling_rate=1, steps_per_round=1)
    logits = torch.tensor([[130.0, 100, 70], [5.5, 5, 4.5], [0, 0, 0]]).repeat(5000, 1)
    context = PredictionContext(np.random.default_rng(0), None, None, None, mechanism)
    outputs = DpLogits(noise_multiplier=9).serve(logits, context).view(5000, 3, 3).numpy()
    expected = np.outer([math.sqrt(2), 0.5, 0], [1, 0, -1])
    assert outputs.mean(axis=0) == pytest.approx(expected, abs=0.03)
    assert np.cov(outputs.reshape(5000, 9).T) == pytest.approx(0.25 * np.eye(9), abs=0.02)


@pytest.mark.parametrize(("queries", "is_covered"), [(None, True), (1000, True), (239, False)])
def test_dp_logits_covers_only_the_service_within_its_queries(scenario_dict, queries, is_covered):
    defense = {"kind": "dp_logits", "noise_multiplier": 30, "queries": queries}
    summary = run_observers(scenario_dict, defense)
    epsilon = get_epsilon_gaussian(30 / (2 * math.sqrt(queries or 240)), 1e-5)
    assert summary["epsilon"].tolist() == pytest.approx([epsilon, *[math.inf] * 3], rel=1e-4)
    assert summary["bound_applies"].tolist() == [is_covered, False, False, False]


@pytest.mark.parametrize(
    ("kinds", "attack", "is_covered"),
    [
        (("mem_guard", "dp_logits"), "loss", True),
        (("dp_logits", "mem_guard"), "loss", False),
        (("dp_logits", "top_k"), "loss", True),
        (("dp_logits",), "noise_robustness", False),
    ],
)
def test_dp_logits_covers_only_what_passes_its_noise(scenario_dict, kinds, attack, is_covered):
    first, *others = ({"kind": kind} | ({"epsilon": 1} if "dp" in kind else {}) for kind in kinds)
    scenario_dict |= {
        "game": {"reserve": 0.3},
        "combine": True,
        "attacks": [{"kind": kind, "observer": "service"} for kind in ("entropy", attack)],
        "defenses": [{**first, "with": others}],
    }
    [cell_plan] = plan_study(fedmia.Scenario.from_dict(scenario_dict), 1)
    _, *instances = cell_plan.attack_instances
    assert [instance.name for instance in instances] == [attack, "combined"]
    for instance in instances:
        assert (
            bool(select_guarantee(cell_plan, instance, "held_out").applicable_bounds) == is_covered
        )


def test_a_user_class_cannot_claim_a_stage_that_it_would_execute(scenario_dict):
    class UnclippedLogits(DpLogits):
        kind: str = "unclipped_logits"

        def serve(self, logits, context):
            return logits

    try:
        with pytest.raises(fedmia.InputError, match="only built-in defenses"):
            run_study(scenario_dict, defenses=[{"kind": "unclipped_logits", "epsilon": 1}])
    finally:
        del fedmia.Defense.kinds["unclipped_logits"]
