"""The attacks that query the model for labels or outputs, and the attacker's own models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

import fedmia
from fedmia.attacks import Attack
from fedmia.attacks.context import AttackContext
from fedmia.attacks.differential_comparison import compute_differential_scores
from fedmia.attacks.proxy_reference import synthesize_rows
from fedmia.attacks.query_views import QueryView
from fedmia.execution.worker import BatchWorker
from fedmia.models.mlp import MlpSpec
from fedmia.planning.plan import plan_study
from fedmia.simulation.trial_batch import TrialBatch
from fedmia.training.frozen_model import FrozenModel
from tests.attacks.support import (
    FAST_ATTACK_SETTINGS,
    create_record_fields,
    list_table_attacks,
    make_context,
    make_label_view,
)
from tests.support import make_random_table, run_study
from tests.training.test_devices import HostReadCounter

OVERFIT_FEDERATION = {"clients": 2, "rounds": 3, "local_steps": 30}


def compute_squared_mmd(first, second):
    variances = [1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 5, 10, 15, 20, 25, 30, 35, 100]
    variances = np.array([*variances, 1e3, 1e4, 1e5, 1e6])

    def compute_mean_kernel(left, right):
        return np.exp(-cdist(left, right, "sqeuclidean")[..., None] / (2 * variances)).sum(2).mean()

    return (
        compute_mean_kernel(first, first)
        + compute_mean_kernel(second, second)
        - 2 * compute_mean_kernel(first, second)
    )


def compute_move_loss(point, members, non_members):
    before = compute_squared_mmd(np.vstack([members, point]), non_members)
    return before - compute_squared_mmd(members, np.vstack([non_members, point]))


def test_differential_comparison_separates_two_clusters_at_zero():
    points = np.repeat([[1, 1, 0], [0.5, 0.5, 0.3]], 10, axis=0)
    scores = compute_differential_scores(points, [points], points[[-1] * 20])
    assert (scores > 0).tolist() == [True] * 10 + [False] * 10


def test_differential_scores_match_explicit_moves():
    rng = np.random.default_rng(0)
    points = rng.random((15, 3))
    non_members = rng.random((20, 3)) * 0.5
    members = batch = rng.random((20, 3)) ** 0.7
    while True:
        losses = np.array(
            [
                compute_move_loss(point, np.delete(members, index, axis=0), non_members)
                for index, point in enumerate(members)
            ]
        )
        if (losses >= 0).all():
            break
        members = members[losses >= 0]
    assert 1 < len(members) < len(batch)
    expected = [compute_move_loss(point, members, non_members) for point in points]
    scores = compute_differential_scores(points, [batch], non_members)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_degenerate_settings_reduce_to_simpler_attacks(noise):
    attacks = [
        "loss",
        "lira",
        "correctness",
        {"kind": "loss_trajectory", "epochs": 0},
        {"kind": "optimized_query", "steps": 0, "queries": 1},
        {"kind": "augmentation_vector", "copies": 0},
    ]
    trials = run_study(
        noise, attacks=attacks, trials=2, warmup=3, federation=OVERFIT_FEDERATION
    ).trials.set_index("attack")[["advantage", "auc"]]
    assert trials["advantage"].min() > 0.1
    for kind, expected_kind in [
        ("loss_trajectory", "loss"),
        ("optimized_query", "lira"),
        ("augmentation_vector", "correctness"),
    ]:
        np.testing.assert_allclose(trials.loc[kind], trials.loc[expected_kind], atol=1e-9)


def test_label_transfer_is_unaffected_by_label_only_outputs(noise):
    attacks = [
        {"kind": "label_transfer", "observer": "service", "epochs": 2},
        {"kind": "loss_trajectory", "observer": "service", "epochs": 0},
    ]
    defenses = [{"kind": "none"}, {"kind": "label_only"}]
    aucs = run_study(noise, attacks=attacks, defenses=defenses, trials=2, warmup=1).trials.pivot(
        index=["attack", "trial", "against"], columns="cell", values="auc"
    )
    is_equal = aucs[0] == aucs[1]
    assert is_equal["label_transfer"].all()
    assert not is_equal["loss_trajectory"].any()


def test_label_transfer_with_a_uniform_student_is_correctness(monkeypatch):
    model_spec = MlpSpec((4, 3))
    student = FrozenModel(model_spec, torch.zeros(model_spec.size))
    monkeypatch.setattr(AttackContext, "train_students", lambda *_: iter([[student] * 2]))
    features = torch.rand(40, 4)
    labels = torch.arange(40) % 3
    view = make_label_view(features, labels, lambda inputs: inputs[:, :3].argmax(dim=1))
    expected = np.where(features[:, :3].argmax(dim=1) == labels, -np.log(3), -100)
    np.testing.assert_allclose(Attack.from_config("label_transfer").observe(view), expected)


def test_students_reproduce_the_soft_labels_of_a_linear_teacher():
    context = make_context(make_random_table(200, classes=3))
    features = context.table_features - 0.5
    probabilities = (features @ torch.randn(5, 3)).softmax(dim=1)
    *_, [student] = context.train_students(
        features, probabilities, [np.arange(200)], 60, is_linear=True
    )
    assert (student.compute_logits(features).softmax(dim=1) - probabilities).abs().mean() < 0.02


def test_augmented_images_match_scipy():
    images = torch.from_numpy(
        ndimage.gaussian_filter(np.random.default_rng(0).random((4, 9, 12)), 1)
    )
    queries = []

    def classify(inputs):
        queries.append(inputs.view(4, 9, 12).numpy())
        return torch.zeros(4, dtype=torch.long)

    features = images.float().flatten(1)
    view = make_label_view(features, torch.arange(4) % 2, classify, image_shape=(1, 9, 12))
    bits = Attack.from_config("augmentation_vector").observe(view)
    assert bits.tolist() == [[1] * 7, [0] * 7] * 2
    shifts = [(0, 0), (1, 0), (0, 1), (0, -1), (-1, 0)]
    expected = [ndimage.shift(images, (0, *shift), order=0, mode="nearest") for shift in shifts] + [
        ndimage.rotate(images, angle, (1, 2), reshape=False, order=1, mode="nearest")
        for angle in (8, -8)
    ]
    np.testing.assert_allclose(queries, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["noise_robustness", "boundary", "augmentation_vector"])
def test_label_queries_are_relative_to_the_feature_ranges(kind):
    features = torch.rand(60, 3)
    features[:2] = torch.tensor([[0.0], [1.0]])
    labels = (features.sum(dim=1) > 1.4).long()
    spans = torch.tensor([1 / 64, 4, 256])
    view = make_label_view(features, labels, lambda inputs: (inputs.sum(dim=1) > 1.5).long())
    scaled_view = make_label_view(
        features * spans, labels, lambda inputs: view.classify(inputs / spans), scaling="none"
    )
    attack = Attack.from_config(kind)
    np.testing.assert_allclose(attack.observe(scaled_view), attack.observe(view), atol=1e-5)


def test_optimized_queries_separate_in_from_out_models_within_the_radius(monkeypatch):
    features = torch.rand(30, 5)
    fields = create_record_fields(features, torch.arange(30) % 2)
    model_spec = MlpSpec((5, 2))
    models = [FrozenModel(model_spec, torch.randn(model_spec.size)) for _ in range(2)]
    row_sets = []
    monkeypatch.setattr(
        AttackContext, "train_references", lambda *values: row_sets.extend(values[3]) or models
    )
    queries = []
    view = QueryView(
        **fields,
        predict=lambda inputs: queries.append(inputs) or torch.zeros(30, 2),
        predict_auxiliary=None,
    )
    settings = {"kind": "optimized_query", "queries": 1, "model_pairs": 1, "radius": 0.2}
    Attack.from_config(settings).observe(view)
    assert sorted(np.concatenate(row_sets)) == list(range(30))
    expected = features.clone().requires_grad_()
    optimizer = torch.optim.Adam([expected], 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        for model, row_indices in zip(models, row_sets, strict=True):
            logits = expected @ model.weights[:10].view(2, 5).T + model.weights[10:]
            targets = torch.from_numpy(10.0 * np.isin(np.arange(30), row_indices))
            (logits[torch.arange(30), view.labels] - targets).square().sum().backward()
        optimizer.step()
        expected.data.clamp_(features - 0.2, features + 0.2)
    torch.testing.assert_close(queries[0], expected.detach(), atol=1e-4, rtol=0)


@given(st.integers(2, 40), st.integers(1, 80), st.integers(1, 3))
def test_auxiliary_rows_exclude_the_subjects_that_they_score(subject_count, max_count, size):
    subjects = np.arange(40 * size) % 40
    row_indices = np.flatnonzero(subjects < subject_count)
    context = make_context(make_random_table(len(subjects)), row_indices, subjects=subjects)
    auxiliary_rows = context.sample_auxiliary_rows(max_count)
    assert sorted(np.concatenate(auxiliary_rows.record_sets)) == list(range(len(row_indices)))
    for row_set, record_set in zip(
        auxiliary_rows.row_sets, auxiliary_rows.record_sets, strict=True
    ):
        assert min(max_count, len(subjects) // 2) <= len(row_set) <= max_count
        training_subjects = subjects[auxiliary_rows.row_indices[row_set]]
        assert not np.isin(training_subjects, subjects[row_indices[record_set]]).any()


def test_references_of_other_groups_never_train_on_the_group_of_their_record(monkeypatch):
    table = make_random_table(90)
    groups = np.arange(90) % 3
    row_sets = []
    train_references = AttackContext.train_references
    monkeypatch.setattr(
        AttackContext,
        "train_references",
        lambda *values: row_sets.extend(values[3]) or train_references(*values),
    )
    fields = create_record_fields(torch.from_numpy(table.features), torch.from_numpy(table.labels))
    fields["context"] = make_context(table, groups=groups)
    view = QueryView(**fields, predict=lambda inputs: inputs[:, :2], predict_auxiliary=None)
    attack = Attack.from_config({"kind": "proxy_reference", "rows": "other_groups", "models": 6})
    is_used = ~np.isnan(attack.observe(view)[:, 1:])
    assert (is_used.sum(axis=1) == 3).all()
    for row_indices, record_mask in zip(row_sets, is_used.T, strict=True):
        assert not np.isin(groups[record_mask], groups[row_indices]).any()


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"kind": "proxy_reference", "rows": "other_groups"}, "requires at least 2 groups, got 1"),
        ({"kind": "augmentation_vector", "shift": 2}, "does not use shift on a table"),
        (
            {"kind": "loss_trajectory", "observer": "server", "epochs": 3},
            "does not use epochs for the server",
        ),
    ],
)
def test_unsupported_settings_are_rejected_before_training(scenario_dict, attack, message):
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, attacks=[attack], subpopulations={"kind": "random", "groups": 1})


def test_cached_round_trajectories_and_references_reproduce_a_run(scenario_dict, tmp_path):
    attacks = [{"kind": "loss_trajectory", "observer": "server"}, "proxy_reference"]
    federation = {"clients": 3, "clients_per_round": 1, "rounds": 11, "local_steps": 1}
    sections = {"attacks": attacks, "federation": federation, "warmup": 2}
    run_study(scenario_dict, tmp_path / "out", trials=1, **sections)
    resumed = run_study(scenario_dict, tmp_path / "out", trials=2, **sections).trials
    expected = run_study(scenario_dict, trials=2, **sections).trials
    np.testing.assert_allclose(resumed["auc"], expected["auc"], atol=1e-3)


def test_synthetic_rows_keep_class_marginals_and_categories_but_no_correlation():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=4000)
    values = rng.random(4000) + labels
    is_east = rng.random(4000) < 0.3
    table = replace(
        make_random_table(4000),
        features=np.column_stack([values, values, is_east, ~is_east]).astype(np.float32),
        labels=labels,
        feature_names=("age", "copy", "ward=east", "ward=west"),
    )
    features, labels = synthesize_rows(make_context(table), rng)
    residuals = features[:, :2] - labels[:, None]
    assert residuals.mean(dim=0).tolist() == pytest.approx([0.5, 0.5], abs=0.03)
    assert abs(residuals.T.corrcoef()[0, 1]) < 0.08
    assert (features[:, 2:].sum(dim=1) == 1).all()


def test_statistics_do_not_depend_on_the_clients_of_other_records(scenario_dict, monkeypatch):
    kinds = ["differential_comparison", "loss_trajectory", "label_transfer", "self_influence"]
    attacks = [{"kind": kind, **FAST_ATTACK_SETTINGS.get(kind, {})} for kind in kinds]
    defenses = [{"kind": "digestive", "surrogate_steps": 1}]
    scenario = fedmia.Scenario(**scenario_dict, attacks=attacks, defenses=defenses)

    def compute_statistics(other_client_id):
        client_ids = np.where(np.arange(240) < 100, 0, other_client_id)
        monkeypatch.setattr("fedmia.game.game.assign_target_clients", lambda *_: client_ids)
        [result] = BatchWorker(plan_study(scenario, 1))(
            [TrialBatch(0, range(1))], torch.device("cpu")
        )
        arrays = result.trial_statistics[0].attack_statistics
        return np.column_stack(arrays)

    expected = compute_statistics(0)
    statistics = compute_statistics(1)
    np.testing.assert_allclose(statistics[:100], expected[:100], atol=1e-4)
    assert np.abs(statistics[100:] - expected[100:]).max() > 0.01


@pytest.mark.parametrize("model", [{"hidden": [4]}, {"kind": "cnn", "channels": [2], "hidden": []}])
def test_query_attacks_keep_their_tensors_on_the_device(model):
    # The meta device supports neither `bincount` nor moving a module, which embeddings require.
    excluded_kinds = ["boundary"]
    if "channels" in model:
        excluded_kinds += ["self_influence", "weight_displacement"]
    scenario = fedmia.Scenario(
        data={"name": "digits"},
        subpopulations={"kind": "random"},
        game={"members": 40},
        federation={"clients": 2, "rounds": 1, "local_steps": 1},
        model=model,
        candidates=20,
        attacks=[
            attack
            for attack in list_table_attacks()
            if attack.access in ("labels", "queries", "network")
            and attack.kind not in excluded_kinds
        ],
    )
    plan = plan_study(scenario, 1)
    with HostReadCounter():
        [result] = BatchWorker(plan)([TrialBatch(0, range(1))], torch.device("meta"))
    assert result.failure is None
