"""Measures the speedup of whole studies over version 0.1.0, which it reads from git."""

import argparse
import compileall
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from benchmarks.timing import time_process
from benchmarks.workloads import WORKLOADS

_RELEASE_COMMIT = "1447f24"
_REPOSITORY = Path(__file__).parents[1]
_STUBBED_FEDERATION_COUNTS = (16, 144)

_STUDIES = {
    "Dirichlet clients, sampled": """
        trials = 23
        data = { name = "adult" }
        subpopulations = { kind = "random", groups = 2 }
        federation = { clients = 60, partition = "dirichlet", clients_per_round = 12, rounds = 30 }
        model = { hidden = [24] }
        training = { optimizer = "sgd", batch_size = 24 }
        defenses = ["none", { kind = "local_dp", epsilon = 4 }]
    """,
    "96 cells": """
        trials = 5
        data = { name = "compas" }
        subpopulations = { kind = "kmeans" }
        federation = { clients = 3, rounds = 12, local_steps = 5 }
        model = { hidden = [16] }
        training = { optimizer = "sgd", batch_size = 48 }
        defenses = [{ kind = "local_dp", epsilon = [0.5, 1, 2, 4, 8, 16], clip = [0.1, 0.3, 1, 3] }]
        sweep = { "training.learning_rate" = [0.03, 0.1, 0.3, 1] }
    """,
    "reference attacks": """
        trials = 32
        attacks = ["loss", "lira", "lira_offline", "rmia"]
        data = { name = "ist" }
        subpopulations = { kind = "kmeans", groups = 4 }
        game = { member_groups = 2 }
        federation = { clients = 5, rounds = 10, local_steps = 6 }
        model = { hidden = [48] }
        defenses = ["none", { kind = "central_dp", epsilon = 8 }]
    """,
}


def time_release(temp_directory: Path, options: argparse.Namespace) -> None:
    """Print each study's seconds under both versions, through the command line."""
    sources = _prepare_sources(temp_directory)
    # The release's quickstart, so that both versions run the same cells.
    quickstart = (sources[0] / "scenarios" / "quickstart.toml").read_text()
    print(f"{'Whole process':34}  0.1.0    now  speedup")
    for name, text in {"quickstart": quickstart, **_STUDIES}.items():
        _print_ratio(name, [_time_run(source, text, temp_directory) for source in sources])
        if name == "quickstart":
            reruns = [_time_run(source, text, temp_directory, is_new=False) for source in sources]
            _print_ratio("quickstart, rerun", reruns)
    current = sources[1]
    text = _STUDIES["96 cells"]
    halves = [text.replace("0.03, 0.1, 0.3, 1", rates) for rates in ("0.03, 0.1", "0.3, 1")]
    _time_run(current, halves[0], temp_directory)
    resumed_seconds = _time_run(current, text, temp_directory, is_new=False)
    half_seconds = _time_run(current, halves[1], temp_directory)
    print(
        f"96 cells with 48 finished: {resumed_seconds:.1f} s, which is "
        f"{resumed_seconds / half_seconds:.2f}× the other 48 alone"
    )


def time_overhead(temp_directory: Path, options: argparse.Namespace) -> None:
    """Print the cost of a further federation with training stubbed out, under both versions."""
    sources = _prepare_sources(temp_directory)
    print(f"{'Milliseconds per further federation':34}  0.1.0    now  speedup")
    for name in ("silos", "devices"):
        for stub in ("training", "network"):
            milliseconds = []
            for source in sources:
                few_seconds, many_seconds = (
                    _time_run(
                        source,
                        replace(WORKLOADS[name], federations=count).format_scenario(),
                        temp_directory,
                        stub=stub,
                    )
                    for count in _STUBBED_FEDERATION_COUNTS
                )
                few_count, many_count = _STUBBED_FEDERATION_COUNTS
                milliseconds.append(1000 * (many_seconds - few_seconds) / (many_count - few_count))
            _print_ratio(f"{name}, {stub} stubbed out", milliseconds)


def _prepare_sources(temp_directory: Path) -> tuple[Path, Path]:
    """Return the source directories of the release and of this version, both byte-compiled."""
    release_directory = temp_directory / "release"
    archive = temp_directory / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, _RELEASE_COMMIT], cwd=_REPOSITORY, check=True)
    shutil.unpack_archive(archive, release_directory)
    for directory in (release_directory, _REPOSITORY):
        compileall.compile_dir(directory / "fedmia", quiet=1)
    return release_directory, _REPOSITORY


def _time_run(
    source: Path, text: str, temp_directory: Path, *, is_new: bool = True, stub: str = ""
) -> float:
    scenario = temp_directory / "study.toml"
    scenario.write_text(text)
    output_directory = temp_directory / f"results-{source.name}"
    if is_new:
        shutil.rmtree(output_directory, ignore_errors=True)
    program = [Path(__file__).with_name("stubbed_cli.py"), stub] if stub else ["-m", "fedmia"]
    # `-P` keeps the working directory's package from shadowing `source`.
    arguments = ["-P", *program, "run", scenario, "--out", output_directory, "--device=cpu"]
    return time_process(arguments, temp_directory, {**os.environ, "PYTHONPATH": str(source)})[0]


def _print_ratio(name: str, values: list[float]) -> None:
    print(f"{name:34} {values[0]:6.1f} {values[1]:6.1f} {values[0] / values[1]:7.1f}×", flush=True)
