"""`federation.train`: a user's own local training function."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedmia
from fedmia.core.errors import PrivacyError
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.settings import TrainingSettings
from fedmia.training.trainer import Trainer
from tests import user_training
from tests.federation.test_client_dp import NO_RECORD_DP, extract_updates
from tests.support import (
    CPU,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
    train_over_messages,
)

MODULE = "tests.user_training"


def make_user_federation(function, sizes=(30, 9, 20), **options):
    options = {"rounds": 2, **NO_RECORD_DP, **options}
    return make_federation(list(sizes), train=function and f"{MODULE}:{function}", **options)


@pytest.mark.parametrize(
    "model", [None, {"kind": "cnn"}, {"factory": "tests.user_models:batch_norm"}], ids=str
)
def test_full_batch_sgd_equals_builtin_training(model):
    table = replace(make_random_table(features=16), image_shape=(1, 4, 4))
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 100}
    trainer = make_trainer(table, **settings)
    if model:
        shape = (1, 4, 4) if model.get("kind") else (16,)
        model_spec = TorchModuleSpec(ModelSettings(**model), shape, 2)
        trainer = Trainer(table, model_spec, TrainingSettings(**settings), CPU)
    federations = [
        make_user_federation(name, batch=100, local_epochs=3) for name in ("train", None)
    ]
    actual, expected = (train_federations(trainer, [federation]) for federation in federations)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("duration", "batch_sizes"),
    [({"local_epochs": 2}, [[8, 8, 4]] * 2), ({"local_steps": 4}, [[8] * 4])],
)
def test_loader_yields_only_members_in_configured_batches(duration, batch_sizes):
    trainer = make_trainer(make_random_table(), batch_size=8)
    user_training.seen_batches.clear()
    federation = make_user_federation("record_batches", [0, 20], strategy="fedprox", **duration)
    train_federations(trainer, [federation])
    assert [call[:2] for call in user_training.seen_batches] == [(1, 0.1), (2, 0.1)]
    orders = []
    for _, _, epochs in user_training.seen_batches:
        assert [[len(labels) for _, labels in epoch] for epoch in epochs] == batch_sizes
        for epoch in epochs:
            features, labels = map(torch.cat, zip(*epoch, strict=True))
            row_indices = (features[:, None] == trainer.features).all(dim=2).nonzero()[:, 1]
            assert set(row_indices.tolist()) == set(range(20))
            assert labels.equal(trainer.labels[row_indices])
            orders.append(tuple(row_indices.tolist()))
    assert len(set(orders)) == len(orders)


def test_random_numbers_are_seeded_on_both_engines_and_restored():
    trainer = make_trainer(make_random_table())
    federations = [
        make_user_federation("train_with_random_jitter", trial=trial) for trial in (0, 1)
    ]
    rng_state = torch.get_rng_state()
    stacked = train_federations(trainer, federations)
    assert torch.get_rng_state().equal(rng_state)
    assert train_federations(trainer, federations[1:])[0].equal(stacked[1])
    np.testing.assert_allclose(
        train_over_messages(trainer, federations[1])[0], stacked[1], atol=1e-6
    )


def test_client_level_dp_and_update_hooks_apply_around_function():
    def get_updates(hooks=(), **defense):
        trainer = make_trainer(make_random_table(), (1000,), hooks=hooks)
        federation = make_user_federation("store_data_on_module", rounds=1, **defense)
        return extract_updates(train_over_messages(trainer, federation)[1])

    clipped = get_updates(local=(0.01, 0))
    assert np.linalg.norm(clipped, axis=1) == pytest.approx([0.01] * 3, rel=1e-3)
    assert (get_updates(local=(0.01, 3)) - clipped).std() == pytest.approx(0.03, rel=0.02)
    sparsification = fedmia.Defense.from_config({"kind": "sparsification", "sparsity": 0.9})
    assert (get_updates([sparsification]) == 0).mean() == pytest.approx(0.9, abs=1e-3)


def test_state_that_passes_between_clients_fails_under_client_level_dp():
    federation = make_user_federation("record_batches", central=(1, 1))
    with pytest.raises(PrivacyError, match="Python state of record_batches"):
        train_federations(make_trainer(make_random_table()), [federation])


@pytest.mark.parametrize(
    ("function", "sections", "message"),
    [
        ("with_validation", {}, "no value for 'valloader'"),
        ("without_loader", {}, "must take a module and a data loader"),
        ("yield_losses", {}, "not a class, a generator"),
        ("broadcast_targets", {}, "Using a target size"),
        ("train_copy", {}, "weights are unchanged"),
        ("read_unknown_key", {}, r"pixels; a batch has the keys img.*user_training.py, line"),
        ("unfreeze", {"model": {"factory": "tests.user_models:dressed"}}, "unfroze 0.weight"),
        (
            "record_batches",
            {"defenses": [{"kind": "central_dp", "noise_multiplier": 1}]},
            "past the DP",
        ),
        ("train", {"defenses": [{"kind": "local_dp", "epsilon": 1}]}, "bypass the per-record"),
        ("train", {"defenses": [{"kind": "mixup"}]}, r"bypass mixup.*change_batch"),
        ("train", {"defenses": [{"kind": "digestive"}]}, "bypass digestive"),
        ("train", {"training": {"optimizer": "sgd"}}, "training.optimizer: has no effect"),
        ("train", {"federation": {"strategy": "fedprox"}}, "no parameter 'proximal_mu'"),
        ("train", {"federation": {"strategy": "scaffold"}}, "federation.train would bypass"),
        ("train_copy", {"federation": {"local_epochs": 2}}, "no parameter 'epochs'"),
        ("train_copy", {"training": {"learning_rate": 0.5}}, "no parameter 'lr'"),
    ],
)
def test_unsupported_function_is_rejected_before_training(
    scenario_dict, function, sections, message
):
    federation = {"train": f"{MODULE}:{function}", **sections.get("federation", {})}
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario_dict, **{**sections, "federation": federation})


def test_function_earns_no_epsilon_and_edit_invalidates_cache(scenario_dict, tmp_path):
    path = tmp_path / "task.py"
    sections = {"trials": 1, "federation": {"train": f"{path}:fit", "rounds": 1}}
    losses = []
    for rate in (0.01, 1.0):
        function = f"def fit(net, loader): train(net, loader, 1, {rate}, 'cpu')"
        path.write_text(f"from {MODULE} import train\n{function}")
        results = run_study(scenario_dict, tmp_path / "out", **sections)
        assert np.isinf(results.summary["epsilon"]).all()
        losses.append(results.summary["auc"].tolist())
    assert losses[0] != losses[1]
