"""Measures how `fedmia run` scales with the study size, unequal clients and the worker count."""

import shutil
from pathlib import Path

from benchmarks import synthetic
from benchmarks.timing import time_process

_SCENARIO = """
trials = 7
attacks = ["loss", { kind = "update_cosine", observer = "server" }]
combine = false
candidates = 500
data = { path = "5000.csv", label = "label" }
subpopulations = { column = "site" }
game = { member_groups = 8 }
federation = { clients = 100, rounds = 5, local_steps = 4 }
training = { optimizer = "sgd", batch_size = 8 }
defenses = [{ kind = "local_dp", noise_multiplier = 1 }]
"""
_TENFOLD_OVERRIDES = {
    "rows": ["data.path={directory}/50000.csv"],
    "clients": ["data.path={directory}/50000.csv", "federation.clients=1000"],
    "rounds": ["federation.rounds=50"],
    "trials": ["trials=79"],
}
# `local_epochs` makes the total work independent of the partition.
_LONG_STUDY = [
    "data.path={directory}/50000.csv",
    "federation.clients=30",
    "federation.local_epochs=2",
    "federation.rounds=20",
    "training.batch_size=32",
    "trials=15",
]
_LOCAL_DP = "defenses=[{{kind='local_dp', epsilon=2}}]"


def time_scaling(temp_directory: Path) -> None:
    """Print the duration and the peak memory of each variant, relative to its baseline."""
    for row_count in (5000, 50_000):
        frame = synthetic.create_frame(row_count, feature_count=100)
        frame.to_csv(temp_directory / f"{row_count}.csv", index=False)
    scenario = temp_directory / "scaling.toml"
    scenario.write_text(_SCENARIO)

    def time_run(*assignments: str, workers: int = 2) -> tuple[float, float]:
        output_directory = temp_directory / "scaling"
        shutil.rmtree(output_directory, ignore_errors=True)
        options = [
            f"--set={assignment.format(directory=temp_directory)}" for assignment in assignments
        ]
        return time_process(
            [
                "-m",
                "fedmia",
                "run",
                scenario,
                "--out",
                output_directory,
                f"--workers={workers}",
                "--device=cpu",
                *options,
            ],
            temp_directory,
            measures_memory=True,
        )

    def print_ratio(name: str, usage: tuple[float, float], baseline: tuple[float, float]) -> None:
        details = "{:.1f} s and {:.2f} GB against {:.1f} and {:.2f}".format(*usage, *baseline)
        print(f"{name:32} {usage[0] / baseline[0]:5.2f}×  {details}", flush=True)

    print("Whole processes, through the command line")
    for command in (["--help"], ["bounds", "--epsilon=1"], ["plan", scenario]):
        seconds, _ = time_process(["-m", "fedmia", *command], temp_directory)
        print(f"{command[0]:32} {seconds:5.2f} s")
    base_usage = time_run()
    for name, assignments in _TENFOLD_OVERRIDES.items():
        print_ratio(f"ten times the {name}", time_run(*assignments), base_usage)
    median_strategy = "federation.strategy=fedmedian"  # Requires one message per client.
    print_ratio(
        "the rounds, under fedmedian",
        time_run(median_strategy, *_TENFOLD_OVERRIDES["rounds"]),
        time_run(median_strategy),
    )
    equal_clients_usage = time_run(*_LONG_STUDY, _LOCAL_DP)
    print_ratio(
        "unequal clients",
        time_run(*_LONG_STUDY, _LOCAL_DP, "federation.partition=dirichlet"),
        equal_clients_usage,
    )
    print_ratio(
        "one worker, not two", time_run(*_LONG_STUDY, _LOCAL_DP, workers=1), equal_clients_usage
    )
    longer_study = (*_LONG_STUDY, _LOCAL_DP, "trials=47")
    print_ratio(
        "the same, three times as long", time_run(*longer_study, workers=1), time_run(*longer_study)
    )
