"""Gradient inversion: its reconstructions, its measures and its outputs."""

import base64
import stat

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from torch.nn.functional import cross_entropy

import fedmia
from fedmia.attacks.inversion import Reconstruction
from fedmia.attacks.inversion.gradients import InputDependentGradients
from fedmia.attacks.inversion.matching import FeaturePrior, GradientMatcher
from fedmia.attacks.inversion.server import UpdateInverter
from fedmia.evaluation.inversion import InversionEvaluator
from fedmia.federation.views import SumView
from fedmia.models.mlp import MlpSpec
from fedmia.models.settings import ModelSettings
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.planning.plan import plan_study
from tests.support import CPU, create_job, flatten_tensors, to_module
from tests.training.test_backends import USER_MODELS
from tests.training.test_devices import HostReadCounter


def create_scenario(record_count=8, steps=200, **overrides):
    return fedmia.Scenario(
        data={"name": "digits"},
        subpopulations={"kind": "random"},
        game={"kind": "iid", "members": 3 * record_count},
        federation={"clients": 3, "rounds": 1, "local_steps": 1},
        training={"optimizer": "sgd", "batch_size": 50},
        attacks=[{"kind": "gradient_inversion", "observer": "server", "steps": steps}],
        trials=2,
    ).replace(overrides)


def run_inversion(*arguments, **overrides):
    results = fedmia.run(create_scenario(*arguments, **overrides), workers=1)
    assert not results.failures
    return results.inversion


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.hidden": []},
        {"data.scaling": "standard", "federation.local_steps": 5},
        {"data.name": "rand", "model.hidden": [16, 16]},
        {"defenses": [{"kind": "central_dp", "noise_multiplier": 5, "clip": 0.5}]},
    ],
    ids=str,
)
def test_one_record_is_exact_to_rounding(overrides):
    [row] = run_inversion(1, 1, **overrides).itertuples()
    assert row.error < 1e-5 < 0.1 < row.baseline_error
    assert (row.trials, row.records, row.recovered) == (2, 1, 1)


def test_rank_of_the_update_gives_the_size_of_a_poisson_batch(monkeypatch):
    record_counts = []

    def record_count_only(self, weights, updates, rngs, *, record_count, step_count):
        record_counts.extend([record_count] * len(updates))
        return torch.zeros(len(updates), record_count, 64)

    monkeypatch.setattr(GradientMatcher, "match_updates", record_count_only)
    overrides = {"training.batch_size": 10, "federation.clients": 1, "trials": 4}
    run_inversion(100, **overrides)
    [cell_plan] = plan_study(create_scenario(100, **overrides), 1)
    trainer = cell_plan.create_trainer(CPU)
    batch_sizes = []
    for trial in range(4):
        federation = cell_plan.create_federation(trial, cell_plan.game.sample_split(trial))
        [batch] = trainer.sample_batches([create_job(federation, 0, 1)])
        batch_sizes.append(int(batch.record_mask.sum()))
    assert sorted(record_counts) == sorted(batch_sizes) != [10] * 4


def test_defenses_act_on_the_update_and_the_samples_stay_private(tmp_path):
    defenses = [
        "none",
        {"kind": "digestive", "surrogate_steps": 1},
        {"kind": "local_dp", "noise_multiplier": 2},
    ]
    scenario = create_scenario(defenses=defenses)
    results = fedmia.run(scenario, tmp_path, workers=1)
    undefended, transformed, noisy = results.inversion.itertuples()
    assert undefended.relative_error < 0.25 < transformed.relative_error < 0.7
    assert undefended.control_error > 0.8 * undefended.baseline_error
    assert 0.9 < noisy.relative_error < 1.2
    assert set(results.summary["attack"]) == {"loss"}

    path = tmp_path / "inversion" / "cell-0.png"
    assert [stat.S_IMODE(item.stat().st_mode) for item in (path, path.parent)] == [0o600, 0o700]
    first_strip = imread(path)[4:120]
    assert np.abs(first_strip[:58] - first_strip[58:]).mean() < 0.05 < first_strip[:58].std()
    page = (tmp_path / "report.html").read_text()
    assert "Can the server reconstruct records?" in page
    assert "image/png" not in page
    assert base64.b64encode(path.read_bytes()).decode()[:200] not in page

    content = path.read_bytes()
    fedmia.run(scenario, tmp_path, workers=1)
    assert path.read_bytes() == content
    np.testing.assert_allclose(fedmia.load(tmp_path).inversion["error"], results.inversion["error"])


def test_secure_aggregation_gives_only_the_sum(monkeypatch):
    views = []
    invert_updates = UpdateInverter.invert_updates

    def record_views(self, inputs):
        views.extend(item.view for item in inputs)
        return invert_updates(self, inputs)

    monkeypatch.setattr(UpdateInverter, "invert_updates", record_views)
    [row] = run_inversion(2, **{"federation.secure_aggregation": True}).itertuples()
    assert [type(view) for view in views] == [SumView] * 2
    assert row.records == 6
    assert row.relative_error < 0.5


def test_zero_updates_give_no_error_instead_of_a_wrong_one(tmp_path):
    results = fedmia.run(create_scenario(**{"training.learning_rate": 0}), tmp_path, workers=1)
    [row] = results.inversion.itertuples()
    assert row.trials == 0
    assert np.isnan(row.error)


def test_round_after_the_last_is_refused():
    scenario = create_scenario(attacks=["loss", {"kind": "gradient_inversion", "round": 2}])
    with pytest.raises(fedmia.InputError, match=r"round=2 is after federation\.rounds=1"):
        fedmia.plan(scenario)


def test_regression_is_refused():
    frame = pd.DataFrame(np.random.default_rng(0).random((100, 2)), columns=["x", "y"])
    scenario = create_scenario(data={"frame": frame, "label": "y", "task": "regression"})
    with pytest.raises(fedmia.InputError, match="gradient_inversion does not support the task"):
        fedmia.plan(scenario)


def measure_guesses(guess_records, trial_count):
    [cell_plan] = plan_study(create_scenario(trials=trial_count), 1)
    evaluator = InversionEvaluator(cell_plan)
    features = cell_plan.game.population.table.features
    for trial in range(trial_count):
        members = cell_plan.game.sample_split(trial).get_members_by_client()[1]
        records = guess_records(features[members], features)
        evaluator.add_trial(trial, [Reconstruction(np.array([1]), records).to_array()])
    [row] = evaluator.create_rows()
    return row


def test_measures_match_closed_forms_and_a_null_simulation():
    shifted = measure_guesses(lambda members, _: members[::-1] + 0.01, 2)
    assert shifted["error"] == pytest.approx(0.01, rel=1e-4)
    assert shifted["recovered"] == 1
    mean = measure_guesses(lambda _, features: np.tile(features.mean(axis=0), (3, 1)), 2)
    assert mean["relative_error"] == pytest.approx(1, rel=1e-4)
    assert (mean["recovered"], mean["records"]) == (0, 3)
    rng = np.random.default_rng(0)
    unrelated = measure_guesses(lambda _, features: rng.choice(features, 8), 60)
    assert unrelated["error"] == pytest.approx(unrelated["control_error"], rel=0.04)


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_smoothed_relu_leaves_the_gradients_unchanged(kind):
    rng = np.random.default_rng(0)
    spec = MlpSpec((16, 5, 4, 3))
    if kind == "cnn":
        spec = TorchModuleSpec(ModelSettings(kind="cnn", channels=[2], hidden=[5]), (1, 4, 4), 3)
    weights = torch.from_numpy(np.stack([spec.create_initial_weights(rng) for _ in range(2)]))
    features = torch.from_numpy(rng.random((2, 6, 16), dtype=np.float32))
    targets = torch.from_numpy(rng.dirichlet([1, 1, 1], (2, 6))).float()
    gradients = InputDependentGradients(spec, weights, 6).compute_gradients(features, targets)
    for index in range(2):
        module = to_module(spec, weights[index]) if kind == "mlp" else spec.build_module()
        torch.nn.utils.vector_to_parameters(weights[index], module.parameters())
        inputs = features[index].view(6, *getattr(spec, "input_shape", [16]))
        loss = cross_entropy(module(inputs), targets[index], reduction="sum")
        expected = flatten_tensors(torch.autograd.grad(loss, list(module.parameters())))
        torch.testing.assert_close(gradients[index], expected)


@pytest.mark.parametrize("factory", ["dressed", "batch_norm"])
def test_custom_module_is_inverted(factory):
    overrides = {"data.name": "rand", "model": {"factory": f"{USER_MODELS}:{factory}"}}
    [row] = run_inversion(3, 100, **overrides).itertuples()
    assert row.error < row.control_error


def test_inversion_of_an_adam_step_is_better_than_the_mean_record():
    [row] = run_inversion(4, trials=7, **{"training.optimizer": "adam"}).itertuples()
    assert row.relative_error_high < 1


def test_matching_stays_on_the_device_without_host_reads():
    spec = MlpSpec((4, 3, 2))
    weights = torch.ones(2, spec.size, device="meta")
    matcher = GradientMatcher(spec, 2, FeaturePrior(*torch.ones(4, 4, device="meta")), True)
    rngs = [np.random.default_rng(0)] * 2
    with HostReadCounter() as counter:
        records = matcher.match_updates(weights, weights, rngs, record_count=5, step_count=2)
    assert (records.shape, records.is_meta, counter.read_counts) == ((2, 5, 4), True, {})
