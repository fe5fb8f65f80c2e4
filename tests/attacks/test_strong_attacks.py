"""The calibrated, learned, label-only, white-box and active attacks, and per-record risk."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import fedmia
from fedmia.attacks import Attack
from fedmia.attacks.active.protocols import ActiveRun
from fedmia.attacks.base import History, PreviousTrial
from fedmia.attacks.learner import MembershipClassifier, TrainingExamples
from fedmia.config.cells import expand_cells
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.game.split import MembershipSplit
from fedmia.planning.attack_instances import expand_attacks
from fedmia.training.analyzers.dense import create_analyzer
from tests.attacks.support import list_table_attacks, make_label_view
from tests.attacks.test_round_attacks import compute_reference_gradients
from tests.support import Recorder, make_federation, make_random_table, make_trainer, run_study

ALL_ATTACKS = [
    {"kind": "shadow", "form": "salem"},
    {"kind": "rmia", "offline": True},
    {"kind": "loss_trajectory", "observer": "participant"},
    {"kind": "loss_trajectory", "observer": "server"},
    *(attack for attack in list_table_attacks() if attack.kind != "combined"),
]


def make_history(margins, roles, table=None):
    row_indices = np.arange(margins.shape[1])
    history = History(table or make_random_table(len(row_indices)), row_indices, 0, 64, {})
    for statistics, trial_roles in zip(margins, roles, strict=True):
        history.add(
            PreviousTrial(
                statistics, MembershipSplit(trial_roles, row_indices, row_indices, row_indices, 1)
            )
        )
    return history


def test_calibrated_scores_match_per_record_reference():
    rng = np.random.default_rng(0)
    roles = rng.permuted(np.tile([0, 0, 1, 1, 1, 0, 2, 1], (30, 1)), axis=1).T
    current_margins = rng.normal(size=30)
    margins = rng.normal(size=(8, 30)) + (roles == 0)
    in_margins, out_margins = (
        [margins[roles[:, index] == role, index] for index in range(30)] for role in (0, 1)
    )

    def fit_gaussian(margins_by_record, index):
        pooled_variance = np.mean([values.var(ddof=1) for values in margins_by_record])
        values = margins_by_record[index]
        count = len(values)
        variance = (
            (values.var() * count + 16 * pooled_variance) / (count - 1 + 16) * (1 + 1 / count)
        )
        return stats.norm(values.mean(), variance**0.5)

    ratios = expit(current_margins) / [
        expit(in_values).mean() + expit(out_values).mean()
        for in_values, out_values in zip(in_margins, out_margins, strict=True)
    ]
    expected = {
        "lira": [
            fit_gaussian(in_margins, index).logpdf(margin)
            - fit_gaussian(out_margins, index).logpdf(margin)
            for index, margin in enumerate(current_margins)
        ],
        "lira_offline": [
            stats.norm.ppf(fit_gaussian(out_margins, index).cdf(margin))
            for index, margin in enumerate(current_margins)
        ],
        "reference": [
            np.mean(out_margins[index] <= margin) for index, margin in enumerate(current_margins)
        ],
        "rmia": (ratios[:, None] / ratios >= 1).mean(axis=1),
    }
    for kind, expected_scores in expected.items():
        np.testing.assert_allclose(
            Attack.from_config(kind).decide(current_margins, make_history(margins, roles)),
            expected_scores,
            atol=1e-4,
        )


@pytest.mark.parametrize("kind", ["lira", "lira_offline", "reference", "rmia"])
@pytest.mark.parametrize(
    "roles", [[[0, 1, 2, 3]], [[0, 0, 0, 0]] * 2, [[0, 1, 2, 2], [1, 0, 2, 2]]]
)
def test_score_is_finite_and_monotone_without_in_or_out_references(kind, roles):
    history = make_history(
        np.arange(4.0 * len(roles)).reshape(-1, 4)[:, ::-1] % 3 - 2 * np.array(roles),
        np.array(roles),
    )
    low, high = (
        Attack.from_config(kind).decide(np.array([0, 0, value, 0.0]), history) for value in (-9, 9)
    )
    assert np.isfinite([low, high]).all()
    assert low[2] <= high[2]


def test_classifier_matches_scikit_learn_on_ramp_features():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(900, 2))
    weights = rng.uniform(0.5, 1.5, 900)
    is_member = rng.random(900) < expit(inputs[:, 0] ** 2 - 1)
    classifier = MembershipClassifier(
        TrainingExamples(inputs, is_member, weights / weights.mean(), is_member)
    )
    ramps = classifier._compute_ramps(inputs)[:, :-1]
    reference_model = LogisticRegression(C=1 / 3, tol=1e-9).fit(
        ramps, is_member, weights / weights.mean()
    )
    np.testing.assert_allclose(
        classifier.predict_log_odds(inputs), reference_model.decision_function(ramps), atol=1e-3
    )


def test_quantile_prediction_is_leave_one_out():
    history = make_history(np.zeros((0, 200)), [])
    margins = np.random.default_rng(0).normal(size=200)
    Attack.from_config("quantile").decide(margins, history)
    [smoother] = history.shared.values()
    assert np.abs(smoother.weights[smoother.support_indices, np.arange(200)]).max() < 1e-6


def test_label_only_attacks_measure_distance_to_linear_boundary():
    records = torch.tensor([[-0.4, 0], [-0.1, 0], [0.2, 0], [0.3, 0], [0.05, 0]])
    view = make_label_view(
        records, torch.tensor([0, 0, 1, 1, 0]), lambda inputs: (inputs[:, 0] > 0).long()
    )
    assert Attack.from_config("boundary").observe(view) == pytest.approx(
        [0.4, 0.1, 0.2, 0.3, 0], abs=2e-3
    )
    correct_fractions = Attack.from_config({"kind": "noise_robustness", "queries": 3000}).observe(
        view
    )
    probabilities = stats.norm.cdf(
        np.array([[0.4, 0.1, 0.2, 0.3, -0.05]]).T / np.geomspace(0.6, 0.075, 3000)
    )
    assert correct_fractions == pytest.approx(probabilities.mean(axis=1), abs=0.03)


def test_layer_norms_and_gradient_ascent_match_autograd():
    trainer = make_trainer(make_random_table(300, classes=3), learning_rate=0)
    federation = make_federation([9, 9], rounds=1)
    weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    losses, gradients = compute_reference_gradients(
        trainer.model_spec, weights, trainer.features, trainer.labels
    )
    norms, _ = create_analyzer(trainer.model_spec, weights).compute_layer_norms(
        trainer.features, trainer.labels
    )
    expected = torch.stack([gradients[:, :48].norm(dim=1), gradients[:, 48:].norm(dim=1)], 1)
    torch.testing.assert_close(
        norms * -torch.expm1(-losses)[:, None], expected, atol=1e-5, rtol=1e-4
    )
    perturbation = 0.5 * gradients[:20].sum(dim=0) / gradients[:20].sum(dim=0).norm()
    for observer in ("server", "participant"):
        recorder = Recorder(trainer, federation)
        attack = {"kind": "gradient_ascent", "observer": observer}
        transport = create_in_process_transport(trainer, [federation])
        run_active_attack(Attack.from_config(attack), np.arange(20), trainer, transport, recorder)
        torch.testing.assert_close(
            recorder.rounds[1].participant.next_model - weights, perturbation.float()
        )


def run_active_attack(attack, row_indices, trainer, transport, recorder):
    options = {"observer": attack.observer, "candidate_rows": row_indices}
    attack.run_protocol(ActiveRun(trainer, transport, recorder, **options))


def test_isolated_client_matches_single_client_federation():
    trainer = make_trainer(make_random_table())
    attack = Attack.from_config({"kind": "isolation", "observer": "server"})
    federation = make_federation([30, 20], rounds=3)
    recorder = Recorder(trainer, federation)
    run_active_attack(
        attack,
        np.arange(9),
        trainer,
        create_in_process_transport(trainer, [federation]),
        recorder,
    )
    view = recorder.rounds[-1].server
    expected_weights = Recorder(trainer, make_federation([30, 0], rounds=3)).final
    torch.testing.assert_close(view.sent - view.updates[0], expected_weights)


def run_all_attacks(noise, learning_rate, trials, rounds, steps):
    summary = run_study(
        noise,
        workers=2,
        trials=trials,
        attacks=ALL_ATTACKS,
        combine=True,
        subpopulations={"kind": "random", "groups": 1},
        federation={"clients": 3, "rounds": rounds, "local_steps": steps},
        training={"learning_rate": learning_rate},
    ).summary
    assert len(summary) == len(ALL_ATTACKS) + 3
    return summary.set_index(["observer", "attack"])


def test_every_attack_detects_memorization(noise):
    summary = run_all_attacks(noise, 0.01, trials=6, rounds=12, steps=50)
    # `neighbor_difference` detects a service that recognizes its members, not memorization.
    summary = summary.drop(["blind", "neighbor_difference"], level="attack")
    assert summary.query("advantage_low < 0.05").index.tolist() == []


def test_attacks_have_no_advantage_on_untrained_model(noise):
    summary = run_all_attacks({**noise, "model": {"hidden": [8]}}, 0, trials=150, rounds=1, steps=1)
    standard_errors = (summary["advantage_high"] - summary["advantage"]) / 1.98
    assert summary[summary["advantage"].abs() > 3.5 * standard_errors + 1e-9].index.tolist() == []


def test_combined_uses_only_attacks_available_to_its_observer():
    server_attacks = [
        {"kind": kind, "observer": "server"} for kind in ("update_cosine", "isolation")
    ]
    attacks = ["loss", "entropy", "mean_loss", "blind", *server_attacks]
    [cell] = expand_cells(
        fedmia.Scenario(data={"name": "rand"}, attacks=attacks, defenses=["digestive"])
    )
    inputs = {
        (instance.attack.observer, instance.variant.name): [
            source.name for source in instance.inputs
        ]
        for instance in expand_attacks(cell)
        if instance.inputs
    }
    assert inputs["model", "own"] == ["loss", "entropy"]
    assert inputs["server", "raw"] == ["loss", "entropy", "update_cosine"]
    assert inputs["server", "own"] == ["loss", "entropy", "update_cosine"]
    client_specific_pairs = [
        (instance, source)
        for instance in expand_attacks(cell)
        for source in instance.inputs
        if source.is_client_specific
    ]
    assert all(instance.scope == source.scope for instance, source in client_specific_pairs)
    assert cell.scenario.warmup == 4


def test_risk_is_attributed_to_memorized_group_and_rows(scenario_dict, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((300, 20))).assign(site=["constant"] * 200 + ["atypical"] * 100)
    frame.iloc[:200, :20] = 0
    frame["y"] = np.append(np.zeros(200, int), rng.integers(1, 5, 100))
    frame.to_csv(tmp_path / "a.csv", index=False)
    results = run_study(
        scenario_dict,
        tmp_path / "out",
        trials=16,
        attacks=["lira"],
        data={"path": tmp_path / "a.csv", "label": "y"},
        subpopulations={"column": "site"},
        game={"member_groups": 2},
        federation={"clients": 2, "rounds": 4, "local_steps": 60},
        model={"hidden": [64]},
    )
    risk = fedmia.load(tmp_path / "out").risk.set_index(["by", "value"])["advantage"]
    assert risk["group", "atypical"] > 0.5 > 0.1 > abs(risk["group", "constant"])
    assert risk["class", "0"] == pytest.approx(risk["group", "constant"])
    assert risk["client"].mean() == pytest.approx(results.summary["advantage"][0])
    exposure = results.exposure(0).set_index("row")
    assert exposure["exposure"].loc[202:].mean() > 0.5 > 0.1 > exposure["exposure"].loc[:201].mean()
    assert set(exposure["times_member"] + exposure["times_non_member"]) == {16}


@pytest.mark.skipif(not os.environ.get("FEDMIA_DATA"), reason="FEDMIA_DATA is not set")
def test_reference_attacks_have_ten_times_loss_attack_tpr_on_location30():
    overrides = {"trials": 8, "attacks": ["loss", "lira", "rmia"]}
    summary = fedmia.run(fedmia.Scenario.from_file("attacks", overrides)).summary.set_index(
        "attack"
    )
    assert (
        summary["tpr_at_1pct_fpr"][["lira", "rmia"]].min() > 10 * summary["tpr_at_1pct_fpr"]["loss"]
    )
    assert summary["advantage_high"]["combined"] >= summary["advantage"].max()


DIGITS_SCENARIO = {
    "data": {"name": "digits"},
    "subpopulations": {"kind": "kmeans", "groups": 3},
    "federation": {"clients": 3, "rounds": 4, "local_steps": 25},
    "trials": 6,
}


def test_participant_members_are_not_out_references():
    kinds = ("lira", "lira_offline", "rmia", "reference")
    attacks = [
        {"kind": kind, "observer": observer}
        for kind in kinds
        for observer in ("model", "participant")
    ]
    game = {"member_groups": ["0"], "member_share": 1}
    summary = run_study(
        DIGITS_SCENARIO, attacks=attacks, game=game, combine=False, warmup=6
    ).summary
    auc = summary.pivot(index="attack", columns="observer", values="auc")
    np.testing.assert_allclose(auc["participant"], auc["model"], atol=0.03)


def test_combined_retains_inputs_under_client_input_transforms(tmp_path):
    attacks = ["loss", {"kind": "shadow", "form": "salem"}]
    results = run_study(
        DIGITS_SCENARIO, tmp_path, attacks=attacks, defenses=["digestive"], candidates=900
    )
    own_variant_rows = results.summary.query("knowledge == 'own' and against == 'outsiders'")
    assert own_variant_rows["attack"].tolist() == ["loss", "shadow", "combined"]
    assert own_variant_rows["auc"].iloc[2] > own_variant_rows["auc"].iloc[0] - 0.03 > 0.55
    assert not results.trials.duplicated(["trial", "attack", "knowledge", "against"]).any()
