"""The CNN and module backends, with the dense stack and autograd as references."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

import fedmia
from fedmia.defenses.digestive import Digestive
from fedmia.defenses.digestive.surrogate import SurrogateEstimator
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.trainer import Trainer
from tests.attacks.test_round_attacks import PASSIVE_ROUND_ATTACKS
from tests.support import (
    CPU,
    flatten_tensors,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
    train_over_messages,
)

USER_MODELS = "tests.user_models"
NO_DP = {"clip": math.inf, "noise": 0}
RECORD_DP = {"kind": "local_dp", "epsilon": 8}
CENTRAL_DP = {"kind": "central_dp", "epsilon": 8}


def create_module_trainer(table, defense=None, shape=None, **model):
    model_spec = TorchModuleSpec(
        ModelSettings(**model), shape or table.features.shape[1:], len(table.classes)
    )
    return Trainer(
        table,
        model_spec,
        make_trainer(table, optimizer="sgd").settings,
        CPU,
        defense and defense.front,
    )


@pytest.mark.parametrize(
    ("settings", "defense"),
    [
        ({"clip": 0.3, "noise": 0.5}, None),
        ({**NO_DP, "strategy": "fedprox"}, None),
        (NO_DP, Digestive(width=4, surrogate_steps=9)),
    ],
)
def test_module_backend_matches_dense_stack(settings, defense, monkeypatch):
    table = make_random_table(classes=3)
    dense_trainer = make_trainer(table, front=defense, optimizer="sgd")
    monkeypatch.setattr(
        TorchModuleSpec,
        "create_initial_weights",
        lambda _, rng: dense_trainer.model_spec.create_initial_weights(rng),
    )
    autograd_trainer = create_module_trainer(table, defense, factory=f"{USER_MODELS}:mlp")
    federations = [
        make_federation([40, 3, 9], batch=2, rounds=2, trial=trial, **settings) for trial in (0, 1)
    ]
    weights = train_federations(dense_trainer, federations)
    torch.testing.assert_close(
        train_federations(autograd_trainer, federations), weights, atol=1e-4, rtol=0
    )
    analyzer_inputs = weights[1:] - weights[:1], dense_trainer.features, dense_trainer.labels
    statistics = [
        create_analyzer(trainer.model_spec, weights[0]).compute_pairwise_statistics(
            *analyzer_inputs
        )
        for trainer in (dense_trainer, autograd_trainer)
    ]
    torch.testing.assert_close(*statistics, atol=1e-4, rtol=1e-3)
    if defense:
        estimators = [
            SurrogateEstimator(trainer, federations, defense.surrogate_steps)
            for trainer in (dense_trainer, autograd_trainer)
        ]
        for estimator in estimators:
            estimator.fit_final(weights)
        torch.testing.assert_close(estimators[0].weights, estimators[1].weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shape", "channels", "hidden"),
    [
        ((2, 5, 7), [3, 4], [5]),
        ((1, 8, 8), [8, 1, 9, 2], []),
        ((5, 1, 3), [4], [3]),
        ((1, 2, 2), [], []),
    ],
)
@pytest.mark.parametrize(
    ("settings", "defense"),
    [({"clip": 0.3, "noise": 0.1}, None), (NO_DP, None), (NO_DP, Digestive(width=4))],
)
def test_convolution_stack_matches_module_backend(
    shape, channels, hidden, settings, defense, monkeypatch
):
    table = make_random_table(features=math.prod(shape), classes=3)
    trainer = create_module_trainer(
        table, defense, shape, kind="cnn", channels=channels, hidden=hidden
    )
    federations = [
        make_federation([40, 3, 9], batch=8, rounds=2, trial=trial, **settings) for trial in (0, 1)
    ]
    stacked_weights = train_federations(trainer, federations)
    analyzer_inputs = stacked_weights - stacked_weights.flip(0), trainer.features, trainer.labels
    statistics = create_analyzer(
        trainer.model_spec, stacked_weights[0]
    ).compute_pairwise_statistics(*analyzer_inputs)
    monkeypatch.setattr(TorchModuleSpec, "is_stacked", False)
    expected = create_analyzer(trainer.model_spec, stacked_weights[0]).compute_pairwise_statistics(
        *analyzer_inputs
    )
    torch.testing.assert_close(statistics, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        stacked_weights, train_federations(trainer, federations), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("factory", ["dressed", "batch_norm"])
def test_dropout_and_running_statistics_are_independent_of_transport_and_non_members(factory):
    table = make_random_table()
    federation = make_federation([30, 2, 0], batch=2, rounds=2, **NO_DP)
    trainer = create_module_trainer(table, factory=f"{USER_MODELS}:{factory}")
    [stacked_weights] = train_federations(trainer, [federation])
    table.features[32:] = 9
    torch.rand(3)
    np.testing.assert_allclose(
        train_over_messages(trainer, federation)[0], stacked_weights, atol=1e-5
    )
    assert (
        stacked_weights != torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    )[-16:].all()


def test_cnn_study_learns_and_is_independent_of_worker_count(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.random((160, 6, 6, 1))
    labels = rng.integers(2, size=160)
    images[:, :2] += 2 * labels[:, None, None, None]
    np.savez(tmp_path / "scans.npz", x=images, y=labels, site=np.repeat(["a", "b"], 80))
    scenario_dict = {
        "trials": 1,
        "attacks": ["loss", "blind", *PASSIVE_ROUND_ATTACKS],
        "data": {"path": tmp_path / "scans.npz", "label": "y"},
        "subpopulations": {"column": "site"},
        "federation": {"clients": 3, "rounds": 3, "local_steps": 8},
        "model": {"kind": "cnn", "channels": [4], "hidden": []},
        "defenses": [
            "none",
            RECORD_DP,
            {"kind": "digestive", "surrogate_steps": 5, "with": [CENTRAL_DP]},
        ],
    }
    serial, parallel = (
        run_study(scenario_dict, tmp_path / str(workers), workers).summary for workers in (1, 2)
    )
    pd.testing.assert_frame_equal(serial, parallel, check_exact=True)
    assert serial["advantage"].notna().all()
    assert serial["held_out_accuracy"][0] > 0.95
    assert fedmia.load(tmp_path / "1").weights(0, 0)["0.weight"].shape == (4, 1, 3, 3)


def create_wrapped_settings(behavior):
    return {"factory": f"{USER_MODELS}:Wrapped", "args": {"how": behavior}}


@pytest.mark.parametrize(
    ("model", "defense", "message"),
    [
        (
            {"factory": f"{USER_MODELS}:batch_norm"},
            RECORD_DP,
            r"layer '1' \(BatchNorm1d\); use GroupNorm",
        ),
        ({"factory": f"{USER_MODELS}:batch_norm"}, CENTRAL_DP, "use GroupNorm"),
        (create_wrapped_settings("centring"), RECORD_DP, "depends on the rest of its batch"),
        (
            create_wrapped_settings("remembering"),
            CENTRAL_DP,
            "'seen', which the forward pass changes",
        ),
        ({"factory": f"{USER_MODELS}:softmax"}, "none", "remove the final softmax"),
        ({"factory": f"{USER_MODELS}:extra_output"}, "none", "one logit per class"),
        ({"factory": f"{USER_MODELS}:wrong_inputs"}, "none", r"fails on a batch of shape \(5, 5\)"),
        ({"factory": f"{USER_MODELS}:lazy"}, "none", "has no size yet"),
        (create_wrapped_settings("squeezing"), "none", "drops the batch axis"),
        ({"kind": "cnn"}, "none", "needs images"),
    ],
)
def test_invalid_model_is_rejected_with_remedy(scenario_dict, model, defense, message):
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, model=model, defenses=[defense])


@pytest.mark.parametrize(
    ("model", "defense"),
    [
        ({"factory": f"{USER_MODELS}:batch_norm"}, "none"),
        ({"factory": f"{USER_MODELS}:dressed"}, RECORD_DP),
        (create_wrapped_settings("lstm"), CENTRAL_DP),
        (create_wrapped_settings("borrowing"), RECORD_DP),
    ],
)
def test_supported_modules_are_trained_and_attacked(scenario_dict, model, defense):
    attacks = ["loss", {"kind": "update_cosine", "observer": "server"}]
    summary = run_study(
        scenario_dict, trials=1, attacks=attacks, model=model, defenses=[defense]
    ).summary
    assert summary["auc"].notna().all()


def test_recurrent_gradient_norms_match_autograd():
    trainer = create_module_trainer(make_random_table(6), **create_wrapped_settings("lstm"))
    module = trainer.model_spec.build_module()
    weights = flatten_tensors(module.parameters())
    analyzer_inputs = (trainer.features, trainer.labels)
    statistics = create_analyzer(trainer.model_spec, weights).compute_pairwise_statistics(
        weights[None], *analyzer_inputs
    )
    losses = cross_entropy(module(trainer.features), trainer.labels, reduction="none")
    norms = [
        flatten_tensors(torch.autograd.grad(loss, [*module.parameters()], retain_graph=True)).norm()
        for loss in losses
    ]
    torch.testing.assert_close(statistics[0, :, 2], torch.stack(norms))
