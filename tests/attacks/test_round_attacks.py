"""Passive attacks on the training rounds, compared with reference implementations."""

import gc
import math
import os
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn.functional import cosine_similarity, cross_entropy

import fedmia
from fedmia.attacks import Attack, RoundAttack
from fedmia.attacks.evidence import Candidates, Evidence, PublicSetup
from fedmia.federation.views import SumView
from fedmia.models.mlp import MlpSpec
from fedmia.simulation.round_attacks import RoundAttackRunner
from fedmia.training.analyzers.dense import create_analyzer
from tests.attacks.support import list_compatible_kinds
from tests.support import (
    Recorder,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    to_module,
)

PASSIVE_ROUND_ATTACKS = [
    {"kind": kind, "observer": observer}
    for kind in list_compatible_kinds(make_random_table(), MlpSpec((5, 8, 2)))
    for attack in [Attack.kinds[kind]]
    for observer in attack.observers
    if issubclass(attack, RoundAttack) and not attack.active
]
MEMBER_COUNTS = [16, 10, 12, 8, 14]


def compute_reference_gradients(model_spec, weights, features, labels):
    """Return per-record losses and flat gradients, computed by autograd in float64."""
    module = to_module(model_spec, weights.double())
    losses = cross_entropy(module(features.double()), labels, reduction="none")
    parameters = list(module.parameters())
    gradients = [
        flatten_tensors(torch.autograd.grad(loss, parameters, retain_graph=True)) for loss in losses
    ]
    return losses.detach(), torch.stack(gradients)


@given(st.lists(st.integers(2, 9), min_size=2, max_size=4), st.sampled_from([1, 7, 530]))
def test_record_statistics_match_per_record_gradients(widths, row_count):
    rng = np.random.default_rng(row_count)
    model_spec = MlpSpec(tuple(widths))
    weights, *updates = (torch.from_numpy(model_spec.create_initial_weights(rng)) for _ in range(4))
    features = torch.from_numpy(rng.random((row_count, widths[0]), dtype=np.float32))
    labels = torch.from_numpy(rng.integers(widths[-1], size=row_count))
    update_indices = rng.integers(3, size=row_count)
    gradient_analyzer = create_analyzer(model_spec, weights)
    tail = slice(-20, None)
    statistics = gradient_analyzer.compute_pairwise_statistics(
        torch.stack(updates), features, labels
    )
    _, gradients = compute_reference_gradients(model_spec, weights, features[tail], labels[tail])
    for update, actual in zip(updates, statistics, strict=True):
        losses, _ = compute_reference_gradients(
            model_spec, weights - update, features[tail], labels[tail]
        )
        expected = [losses, cosine_similarity(gradients, update[None]), gradients.norm(dim=1)]
        torch.testing.assert_close(
            actual[tail], torch.stack(expected, 1).float(), atol=1e-5, rtol=1e-4
        )
    selected_statistics = gradient_analyzer.compute_matched_statistics(
        torch.stack(updates), update_indices, features, labels
    )
    torch.testing.assert_close(
        selected_statistics, statistics[update_indices, np.arange(row_count)]
    )


def test_cosine_is_exact_for_confident_model_and_zero_for_zero_update():
    model_spec = MlpSpec((1, 2))
    weights = torch.tensor([0.0, 0, 200, 0])
    updates = torch.tensor([[-1.0, 1, -1, 1], [0, 0, 0, 0]])
    statistics = create_analyzer(model_spec, weights).compute_pairwise_statistics(
        updates, torch.ones(1, 1), torch.tensor([0])
    )
    assert statistics[:, 0, 1].tolist() == pytest.approx([1, 0])


def accumulate_scores(attack, trainer, federation, rounds, target_client_ids):
    setup = PublicSetup(federation.settings, trainer.settings, math.inf, False, 12)
    candidates = Candidates(trainer.features, trainer.labels, target_client_ids)
    accumulator = attack.create_accumulator(torch.from_numpy(target_client_ids), len(MEMBER_COUNTS))
    for views in rounds:
        view = getattr(views, attack.observer)
        accumulator.on_round_end(
            Evidence(view, create_analyzer(trainer.model_spec, view.sent), candidates, setup)
        )
    return accumulator.compute_statistics()


def compute_reference_scores(attack, trainer, rounds, target_client_ids):
    """Evaluate the attack's definition for one round and one record at a time."""
    round_scores = []
    centered_losses = np.full((len(rounds), len(MEMBER_COUNTS), len(target_client_ids)), np.nan)
    records = trainer.features, trainer.labels
    for round_index, views in enumerate(rounds):
        sent = views.server.sent
        updates = views.server.updates.double()
        client_ids = views.server.clients
        _, gradients = compute_reference_gradients(trainer.model_spec, sent, *records)
        losses = np.array(
            [
                compute_reference_gradients(trainer.model_spec, sent - update, *records)[0]
                for update in updates
            ]
        )
        centered_losses[round_index, client_ids] = losses - losses.mean(axis=0)
        member_counts = torch.tensor([[MEMBER_COUNTS[client_id]] for client_id in client_ids])
        other_clients_update = (updates * member_counts / member_counts.sum())[
            np.array(client_ids) != 0
        ].sum(dim=0)
        next_losses, _ = compute_reference_gradients(
            trainer.model_spec, views.participant.next_model, *records
        )
        scores = np.full(len(target_client_ids), np.nan)
        for row_index, (target_client_id, gradient) in enumerate(
            zip(target_client_ids, gradients, strict=True)
        ):
            if attack.observer == "participant":
                update = other_clients_update
                member_count = 4 * 12
                loss = next_losses[row_index]
            elif target_client_id in client_ids:
                update_index = client_ids.index(target_client_id)
                update = updates[update_index]
                member_count = MEMBER_COUNTS[target_client_id]
                loss = losses[update_index, row_index]
            else:
                continue
            gradient_sum = update * member_count / (0.2 * 3)
            if attack.kind == "cross_client":
                cosines = cosine_similarity(updates, gradient[None]).numpy()
                values = cosines if attack.measure == "cosine" else -losses[:, row_index]
                other_values = np.delete(values, update_index)
                scores[row_index] = stats.norm.cdf(
                    values[update_index], other_values.mean(), other_values.std(ddof=1)
                )
            elif attack.kind != "source":
                scores[row_index] = {
                    "loss_series": -loss,
                    "update_cosine": cosine_similarity(update, gradient, dim=0),
                    "gradient_diff": gradient_sum.square().sum()
                    - (gradient_sum - gradient).square().sum(),
                }[attack.kind]
        round_scores.append(scores)
    if attack.kind == "source":
        return np.nanmean(centered_losses, axis=0).argmin(axis=0) == target_client_ids
    return np.nanmean(round_scores, axis=0)


@pytest.fixture(scope="module")
def recorded_trial():
    trainer = make_trainer(make_random_table(70, classes=3), optimizer="sgd", learning_rate=0.2)
    federation = make_federation(
        MEMBER_COUNTS, clip=math.inf, noise=0, rounds=4, local_steps=3, clients_per_round=4
    )
    return trainer, federation, Recorder(trainer, federation).rounds


@pytest.mark.parametrize(
    "attack",
    [*PASSIVE_ROUND_ATTACKS, {"kind": "cross_client", "observer": "server", "measure": "loss"}],
    ids=str,
)
def test_scores_match_reference_and_ignore_other_records_target_clients(attack, recorded_trial):
    trainer, federation, rounds = recorded_trial
    attack = Attack.from_config(attack)
    target_client_ids = np.arange(70) % 5
    scores = accumulate_scores(attack, trainer, federation, rounds, target_client_ids)
    np.testing.assert_allclose(
        scores,
        compute_reference_scores(attack, trainer, rounds, target_client_ids),
        atol=2e-4,
        rtol=1e-3,
    )
    target_client_ids[10:] = 2
    retargeted_scores = accumulate_scores(attack, trainer, federation, rounds, target_client_ids)
    np.testing.assert_allclose(retargeted_scores[:10], scores[:10], atol=1e-5)


def test_secure_aggregation_exposes_only_mean_update():
    trainer = make_trainer(make_random_table())
    [default_views], [secure_views] = (
        Recorder(
            trainer, make_federation(MEMBER_COUNTS, rounds=1, secure_aggregation=secure)
        ).rounds
        for secure in (False, True)
    )
    assert type(secure_views.server) is SumView
    mean = np.average(default_views.server.updates, axis=0, weights=MEMBER_COUNTS)
    np.testing.assert_allclose(secure_views.server.mean_update, mean, atol=1e-6)


def test_every_round_attack_detects_memorization(noise, tmp_path):
    results = run_study(
        noise,
        tmp_path / "out",
        attacks=PASSIVE_ROUND_ATTACKS,
        federation={"clients": 4, "rounds": 12, "local_steps": 10},
        training={"optimizer": "sgd"},
        sweep={"federation.secure_aggregation": [False, True]},
    )
    summary = results.summary
    assert summary["advantage_low"].min() > 0.1
    default_attacks = set(summary.query("cell == 0")["attack"])
    secure_attacks = set(summary.query("cell == 1")["attack"])
    assert default_attacks - secure_attacks == {"cross_client", "source"}
    assert "secure aggregation hides" in results.notes[0]
    [source] = results.source.itertuples()
    assert source.accuracy_low > 0.7 > 0.35 > source.held_out_accuracy
    assert source.chance == 0.25
    pd.testing.assert_frame_equal(fedmia.load(tmp_path / "out").source, results.source)
    scores = results.scores(0)
    assert scores["participant.update_cosine"].isna().equals(scores["client"].eq(0).fillna(False))


@pytest.mark.parametrize("partition", ["group", "dirichlet"])
def test_round_attacks_have_no_advantage_on_pure_noise(scenario_dict, tmp_path, partition):
    """Groups of unequal sizes differ in label and features, but the updates contain only noise."""
    rng = np.random.default_rng(0)
    sites = np.repeat(np.arange(8), [12, 12, 16, 20, 30, 60, 100, 150])
    frame = pd.DataFrame(rng.normal(size=(8, 3))[sites] + 0.2 * rng.normal(size=(400, 3)))
    frame.assign(site=sites, y=rng.random(400) < sites / 7).to_csv(tmp_path / "a.csv", index=False)
    summary = run_study(
        scenario_dict,
        workers=2,
        trials=300,
        candidates=120,
        attacks=PASSIVE_ROUND_ATTACKS,
        data={"path": tmp_path / "a.csv", "label": "y"},
        subpopulations={"column": "site"},
        game={"member_groups": 4},
        federation={"partition": partition, "rounds": 2, "local_steps": 1},
        training={"learning_rate": 0},
        defenses=[{"kind": "local_dp", "unit": "client", "noise_multiplier": 0.3}],
    ).summary
    bounded_rows = summary[summary["bound_applies"]]
    assert len(bounded_rows) == len(PASSIVE_ROUND_ATTACKS) * (2 if partition == "group" else 1)
    standard_errors = (bounded_rows["advantage_high"] - bounded_rows["advantage"]) / 1.97
    assert (bounded_rows["advantage"].abs() < 3.5 * standard_errors).all()


def test_label_skew_with_too_few_non_empty_clients(scenario_dict, tmp_path):
    skewed_settings = {"partition": "dirichlet", "alpha": 1e-4, "rounds": 1}
    results = run_study(
        scenario_dict,
        tmp_path / "out",
        trials=20,
        attacks=PASSIVE_ROUND_ATTACKS,
        federation=skewed_settings,
    )
    client_counts = results.scores(0).query("role == 'member'").groupby("trial")["client"].nunique()
    source_trials = results.trials.query("attack == 'source' and against == 'held_out'").set_index(
        "trial"
    )
    assert set(source_trials["tpr"][client_counts == 1]) == {1}
    assert any("too few clients have members for cross_client" in note for note in results.notes)
    with pytest.raises(fedmia.InputError, match=r"at least 3 clients.* empty in some trials"):
        run_study(scenario_dict, federation={**skewed_settings, "strategy": "krum"})


def test_updates_are_released_after_each_round(noise, monkeypatch):
    weak_references = []
    original_method = RoundAttackRunner.on_round_end

    def check_and_forward(self, round_number, views):
        gc.collect()
        assert [reference for reference in weak_references if reference() is not None] == []
        weak_references.extend(weakref.ref(view.server.updates) for view in views)
        original_method(self, round_number, views)

    monkeypatch.setattr(RoundAttackRunner, "on_round_end", check_and_forward)
    run_study(
        noise, trials=1, attacks=PASSIVE_ROUND_ATTACKS, federation={"rounds": 3, "local_steps": 1}
    )
    assert len(weak_references) == 6


@pytest.mark.skipif(not os.environ.get("FEDMIA_DATA"), reason="FEDMIA_DATA is not set")
def test_only_local_dp_prevents_server_attack_on_location30():
    none, central, local = (
        run_study(
            {},
            workers=2,
            trials=5,
            candidates=2000,
            attacks=[{"kind": "update_cosine", "observer": "server"}],
            data={"name": "location30"},
            subpopulations={"kind": "random"},
            game={"members": 1250},
            federation={"clients": 50, "rounds": 20, "local_steps": 4},
            model={"hidden": [128]},
            training={"optimizer": "sgd", "learning_rate": 0.3},
            defenses=[
                "none",
                {"kind": "central_dp", "epsilon": 1, "clip": 0.3},
                {"kind": "local_dp", "epsilon": 1},
            ],
        )
        .summary.query("against == 'held_out'")
        .itertuples()
    )
    assert min(none.advantage_low, central.advantage_low) > 0.5
    assert local.advantage_high < local.bound_mechanism
