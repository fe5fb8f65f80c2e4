"""A cached guarantee equals the calibrated one, and is used only for identical inputs."""

from dataclasses import replace

import pytest

import fedmia
from fedmia.config.cells import expand_cells
from fedmia.core.errors import ErrorCollector
from fedmia.defenses.gaussian import GaussianDefense
from fedmia.defenses.local_dp import LocalDp
from fedmia.execution.calibration_cache import CalibrationCache
from fedmia.planning.plan import create_games, load_populations, plan_cells
from fedmia.storage.output_directory import open_output_directory
from tests.support import run_study

DEFENSES = [
    {"kind": "local_dp", "epsilon": [2, float("inf")]},
    {"kind": "central_dp", "epsilon": 2},
]


@pytest.fixture
def protect_calls(monkeypatch):
    calls = []
    protect = GaussianDefense.protect

    def record_call(defense, base_mechanism):
        calls.append(defense)
        return protect(defense, base_mechanism)

    monkeypatch.setattr(GaussianDefense, "protect", record_call)
    return calls


def plan_guarantees(scenario_dict, output_path, defenses=DEFENSES):
    cells = expand_cells(fedmia.Scenario.from_dict({**scenario_dict, "defenses": defenses}))
    errors = ErrorCollector()
    games = create_games(cells, load_populations(cells, errors), errors, 1)
    cache = CalibrationCache(output_path)
    plan = plan_cells(cells, games, errors, 1, cache)
    with open_output_directory(output_path):
        cache.save()
    return [cell_plan.guarantees for cell_plan in plan]


def test_a_rerun_calibrates_nothing(scenario_dict, tmp_path, protect_calls, monkeypatch):
    monkeypatch.setattr("fedmia.report.page.write_report", lambda *_: None)
    expected = run_study(scenario_dict, tmp_path / "out", trials=1, defenses=DEFENSES).summary
    assert protect_calls
    protect_calls.clear()
    actual = run_study(scenario_dict, tmp_path / "out", trials=1, defenses=DEFENSES).summary
    assert actual.equals(expected)
    assert not protect_calls


def test_a_corrupt_entry_is_recomputed_and_replaced(scenario_dict, tmp_path, protect_calls):
    expected = plan_guarantees(scenario_dict, tmp_path / "out")
    paths = sorted(tmp_path.glob("out/cache/calibration/*"))
    paths[0].write_bytes(paths[0].read_bytes().replace(b'"rounds": 2', b'"rounds": 3'))
    paths[1].write_bytes(paths[2].read_bytes())
    for expected_call_count in (2, 0):
        protect_calls.clear()
        assert plan_guarantees(scenario_dict, tmp_path / "out") == expected
        assert len(protect_calls) == expected_call_count


def test_a_change_in_any_input_is_a_cache_miss(scenario_dict, tmp_path, monkeypatch):
    [guarantees] = plan_guarantees(
        scenario_dict, tmp_path / "out", [{"kind": "local_dp", "epsilon": 2}]
    )
    [(defense, by_size)] = guarantees.items()
    guarantee = next(iter(by_size.values()))
    base_mechanism = replace(guarantee.mechanism, clip=float("inf"), noise_multiplier=0.0)
    cache = CalibrationCache(tmp_path / "out")
    assert cache.load(defense, base_mechanism) == guarantee
    for update in ({"epsilon": 3}, {"delta": 1e-6}, {"clip": 2}, {"adjacency": "add_remove"}):
        assert cache.load(defense.model_copy(update=update), base_mechanism) is None
    for update in ({"sampling_rate": 0.123}, {"steps_per_round": 6}, {"rounds": 3}):
        assert cache.load(defense, replace(base_mechanism, **update)) is None
    monkeypatch.setattr("fedmia.storage.blob_cache._hash_code", lambda _: "other code")
    assert cache.load(defense, base_mechanism) is None


def test_a_user_defined_protect_always_runs(scenario_dict, tmp_path, protect_calls, monkeypatch):
    monkeypatch.setattr(fedmia.Defense, "kinds", dict(fedmia.Defense.kinds))

    class UserDefinedDp(LocalDp):
        kind: str = "user_defined_dp"

    for _ in range(2):
        protect_calls.clear()
        plan_guarantees(scenario_dict, tmp_path / "out", [UserDefinedDp(epsilon=2)])
        assert protect_calls
    assert not (tmp_path / "out/cache/calibration").exists()


def test_planning_does_not_create_the_output_directory(scenario_dict, tmp_path, monkeypatch):
    def reject_cell(_):
        raise fedmia.InputError("rejected after calibration")

    monkeypatch.setattr("fedmia.planning.plan._check_user_code", reject_cell)
    with pytest.raises(fedmia.InputError, match="after calibration"):
        run_study(scenario_dict, tmp_path / "out", defenses=DEFENSES)
    assert not (tmp_path / "out").exists()
