"""The defenses that change what a client trains on, how it trains, or what it sends."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import cross_entropy

import fedmia
from fedmia.defenses import Defense
from fedmia.defenses.mmd import compute_squared_mmd
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.hooks import Hooks
from fedmia.training.preparation import DatasetPreparationContext
from fedmia.training.step import Step
from tests.defenses.registry import (
    FAST_DEFENSE_SETTINGS,
    TRAINING_DEFENSE_KINDS,
    VARIANT_CONFIGS,
    format_config,
    speed_up_config,
)
from tests.support import (
    create_job,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    to_module,
    train_federations,
    train_over_messages,
)

TABLE = replace(make_random_table(features=36, classes=4), image_shape=(1, 6, 6))


def create_defense(kind, **settings):
    return Defense.from_config({"kind": kind, **settings})


def create_federation(sizes=(60,), **settings):
    """Create a federation without DP, whose reserves are the last 100 rows."""
    federation = make_federation(sizes, clip=math.inf, noise=0, **{"rounds": 1, **settings})
    reserves = np.array_split(np.arange(200, 300), len(sizes))
    return replace(federation, reserves=dict(enumerate(reserves)))


def create_trainer(*hooks, table=TABLE, **training):
    return make_trainer(table, (64,), hooks=hooks, **{"batch_size": 16, **training})


def train_model(*hooks, table=TABLE, steps=8, **training):
    trainer = create_trainer(*hooks, table=table, **training)
    return train_federations(trainer, [create_federation(local_steps=steps)])[0]


def compute_loss(weights, row_indices):
    trainer = create_trainer()
    return float(
        cross_entropy(
            trainer.compute_logits(weights, trainer.features[row_indices]),
            trainer.labels[row_indices],
        )
    )


INITIAL_WEIGHTS = torch.from_numpy(
    create_federation().create_initial_weights(create_trainer().model_spec)
)
MEMBER_INDICES = slice(60)
RESERVE_INDICES = slice(200, 300)


def create_first_steps(hook, table=TABLE):
    """Return the first step of two clients of unequal size, without and with `hook`."""
    federation = create_federation((60, 9), batch=40)
    jobs = [create_job(federation, client, 1) for client in (0, 1)]
    batch = next(create_trainer().sample_batches(jobs))
    steps = []
    for trainer in (create_trainer(table=table), create_trainer(hook, table=table)):
        steps.append(Step(trainer, jobs, INITIAL_WEIGHTS.repeat(2, 1), None))
        steps[-1].begin_step(batch)
    return steps


def create_preparation_context(table=TABLE):
    jobs = [create_job(create_federation(), 0, 1)]
    return DatasetPreparationContext(create_trainer(table=table), jobs, INITIAL_WEIGHTS[None])


@pytest.mark.parametrize(
    ("kind", "zero_settings"),
    [
        ("weight_decay", {"strength": 0}),
        ("dropout", {"rate": 0}),
        ("label_smoothing", {"smoothing": 0}),
        ("mixup", {"alpha": 0}),
        ("mmd", {"alpha": 0, "strength": 0}),
        ("adversarial", {"strength": 0}),
        ("relax_loss", {"target": 0}),
        ("pruning", {"sparsity": 0}),
        ("augmentation", {"shift": 0}),
        ("feature_noise", {"deviation": 0}),
        ("sgld", {"temperature": 0}),
        ("sparsification", {"sparsity": 0}),
        ("quantisation", {"bits": 32}),
    ],
)
def test_zero_strength_has_no_effect_and_default_strength_has(kind, zero_settings):
    undefended_weights = train_model(optimizer="sgd", steps=20)
    actual = train_model(create_defense(kind, **zero_settings), optimizer="sgd", steps=20)
    torch.testing.assert_close(actual, undefended_weights, atol=1e-6, rtol=0)
    assert (
        train_model(create_defense(kind), steps=150) - train_model(steps=150)
    ).abs().max() > 1e-3


@pytest.mark.parametrize(
    "config",
    [*({"kind": kind} for kind in TRAINING_DEFENSE_KINDS), *VARIANT_CONFIGS],
    ids=format_config,
)
def test_stacked_training_matches_training_over_messages(config):
    trainer = create_trainer(create_defense(**speed_up_config(config)), optimizer="sgd")
    federation = create_federation((60, 35, 7), rounds=2, local_epochs=2)
    single_weights, messages = train_over_messages(trainer, federation)
    stacked_weights = train_federations(trainer, [replace(federation, trial=1), federation])[1]
    np.testing.assert_allclose(stacked_weights, single_weights, atol=1e-4)
    assert {name for _, reply in messages for name in reply} == {"arrays", "metrics"}


@pytest.mark.parametrize(("decay", "smoothing"), [(0.1, 0), (0, 0.3)])
def test_weight_decay_and_label_smoothing_match_torch(decay, smoothing):
    trainer = create_trainer()
    job = create_job(create_federation(local_steps=8), 0, 1)
    module = to_module(trainer.model_spec, INITIAL_WEIGHTS)
    optimizer = torch.optim.SGD(module.parameters(), 0.1, weight_decay=decay)
    for batch in trainer.sample_batches([job]):
        row_indices = batch.rows[batch.record_mask > 0]
        optimizer.zero_grad()
        logits = module(trainer.features[row_indices])
        labels = trainer.labels[row_indices]
        (cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum") / 16).backward()
        optimizer.step()
    hooks = [
        create_defense("weight_decay", strength=decay),
        create_defense("label_smoothing", smoothing=smoothing),
    ]
    actual = train_model(*hooks, optimizer="sgd", learning_rate=0.1)
    torch.testing.assert_close(actual, flatten_tensors(module.parameters()), atol=1e-5, rtol=0)


def test_dropout_preserves_the_mean_and_matches_autograd():
    _, step = create_first_steps(create_defense("dropout", rate=0.25))
    mask = step.sample_dropout_mask(64)[:1]
    record_factors = mask[step.record_mask[:1] > 0]
    assert ((record_factors == 0).float().mean(), record_factors.mean()) == pytest.approx(
        (0.25, 1), abs=0.04
    )
    network = DenseStack(step.model_spec, INITIAL_WEIGHTS[None])
    network.mask_sampler = lambda units: mask
    actual = torch.zeros(1, len(INITIAL_WEIGHTS))
    backward = network.backward(2 * network.forward(step.features[:1]))
    network.add_gradient_sum(
        network.split_parameters(actual), backward, scale=torch.ones(mask.shape[:2])
    )
    module = to_module(step.model_spec, INITIAL_WEIGHTS)
    module[2](module[:2](step.features[0]) * mask[0]).square().sum().backward()
    torch.testing.assert_close(
        actual[0], flatten_tensors(parameter.grad for parameter in module.parameters())
    )


def test_early_stopping_sends_the_weights_with_minimum_reserve_loss():
    weight_history = []

    class Spy(Hooks):
        def after_step(self, step):
            weight_history.append(step.weights[0].clone())

    table = replace(TABLE, labels=(TABLE.features[:, 0] * 4).astype(int))
    sent_weights = train_model(
        create_defense("early_stopping", every=1, rows=20_000), Spy(), table=table, steps=200
    )
    trainer = create_trainer(table=table)
    features = trainer.features[RESERVE_INDICES]
    labels = trainer.labels[RESERVE_INDICES]
    *step_losses, sent_loss = (
        cross_entropy(trainer.compute_logits(weights, features), labels)
        for weights in (*weight_history, sent_weights)
    )
    assert sent_loss < min(step_losses) + 0.02 < step_losses[-1] - 0.1


def test_mixup_uses_one_coefficient_and_ignores_padding():
    before, after = create_first_steps(create_defense("mixup"))
    for model, is_record in enumerate(before.record_mask > 0):
        original, mixed = (
            torch.cat([step.features[model, is_record], step.targets[model].T[is_record]], dim=1)
            for step in (before, after)
        )
        coefficients = torch.linalg.lstsq(
            original[:, :36].T.double(), mixed[:, :36].T.double()
        ).solution.T
        if len(original) < 36:
            torch.testing.assert_close(coefficients.float() @ original, mixed, atol=1e-4, rtol=0)
            assert ((coefficients > 1e-4).sum(dim=1) <= 2).all()
            assert len(coefficients[coefficients > 1e-4].round(decimals=3).unique()) in (2, 3)
        torch.testing.assert_close(mixed.sum(dim=0), original.sum(dim=0))


def test_squared_mmd_matches_reference_implementation():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1, 1], 12)
    reference_probabilities = rng.dirichlet([1, 2, 3], 9)
    labels = np.arange(12) % 3
    reference_labels = np.arange(9) % 2

    def compute_kernel_mean(left, column_offset):
        return np.mean(
            [
                np.exp(-((x - y) @ (x - y)) / 2 / bandwidth**2)
                for x, y, bandwidth in product(left, column_offset, (0.1, 0.3, 1))
            ]
        )

    def compute_class_mmd(label):
        batch = probabilities[labels == label]
        reference = reference_probabilities[reference_labels == label]
        return (
            compute_kernel_mean(batch, batch)
            + compute_kernel_mean(reference, reference)
            - 2 * compute_kernel_mean(batch, reference)
        )

    expected = np.mean([compute_class_mmd(0), compute_class_mmd(1)])
    arrays = probabilities, np.eye(3)[labels], reference_probabilities, np.eye(3)[reference_labels]
    actual = compute_squared_mmd(*(torch.tensor(array.T[None]) for array in arrays))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "settings"), [("mmd", {"alpha": 0, "strength": 10}), ("adversarial", {})]
)
def test_penalty_reduces_the_generalization_gap(kind, settings):
    def compute_generalization_gap(*hooks):
        weights = train_model(*hooks, steps=300)
        return compute_loss(weights, RESERVE_INDICES) - compute_loss(weights, MEMBER_INDICES)

    defended_gap = compute_generalization_gap(create_defense(kind, **settings))
    assert defended_gap < 0.6 * compute_generalization_gap()


@pytest.mark.parametrize("target", [0.4, 0.8])
def test_relax_loss_holds_the_training_loss_near_its_target(target):
    actual = train_model(
        create_defense("relax_loss", target=target), steps=600, learning_rate=0.003
    )
    assert compute_loss(actual, MEMBER_INDICES) == pytest.approx(target, abs=0.15)
    assert compute_loss(train_model(steps=600, learning_rate=0.003), MEMBER_INDICES) < 0.1


def test_pruning_and_sparsification_keep_only_the_largest():
    undefended_weights = train_model()
    for kind, origin in (("pruning", 0), ("sparsification", INITIAL_WEIGHTS)):
        actual = train_model(create_defense(kind, sparsity=0.75)) - origin
        undefended = undefended_weights - origin
        expected = undefended * (undefended.abs() > undefended.abs().quantile(0.75))
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_quantisation_is_unbiased_and_has_the_expected_levels():
    actual = train_model(create_defense("quantisation", bits=2)) - INITIAL_WEIGHTS
    undefended = train_model() - INITIAL_WEIGHTS
    levels = (3 * actual / undefended.abs().max()).round(decimals=2)
    assert levels.unique().tolist() == [-3, -1, 1, 3]
    for sign_mask in (undefended > 0, undefended < 0):
        assert stats.ttest_1samp((actual - undefended)[sign_mask], 0).pvalue > 0.001


def test_augmentation_only_shifts_and_mirrors():
    before, after = create_first_steps(create_defense("augmentation", shift=1, flip=True))
    observed_transforms = set()
    for image, augmented_image in zip(
        *(step.features[step.record_mask > 0] for step in (before, after)), strict=True
    ):
        padded = np.pad(image.view(6, 6), 1)
        [transform] = (
            (row_offset, column_offset, direction)
            for row_offset in range(3)
            for column_offset in range(3)
            for direction in (1, -1)
            if np.array_equal(
                padded[:, ::direction][
                    row_offset : row_offset + 6, column_offset : column_offset + 6
                ].ravel(),
                augmented_image,
            )
        )
        observed_transforms.add(transform)
    assert len(observed_transforms) > 12


def test_feature_noise_and_sgld_have_the_expected_standard_deviations():
    before, after = create_first_steps(create_defense("feature_noise", deviation=0.3))
    noise = (after.features - before.features)[before.record_mask > 0]
    assert stats.kstest(noise.flatten() / 0.3, "norm").pvalue > 0.001
    settings = {"steps": 1, "optimizer": "sgd", "learning_rate": 0.1}
    noise = train_model(create_defense("sgld", temperature=3), **settings) - train_model(**settings)
    assert stats.kstest(noise / math.sqrt(2 * 0.1 * 3 / 60), "norm").pvalue > 0.001


def test_distillation_uses_reserve_features_with_teacher_labels():
    table = replace(TABLE, labels=np.where(np.arange(300) < 60, 2, 0))
    [dataset] = create_defense("distillation").prepare(create_preparation_context(table))
    np.testing.assert_array_equal(dataset.features, TABLE.features[RESERVE_INDICES])
    assert dataset.targets[:, 2].min() > 0.99


def test_selena_soft_label_is_independent_of_the_record_label():
    selena = create_defense("selena", models=6, left_out=2, epochs=5)
    labels = TABLE.labels.copy()
    labels[7] = (labels[7] + 1) % 4
    [before], [after] = (
        selena.prepare(create_preparation_context(table))
        for table in (TABLE, replace(TABLE, labels=labels))
    )
    differences = (after.targets - before.targets).abs().sum(dim=1)
    assert differences[7] == 0
    assert (differences > 1e-4).sum() > 45


@pytest.mark.parametrize(
    "kind", ["early_stopping", "mmd", "adversarial", "distillation", "mem_guard"]
)
def test_missing_reserve_is_rejected(scenario_dict, kind):
    with pytest.raises(fedmia.InputError, match=f"game.reserve: {kind} needs rows at each client"):
        run_study(scenario_dict, defenses=[{"kind": kind}])


@pytest.mark.parametrize(
    "kind",
    ["mixup", "mmd", "relax_loss", "adversarial", "distillation", "selena", "generated_data"],
)
def test_record_level_dp_is_rejected_with_defenses_that_couple_records(scenario_dict, kind):
    defense_config = {"kind": "local_dp", "epsilon": 1, "with": [{"kind": kind}]}
    with pytest.raises(fedmia.InputError, match=f"cannot be combined with {kind}"):
        run_study(scenario_dict, defenses=[defense_config])


@pytest.mark.parametrize(
    "kind",
    [
        kind
        for kind in TRAINING_DEFENSE_KINDS
        if kind != "early_stopping" and not create_defense(kind).couples_records
    ],
)
def test_dp_compatible_defenses_preserve_gradient_sensitivity(kind):
    gradient_sums = []

    class Spy(Hooks):
        def change_gradient(self, step, gradient):
            gradient_sums.append(20 * gradient.clone())

    changed_table = replace(TABLE, features=TABLE.features.copy())
    changed_table.features[7] = 99
    federation = make_federation([20], batch=20, clip=0.1, noise=0, rounds=1, local_steps=1)
    for table in (TABLE, changed_table):
        train_federations(create_trainer(create_defense(kind), Spy(), table=table), [federation])
    assert 0 < (gradient_sums[0] - gradient_sums[1]).norm() <= 0.2 + 1e-5


@pytest.mark.parametrize("model", [{"hidden": [8]}, {"kind": "cnn", "channels": [2], "hidden": []}])
def test_every_defense_runs_on_mlp_and_cnn_with_infinite_epsilon(model):
    kinds = TRAINING_DEFENSE_KINDS
    settings_by_kind = {
        **FAST_DEFENSE_SETTINGS,
        "selena": {"epochs": 1, "models": 2, "left_out": 1},
        "dropout": {"spatial": "kind" in model},
    }
    summary = run_study(
        {"trials": 1, "data": {"name": "digits"}, "subpopulations": {"kind": "random"}},
        model=model,
        game={"members": 100, "reserve": 0.2},
        federation={"clients": 2, "rounds": 2, "local_steps": 3},
        defenses=[{"kind": kind, **settings_by_kind.get(kind, {})} for kind in kinds],
    ).summary
    assert list(summary["defense"].unique()) == kinds
    assert (summary["epsilon"] == math.inf).all()
    assert not summary["bound_applies"].any()


@pytest.mark.parametrize(
    "pair",
    [("mmd", "relax_loss"), ("adversarial", "mmd"), ("mmd", "mixup"), ("selena", "distillation")],
)
def test_conflicting_defenses_are_rejected(scenario_dict, pair):
    with pytest.raises(fedmia.InputError, match="cannot combine"):
        run_study(scenario_dict, defenses=[{"kind": pair[0], "with": [{"kind": pair[1]}]}])


def test_running_statistics_are_not_modified(scenario_dict, tmp_path):
    scenario_dict |= {"trials": 1, "model": {"factory": "tests.user_models:batch_norm"}}
    scenario_dict["federation"] |= {"rounds": 1}
    defense_configs = [
        {"kind": kind} for kind in ("none", "quantisation", "sparsification", "pruning")
    ]
    results = run_study(scenario_dict, tmp_path / "out", defenses=defense_configs)
    undefended_weights, *defended_weights = (results.weights(cell, 0) for cell in range(4))
    [name] = (name for name in undefended_weights if name.endswith("running_var"))
    for weights in defended_weights:
        np.testing.assert_array_equal(weights[name], undefended_weights[name])
    with pytest.raises(fedmia.InputError, match="BatchNorm"):
        run_study(scenario_dict, game={"reserve": 0.2}, defenses=[{"kind": "mmd"}])
