"""Times each split, model, defense, attack and strategy against a baseline study."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fedmia
from benchmarks import synthetic
from benchmarks.timing import time_call, time_process
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.federation.strategies import Strategy
from fedmia.privacy.accounting import compute_epsilon_and_advantage, get_accountant

_ROW_COUNTS = (1000, 10_000)
_LOCAL_DP = [{"kind": "local_dp", "epsilon": 2}]


def time_features(temp_directory: Path, name_pattern: str) -> None:
    """Print the timings of the features that match `name_pattern`, slowest first."""
    seconds: dict[str, list[float]] = {}
    for row_count in _ROW_COUNTS:
        for name, call in _generate_calls(row_count, temp_directory):
            if name == "baseline" or re.search(name_pattern, name):
                seconds.setdefault(name, []).append(time_call(call))
    baseline = seconds["baseline"]
    sizes = f"{_ROW_COUNTS[0]:,} and {_ROW_COUNTS[1]:,} rows of 446 features"
    print(f"Through the API on one core, at {sizes}")
    print(f"{'':42}   seconds   × baseline    growth")
    for name, (small, large) in sorted(seconds.items(), key=lambda item: -item[1][1]):
        ratios = f"{small / baseline[0]:6.1f} {large / baseline[1]:5.1f} {large / small:8.1f}×"
        print(f"{name:40} {small:5.2f} {large:6.2f} {ratios}")


def time_feature_commands(temp_directory: Path, name_pattern: str) -> None:
    """Print the timings of `fedmia run` for the features that match `name_pattern`."""
    row_count = _ROW_COUNTS[-1]
    table_path = temp_directory / "commands.parquet"
    synthetic.create_frame(row_count).to_parquet(table_path, index=False)
    baseline = _create_baseline({"path": table_path}, row_count)
    image_data = {"path": synthetic.write_images(row_count, temp_directory), "label": "label"}
    scenario_path = temp_directory / "feature.json"
    output_directory = temp_directory / "feature"
    print(f"Through the command line, at {row_count:,} rows, with the report")
    baseline_seconds = None
    for name, overrides in _generate_cases(image_data):
        if name == "baseline" or re.search(name_pattern, name):
            scenario = baseline.replace(overrides).to_json()
            scenario_path.write_text(json.dumps({"scenario": scenario}))
            shutil.rmtree(output_directory, ignore_errors=True)
            command = ["-m", "fedmia", "run", scenario_path, "--out", output_directory]
            seconds, _ = time_process([*command, "--device=cpu"], temp_directory)
            baseline_seconds = baseline_seconds or seconds
            print(f"{name:40} {seconds:6.2f} s {seconds / baseline_seconds:5.1f}×", flush=True)


def _create_baseline(data: dict[str, Any], row_count: int) -> fedmia.Scenario:
    return fedmia.Scenario(
        trials=2,
        warmup=2,
        combine=False,
        candidates=row_count // 5,
        data={**data, "label": "label"},
        subpopulations={"column": "site"},
        game={"member_groups": 8, "reserve": 0.2},
        federation={"clients": 8, "rounds": 10, "local_epochs": 2},
        training={"optimizer": "sgd", "learning_rate": 0.1},
    )


def _generate_calls(
    row_count: int, temp_directory: Path
) -> Iterator[tuple[str, Callable[[], object]]]:
    table = synthetic.create_frame(row_count)
    baseline = _create_baseline({"frame": table}, row_count)
    fedmia.run(baseline, temp_directory / f"report-{row_count}", workers=1)
    for name, overrides in _generate_cases(
        {"path": synthetic.write_images(row_count, temp_directory), "label": "label"}
    ):
        yield name, partial(_run_uncached, baseline.replace(overrides))
    yield "report", partial(_write_uncached_report, temp_directory / f"report-{row_count}")
    for suffix, write in (("csv", table.to_csv), ("parquet", table.to_parquet)):
        path = temp_directory / f"table.{suffix}"
        write(path, index=False)
        yield f"loading {suffix}", partial(load_records, DataSettings(path=path, label="label"))


def _run_uncached(scenario: fedmia.Scenario) -> None:
    compute_epsilon_and_advantage.cache_clear()
    get_accountant.cache_clear()
    fedmia.run(scenario, workers=1, device="cpu")


def _write_uncached_report(directory: Path) -> None:
    shutil.rmtree(directory / "cache" / "figures")
    fedmia.write_report(directory)


def _generate_cases(image_data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "baseline", {}
    for kind in ("kmeans", "random"):
        yield (
            f"split {kind}",
            {"subpopulations.kind": kind, "subpopulations.groups": 2, "game.member_groups": 1},
        )
    yield "game iid", {"game.kind": "iid"}
    yield (
        "game biased",
        {
            "subpopulations.values": ["0", "1", "2", "3", "4", "5"],
            "game": {"kind": "biased", "bias": 0.7},
        },
    )
    for kind in ("group", "dirichlet"):
        yield f"partition {kind}", {"federation.partition": kind}
    yield "accounting dirichlet", {"federation.partition": "dirichlet", "defenses": _LOCAL_DP}
    cnn = {"data": image_data, "model.kind": "cnn"}
    for name, model in {
        "logistic": {"model.hidden": []},
        "adam": {"training.optimizer": "adam", "training.learning_rate": 0.01},
        "module": {"model.factory": "benchmarks.synthetic:create_module"},
        "cnn": cnn,
    }.items():
        yield f"model {name}", model
    yield "model cnn, local_dp", {**cnn, "defenses": _LOCAL_DP}
    yield (
        "model cnn, update_cosine",
        {**cnn, "attacks": [{"kind": "update_cosine", "observer": "server"}]},
    )
    for kind, defense in fedmia.Defense.kinds.items():
        defense_config = {
            "kind": kind,
            **({"epsilon": 2} if "epsilon" in defense.model_fields else {}),
        }
        data = {"data": image_data} if kind == "augmentation" else {}
        if kind != "none":
            yield f"defense {kind}", {"defenses": [defense_config], **data}
    for kind, attack in fedmia.Attack.kinds.items():
        for observer in ["model"] if "model" in attack.observers else attack.observers:
            inputs = ["loss", "entropy"] if kind == "combined" else []
            yield (
                f"attack {kind}, {observer}",
                {"attacks": [*inputs, {"kind": kind, "observer": observer}]},
            )
    for kind in (kind for kind in Strategy.kinds if kind not in ("fedavg", "custom")):
        yield f"strategy {kind}", {"federation.strategy": kind}
