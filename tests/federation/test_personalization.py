"""Local layers and fine-tuning: what is sent, what each client keeps, and what is attacked."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedmia
from fedmia.federation.flower.grid import GridTransport, LocalGrid
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.shared_layout import create_layout
from fedmia.models.mlp import MlpSpec
from fedmia.planning.plan import plan_study
from fedmia.simulation.personal_models import PersonalModels, ShadowClients, read_local_layers
from tests.federation.test_client_dp import NO_RECORD_DP, extract_updates
from tests.federation.test_mechanisms import MECHANISMS, make_private_federation
from tests.federation.test_scaffold import compute_gradient
from tests.support import (
    CPU,
    Recorder,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    to_module,
    train_federations,
    train_over_messages,
)
from tests.training.test_backends import create_module_trainer

HEAD = slice(48, None)
FULL_BATCHES = {"batch": 100, "local_steps": 2, **NO_RECORD_DP}


def make_sgd_trainer(**options):
    return make_trainer(
        make_random_table(), optimizer="sgd", learning_rate=0.5, batch_size=100, **options
    )


def take_steps(trainer, weights, row_indices, step_count):
    for _ in range(step_count):
        weights = weights - 0.5 * compute_gradient(trainer, weights, row_indices)
    return weights


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["head"], {"3.weight", "3.bias"}),
        (["norm"], {"1.weight", "1.bias", "1.running_mean", "1.running_var"}),
        (["0", "3.bias"], {"0.weight", "0.bias", "3.bias"}),
        (["*.bias"], {"0.bias", "1.bias", "3.bias"}),
    ],
)
def test_patterns_select_expected_tensors(patterns, expected):
    trainer = create_module_trainer(make_random_table(), factory="tests.user_models:batch_norm")
    assert create_layout(trainer.model_spec, tuple(patterns)).local_names == expected


@pytest.mark.parametrize(
    ("widths", "pattern", "message"),
    [
        ((5, 8, 2), "haed", "did you mean 'head'"),
        ((5, 8, 2), "norm", "model.factory"),
        ((5, 2), "head", "share nothing"),
    ],
)
def test_invalid_pattern_is_rejected(widths, pattern, message):
    with pytest.raises(fedmia.InputError, match=message):
        create_layout(MlpSpec(widths), (pattern,))


def test_fedper_and_fine_tuning_match_slow_implementation():
    trainer = make_sgd_trainer()
    options = {"rounds": 4, "clients_per_round": 2, "local_layers": ["head"], "fine_tune_epochs": 3}
    federation = make_federation([30, 9, 20, 0], **options, **FULL_BATCHES)
    weights = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))
    models = weights.repeat(4, 1)
    for number in federation.rounds:
        client_ids = federation.sample_participants(number)
        for client_id in client_ids:
            models[client_id] = take_steps(
                trainer, models[client_id], federation.members[client_id], 2
            )
        counts = torch.tensor(federation.member_counts[client_ids]).float()
        weights[:48] = models[:, :48] = counts @ models[client_ids, :48] / counts.sum()
    for client_id in range(3):
        models[client_id] = take_steps(trainer, models[client_id], federation.members[client_id], 3)
    client_ids = np.random.default_rng(0).integers(4, size=300)
    modules = [to_module(trainer.model_spec, model) for model in models]
    expected = torch.stack(
        [modules[i](row) for i, row in zip(client_ids, trainer.features, strict=True)]
    )
    for transport in (
        create_in_process_transport(trainer, [federation]),
        GridTransport(LocalGrid(4), trainer, [federation]),
    ):
        [final_weights] = run_rounds(trainer, transport)
        torch.testing.assert_close(final_weights, weights)
        personal_models = PersonalModels.from_transport(trainer, transport, 0, final_weights)
        torch.testing.assert_close(
            personal_models.compute_logits(trainer.features, client_ids), expected
        )
        [logits] = personal_models.map_records(
            lambda model, indices: [trainer.compute_logits(model, trainer.features[indices])],
            client_ids,
        )
        torch.testing.assert_close(logits, expected)


def test_no_message_contains_local_layer():
    trainer = create_module_trainer(make_random_table(), factory="tests.user_models:batch_norm")
    options = {"local_layers": ["norm"], "mods": ["tests.user_flower_code:untouched"]}
    federation = make_federation([30, 20], rounds=2, **options, **NO_RECORD_DP)
    _, traffic = train_over_messages(trainer, federation)
    assert len(traffic) == 4
    for message in (message for pair in traffic for message in pair):
        assert list(message["arrays"]) == ["0.weight", "0.bias", "3.weight", "3.bias"]


def test_clip_and_noise_apply_only_to_shared_weights():
    def train_one_round(**defense):
        trainer = make_sgd_trainer()
        federation = make_federation(
            [30, 20], rounds=1, local_layers=["head"], **defense, **FULL_BATCHES
        )
        transport = create_in_process_transport(trainer, [federation])
        run_rounds(trainer, transport)
        updates = extract_updates(train_over_messages(trainer, federation)[1])
        return updates, read_local_layers(transport, 0)

    _, expected_layers = train_one_round()
    for defense in ({"local": (0.01, 0)}, {"local": (1, 1), "central": (0.01, 1)}):
        updates, local_layers = train_one_round(**defense)
        assert updates.shape == (2, 48)
        assert np.linalg.norm(updates, axis=1) == pytest.approx([0.01] * 2, rel=1e-3)
        torch.testing.assert_close(local_layers, expected_layers)


@pytest.mark.parametrize("components", MECHANISMS.values(), ids=MECHANISMS)
def test_views_contain_only_initial_local_layers(components):
    trainer = make_sgd_trainer()
    settings = {"local_layers": ["head"], "strategy": "fedavgm"}
    federation = make_private_federation(
        [30, 9, 20, 14], 0.1, 0.5, rounds=3, settings=settings, **components
    )
    initial_head = torch.from_numpy(federation.create_initial_weights(trainer.model_spec))[HEAD]
    recorder = Recorder(trainer, federation)
    for views in recorder.rounds:
        assert views.participant.next_model[HEAD].equal(initial_head)
        assert views.server.sent[HEAD].equal(initial_head)
        updates = getattr(views.server, "updates", None)
        assert not (views.server.mean_update if updates is None else updates)[..., HEAD].any()
    np.testing.assert_allclose(
        train_over_messages(trainer, federation)[0], recorder.final, atol=1e-5
    )


def test_update_defense_does_not_change_local_layers():
    def train_local_layers(hooks):
        trainer = make_sgd_trainer(hooks=hooks)
        federation = make_federation([30, 20], rounds=1, local_layers=["head"], **FULL_BATCHES)
        transport = create_in_process_transport(trainer, [federation])
        run_rounds(trainer, transport)
        return read_local_layers(transport, 0)

    sparsification = fedmia.Defense.from_config({"kind": "sparsification"})
    torch.testing.assert_close(train_local_layers([sparsification]), train_local_layers([]))


def test_record_level_noise_reaches_local_layers():
    trainer = make_trainer(make_random_table(), (2000,), optimizer="sgd", learning_rate=1)
    federation = make_federation([32], rounds=1, local_steps=1, noise=100, local_layers=["head"])
    transport = create_in_process_transport(trainer, [federation])
    initial_layers = read_local_layers(transport, 0)
    run_rounds(trainer, transport)
    assert (read_local_layers(transport, 0) - initial_layers).std() == pytest.approx(
        100 / 16, rel=0.04
    )


def test_shadow_layers_depend_only_on_global_models():
    trainer = make_sgd_trainer()
    federation = make_federation([30, 20], rounds=3, local_layers=["head"], **FULL_BATCHES)
    recorder = Recorder(trainer, federation)
    shadow_clients = ShadowClients(trainer, [federation], [2], recorder)
    train_federations(trainer, [federation], shadow_clients)
    other_federation = replace(federation, members=[np.arange(100, 107), np.arange(200, 290)])
    other_clients = ShadowClients(trainer, [other_federation], [2], None)
    for number, views in enumerate(recorder.rounds[:3], 1):
        assert recorder.rounds[2 + number].server.sent[HEAD].equal(other_clients.local_weights[0])
        other_clients.on_round_end(number, [views])
    assert other_clients.local_weights.equal(shadow_clients.local_weights)
    assert not shadow_clients.local_weights[0].equal(recorder.final[HEAD])


@pytest.mark.parametrize("setting", [{"local_layers": ["head"]}, {"fine_tune_epochs": 60}], ids=str)
def test_utility_is_measured_through_each_clients_model(scenario_dict, setting):
    """The hospitals' markers point opposite ways, so no single model is better than chance."""

    def measure_accuracy(**settings):
        federation = {"partition": "group", "rounds": 6, **settings}
        game = {"kind": "biased", "bias": 0.5}
        results = run_study(
            scenario_dict,
            trials=2,
            game=game,
            model={},
            federation=federation,
            training={"learning_rate": 0.1},
        )
        return results.summary["held_out_accuracy"].iloc[0]

    assert measure_accuracy() < 0.7
    assert measure_accuracy(**setting) > 0.85


def test_each_guarantee_covers_documented_models(scenario_dict):
    summary = run_study(
        scenario_dict,
        trials=1,
        combine=True,
        federation={**scenario_dict["federation"], "local_layers": ["head"]},
        sweep={"federation.fine_tune_epochs": [0, 1]},
        attacks=["loss", {"kind": "update_cosine", "observer": "participant"}],
        defenses=[{"kind": kind, "noise_multiplier": 4} for kind in ("local_dp", "central_dp")],
    ).summary.query("against == 'held_out'")
    assert set(summary.query("attack == 'update_cosine'")["knowledge"]) == {"shared"}
    assert summary.query("knowledge == 'shared'")["bound_applies"].all()
    personal_rows = summary.query("knowledge == 'personal' and attack == 'loss'")
    assert personal_rows["bound_applies"].tolist() == [True, False, False, False]


def test_personal_model_leaks_what_central_dp_hides(noise):
    summary = run_study(
        noise,
        trials=3,
        federation={"clients": 2, "rounds": 2, "fine_tune_epochs": 60},
        attacks=["loss", "white_box", "boundary"],
        defenses=[{"kind": "central_dp", "noise_multiplier": 20, "clip": 0.001}],
    ).summary.query("against == 'held_out'")
    assert summary.query("knowledge == 'shared'")["auc"].between(0.38, 0.62).all()
    assert (summary.query("knowledge == 'personal'")["auc"] > 0.8).all()


def test_fedbn_runs_under_client_level_dp_only(scenario_dict):
    def run_fedbn(kind, local_layers):
        return run_study(
            scenario_dict,
            trials=1,
            model={"factory": "tests.user_models:batch_norm"},
            federation={**scenario_dict["federation"], "local_layers": local_layers},
            defenses=[{"kind": kind, "noise_multiplier": 4, "clip": 0.01}],
        ).summary.query("against == 'held_out'")

    summary = run_fedbn("central_dp", ["norm"])
    assert summary.set_index("knowledge")["bound_applies"].to_dict() == {
        "shared": True,
        "personal": False,
    }
    for kind, local_layers in (("central_dp", ["head"]), ("local_dp", ["norm"])):
        with pytest.raises(fedmia.InputError, match="DP cannot cover the layer '1'"):
            run_fedbn(kind, local_layers)


@pytest.mark.parametrize(
    "settings", [{"strategy": "scaffold"}, {"local_layers": ["head"]}], ids=str
)
def test_update_bytes_equal_payload_of_reply(scenario_dict, settings):
    scenario = fedmia.Scenario.from_dict({**scenario_dict, "federation": {"rounds": 1, **settings}})
    [cell_plan] = plan_study(scenario, 1)
    federation = cell_plan.create_federation(0, cell_plan.game.sample_split(0))
    _, traffic = train_over_messages(cell_plan.create_trainer(CPU), federation)
    for _, reply in traffic:
        arrays = [array for record in reply.array_records.values() for array in record.values()]
        assert sum(array.numpy().nbytes for array in arrays) == cell_plan.update_bytes
