"""Regression: its gradients, utility and attacks against closed forms and autograd."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_curve
from torch import nn

import fedmia
from fedmia.attacks.outputs import Residual
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.data.table import encode_table
from fedmia.federation.views import ModelView
from fedmia.models.mlp import MlpSpec
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.tasks.regression import Regression
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.settings import TrainingSettings
from fedmia.training.trainer import Trainer
from tests.support import (
    CPU,
    flatten_tensors,
    make_federation,
    make_random_table,
    run_study,
    to_module,
    train_federations,
)


def build_flat_output_model(feature_count, output_count):
    return nn.Sequential(
        nn.Linear(feature_count, 4), nn.Tanh(), nn.Linear(4, output_count), nn.Flatten(0)
    )


MODEL_SPECS = {
    "mlp": MlpSpec((16, 8, 1)),
    "cnn": TorchModuleSpec(ModelSettings(kind="cnn", channels=(2,), hidden=()), (1, 4, 4), 1),
    "custom": TorchModuleSpec(
        ModelSettings(factory=f"{__name__}:build_flat_output_model"), (16,), 1
    ),
}


def make_regression_table():
    targets = np.random.default_rng(1).normal(size=12).astype(np.float32)
    return replace(make_random_table(12, 16), task="regression", real_targets=targets)


def compute_loop_results(model_spec, weights, table):
    """Each record's loss and gradient, from autograd on one record at a time."""
    module = (
        to_module(model_spec, weights)
        if isinstance(model_spec, MlpSpec)
        else model_spec.build_module()
    )
    nn.utils.vector_to_parameters(weights.clone(), module.parameters())
    records = torch.from_numpy(table.features).view(
        -1, 1, *getattr(model_spec, "input_shape", [16])
    )
    losses = [
        (module(record).sum() - target) ** 2 / 2
        for record, target in zip(records, table.targets.tolist(), strict=True)
    ]
    gradients = [flatten_tensors(torch.autograd.grad(loss, module.parameters())) for loss in losses]
    return torch.stack(losses).detach(), torch.stack(gradients)


@pytest.mark.parametrize("kind", MODEL_SPECS)
def test_clipped_step_and_gradient_statistics_equal_a_loop(kind):
    model_spec = MODEL_SPECS[kind]
    table = make_regression_table()
    federation = make_federation([12], batch=12, clip=1.5, noise=0, rounds=1, local_steps=1)
    weights = torch.from_numpy(federation.create_initial_weights(model_spec))
    trainer = Trainer(table, model_spec, TrainingSettings(optimizer="sgd", learning_rate=1), CPU)
    [trained_weights] = train_federations(trainer, [federation])
    _, gradients = compute_loop_results(model_spec, weights, table)
    norms = gradients.norm(dim=1)
    assert norms.min() < 1.5 < norms.max()
    update = weights - trained_weights
    torch.testing.assert_close(update, (1.5 / norms).clamp(max=1) @ gradients / 12)
    [statistics] = create_analyzer(model_spec, weights).compute_pairwise_statistics(
        update[None], trainer.features, trainer.labels
    )
    losses, _ = compute_loop_results(model_spec, trained_weights, table)
    cosines = torch.cosine_similarity(gradients, update[None])
    torch.testing.assert_close(statistics, torch.stack([losses, cosines, norms], dim=1))


def test_gaussian_residuals_give_the_closed_form_advantage():
    quantiles = norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    targets = np.random.default_rng(0).normal(size=40_000)
    predictions = targets + np.append(quantiles, 2 * quantiles)
    view = ModelView(predictions[:, None], targets, task=Regression())
    is_member = np.arange(40_000) < 20_000
    fpr, tpr, thresholds = roc_curve(is_member, Residual().observe(view))
    assert (tpr - fpr).max() == pytest.approx(0.3227, abs=2e-4)
    assert -thresholds[(tpr - fpr).argmax()] == pytest.approx(1.3596, abs=0.01)


def test_rmse_beats_the_mean_and_has_the_unit_of_the_label():
    table = encode_table(load_records(DataSettings(name="diabetes")))
    frame = pd.DataFrame(table.features).add_prefix("x")
    summaries = [
        run_study(
            {"trials": 5, "attacks": ["residual"]},
            data={
                "frame": frame.assign(y=factor * table.targets.astype(float) + 5),
                "label": "y",
                "task": "regression",
            },
            subpopulations={"kind": "random"},
        ).summary.iloc[0]
        for factor in (1, 1000)
    ]
    assert summaries[0]["model_learned"]
    assert summaries[0]["baseline_rmse"] == pytest.approx(1, abs=0.1)
    assert summaries[0]["held_out_rmse"] < 0.95 * summaries[0]["baseline_rmse"]
    assert summaries[1]["held_out_rmse"] == pytest.approx(
        1000 * summaries[0]["held_out_rmse"], rel=0.02
    )


def test_random_targets_are_not_learned_and_are_memorized():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((200, 30))).add_prefix("x").assign(y=rng.normal(size=200))
    summary = run_study(
        {"trials": 5, "warmup": 8, "combine": False, "federation": {"clients": 1}},
        attacks=["residual", "lira", "rmia", "gradient_norm"],
        data={"frame": frame, "label": "y", "task": "regression"},
        subpopulations={"kind": "random", "groups": 1},
    ).summary
    assert not summary["model_learned"].any()
    assert (summary["advantage_low"] > 0.2).all()


def load_targets(tmp_path, values, **settings):
    lines = [f"{index % 3};{value}" for index, value in enumerate(values)]
    (tmp_path / "a.csv").write_text("\n".join(["x;y", *lines]))
    return load_records(
        DataSettings(path=tmp_path / "a.csv", label="y", task="regression", **settings)
    )


def test_label_is_parsed_like_a_numeric_feature(tmp_path):
    records = load_targets(tmp_path, ["1,5", "NA", "2,25", "-9,000", "4"], missing=["-9"])
    assert records.targets.tolist() == [1.5, 2.25, 4]
    assert records.row_numbers.tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["low", "high"], "regression requires numbers"),
        (["1", "2", "3 kg"], "row 4, column 'y'"),
        (["7", "7"], "is 7 in every row"),
        ([*np.linspace(1, 5, 60).round(2), -9999], "like a missing-value code"),
    ],
)
def test_invalid_label_is_rejected(tmp_path, values, message):
    with pytest.raises(fedmia.InputError, match=message):
        load_targets(tmp_path, values)


def test_unsupported_settings_are_rejected_with_the_supported_ones():
    scenario = {"data": {"name": "diabetes"}, "subpopulations": {"kind": "random"}}
    with pytest.raises(fedmia.InputError) as caught:
        run_study(
            scenario,
            attacks=["entropy"],
            defenses=["label_smoothing"],
            audit={"kinds": "mislabelled"},
        )
    attack_error, defense_error, audit_error = caught.value.errors
    assert "entropy does not support the task 'regression'" in attack_error
    assert "residual" in attack_error and "min_k" not in attack_error
    assert "local_dp" in defense_error and "relax_loss" not in defense_error
    assert audit_error.startswith("audit.kinds")


def test_an_extreme_label_neither_compresses_the_others_nor_is_published():
    values = np.random.default_rng(0).normal(50, 10, 400).round(3)
    values[0] = 51234.5
    settings = DataSettings(
        frame=pd.DataFrame({"x": values[::-1] % 7, "y": values}), label="y", task="regression"
    )
    table = encode_table(load_records(settings, group_column=None))
    assert table.targets[1:].std() == pytest.approx(1, abs=0.1)
    assert table.target_scale * np.diff(table.targets[1:]) == pytest.approx(
        np.diff(values[1:]), abs=1e-3
    )
    assert any("Outliers in the label 'y'" in note for note in table.notes)
    assert table.classes == tuple(f"quartile {number}" for number in range(1, 5))
