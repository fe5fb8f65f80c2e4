"""`device = "auto"`."""

import pytest

import fedmia
from fedmia.execution import device_choice, gpu_probe
from fedmia.execution.executors.choice import ExecutorOptions
from fedmia.planning.plan import plan_study

GPUS = gpu_probe.Gpus(1, "a GPU", 4)
LONG_STUDY = {
    "trials": 60,
    "federation": {"clients": 10, "rounds": 50, "local_steps": 30},
    "model": {"hidden": [128, 128]},
    "defenses": [{"kind": "local_dp", "noise_multiplier": 2}],
}


@pytest.mark.parametrize(
    ("sections", "device", "engine", "expected"),
    [
        ({}, "auto", "stacked", None),
        ({}, "cuda", "stacked", GPUS),
        (LONG_STUDY, "auto", "stacked", GPUS),
        (LONG_STUDY, "cpu", "stacked", None),
        # One client at a time leaves a GPU idle.
        (LONG_STUDY, "auto", "flower", None),
    ],
)
def test_only_a_study_with_much_arithmetic_uses_the_gpu(
    scenario_dict, monkeypatch, sections, device, engine, expected
):
    monkeypatch.setattr(gpu_probe, "find_gpus", lambda name: GPUS)
    monkeypatch.setattr("fedmia.execution.executors.choice.require_ray", lambda option: None)
    plan = plan_study(fedmia.Scenario.from_dict({**scenario_dict, **sections}), 1)
    assert ExecutorOptions(engine, device, 16, None).select_gpus(plan) == expected


def test_multiplications_of_a_cnn_are_counted_per_pixel():
    scenario = fedmia.Scenario(
        trials=1,
        data={"name": "digits"},
        subpopulations={"kind": "random"},
        model={"kind": "cnn", "channels": [4], "hidden": []},
    )
    [cell_plan] = plan_study(scenario, 1)
    assert cell_plan.model_spec.multiplication_count == 8 * 8 * 4 * 9 + 4 * 4 * 4 * 10


def test_auto_keeps_the_device_of_the_cached_trials(scenario_dict, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_probe, "find_gpus", lambda name: GPUS)
    monkeypatch.setattr("fedmia.api._write_report", lambda *_: None)
    scenario = fedmia.Scenario.from_dict(scenario_dict)
    fedmia.run(scenario, tmp_path / "out", workers=1, device="cpu")
    monkeypatch.setattr(device_choice, "_GPU_STARTUP_SECONDS", -1e9)
    options = ExecutorOptions("stacked", "auto", 1, None)
    assert options.select_gpus(plan_study(scenario, 1)) == GPUS
    resumed = fedmia.run(scenario.replace({"trials": 7}), tmp_path / "out", workers=1)
    assert resumed.run["device"] == "cpu"
    monkeypatch.setattr(device_choice, "_GPU_STARTUP_SECONDS", 1e9)
    assert options.select_gpus(plan_study(scenario, 1), "cuda") == GPUS
