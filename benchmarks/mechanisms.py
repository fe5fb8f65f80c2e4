"""Compares the federated mechanisms with `central_dp`, in time and in what they protect."""

from functools import partial
from typing import Any

import fedmia
from benchmarks.timing import time_call
from fedmia.privacy import accounting

_DEFENSES: dict[str, dict[str, Any]] = {
    "central_dp": {"kind": "central_dp"},
    "adaptive clip": {"kind": "central_dp", "clip": "adaptive"},
    "dp_ftrl, banded": {"kind": "dp_ftrl"},
    "dp_ftrl, blt": {"kind": "dp_ftrl", "correlation": "blt"},
    "distributed_dp": {"kind": "distributed_dp"},
    "distributed_dp, colluders": {"kind": "distributed_dp", "colluders": 3, "dropouts": 1},
    "distributed_dp, 16 bits": {"kind": "distributed_dp", "bits": 16},
    "local_dp, record": {"kind": "local_dp"},
    "local_dp, subject": {"kind": "local_dp", "unit": "subject"},
}
_ROUND_ATTACKS = [
    {"kind": kind, "observer": observer}
    for kind in ("update_cosine", "loss_series", "gradient_diff")
    for observer in ("participant", "server")
]
_ROWS_PER_SUBJECT = 3


def time_mechanisms() -> None:
    """Print each mechanism's study time, calibration included, as a multiple of `central_dp`'s."""
    from sklearn.datasets import load_digits

    frame = load_digits(as_frame=True).frame
    frame["subject"] = frame.index // _ROWS_PER_SUBJECT
    scenario = fedmia.Scenario(
        trials=8,
        data={"frame": frame, "label": "target", "subject": "subject"},
        subpopulations={"kind": "random"},
        federation={"clients": 20, "clients_per_round": 10},
    )
    workloads = {"loss": ["loss"], "round attacks": ["loss", *_ROUND_ATTACKS[:2]]}
    print("Seconds on one core and multiple of central_dp, on digits at ε = 8")
    print(f"{'':28}" + "".join(f"{name:>16}" for name in workloads))
    _run_study(scenario.replace({"trials": 1, "defenses": [{"kind": "central_dp", "epsilon": 1}]}))
    baselines: dict[str, float] = {}
    for name, defense in _DEFENSES.items():
        line = f"{name:28}"
        for workload, attacks in workloads.items():
            overrides = {"attacks": attacks, "defenses": [{**defense, "epsilon": 8}]}
            seconds = time_call(partial(_run_study, scenario.replace(overrides)))
            line += f"{seconds:9.2f} {seconds / baselines.setdefault(workload, seconds):5.2f}×"
        print(line, flush=True)


def compare_distributed_dp() -> None:
    """Print the utility and the server's best attack under central and distributed DP."""
    budget = {"noise_multiplier": [1, 5], "clip": 0.3}
    scenario = fedmia.Scenario(
        trials=20,
        combine=False,
        data={"name": "digits"},
        subpopulations={"kind": "random"},
        federation={"clients": 10, "rounds": 20, "local_steps": 5},
        model={"hidden": [32]},
        training={"optimizer": "sgd", "learning_rate": 0.3},
        attacks=[attack for attack in _ROUND_ATTACKS if attack["observer"] == "server"],
        defenses=[
            {"kind": "central_dp", **budget},
            {"kind": "distributed_dp", "colluders": [0, 9], **budget},
        ],
    )
    results = fedmia.run(scenario, workers=1, device="cpu")
    summary = results.summary.query("against == 'held_out'").set_index("attack")
    accuracies = results.trials.drop_duplicates(["cell", "trial"]).groupby("cell")
    for cell_number, rows in summary.groupby("cell"):
        row = rows.loc[rows["advantage"].idxmax()]
        accuracy = accuracies.get_group(cell_number)["held_out_accuracy"]
        print(
            f"{row['defense']:15} noise {row['noise_multiplier']:g}, "
            f"colluders {row['defense.colluders']:3.0f}: "
            f"accuracy {accuracy.mean():.3f} (standard error {accuracy.sem():.3f}), "
            f"add/remove ε {row['epsilon_add_remove']:.3f}, server {row['advantage']:.3f} "
            f"({row['advantage_low']:.3f} to {row['advantage_high']:.3f}), "
            f"bound {row['bound_mechanism'] if row['bound_applies'] else 1:.3f}"
        )


def _run_study(scenario: fedmia.Scenario) -> None:
    accounting.compute_epsilon_and_advantage.cache_clear()
    accounting.get_accountant.cache_clear()
    fedmia.run(scenario, workers=1, device="cpu")


if __name__ == "__main__":
    time_mechanisms()
    compare_distributed_dp()
