"""Measures the seconds per federation on each workload, and fedmia's speedup over its peers."""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks.timing import time_process
from benchmarks.tuned_peer import time_tuned
from benchmarks.workloads import PASSIVE_ATTACKS, WORKLOADS
from fedmia.core.process_pool import count_available_cores
from fedmia.federation.offline import create_offline_environment

PEERS = ("attacked", "tuned", "flower")


def time_peers(temp_directory: Path, options: argparse.Namespace) -> None:
    """Print the timings of `options.peers` on `options.workloads`."""
    print(f"Seconds per federation, on {count_available_cores()} cores and {options.device}")
    for name in options.workloads:
        _compare_peers(name, temp_directory, options)


def _compare_peers(name: str, temp_directory: Path, options: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    on_gpu = options.device == "cuda"
    if on_gpu:
        workload = replace(workload, federations=workload.gpu_federations)
    arrays_path = workload.save_arrays(temp_directory / f"{name}.npz")

    def time_fedmia(label: str, text: str) -> tuple[float, float, str]:
        scenario = temp_directory / f"{label}.toml"
        scenario.write_text(text)
        command = ["-m", "fedmia", "run", scenario, "--out", temp_directory / label]
        command += ["--device", options.device]
        seconds, peak = time_process(command, temp_directory, measures_memory=True)
        accuracy = pd.read_csv(temp_directory / label / "summary.csv")["member_accuracy"][0]
        return seconds / workload.federations, accuracy, f"peak {peak:.2f} GB"

    def print_timing(label: str, seconds: float, accuracy: float, note: str = "") -> None:
        columns = f"{seconds:7.3f} s {seconds / fedmia_timing[0]:6.1f}×  accuracy {accuracy:.3f}"
        print(f"{name:8} {label:8} {columns}  {note}", flush=True)

    fedmia_timing = time_fedmia(name, workload.format_scenario())
    print_timing("fedmia", *fedmia_timing)
    is_dense_dp_sgd = workload.defense == "local_dp" and not workload.channels
    if "attacked" in options.peers and is_dense_dp_sgd and workload.clients_per_round > 2:
        print_timing(
            "attacked", *time_fedmia(f"{name}-attacked", workload.format_scenario(PASSIVE_ATTACKS))
        )
    if "tuned" in options.peers:
        core_count = 1 if on_gpu else count_available_cores()
        print_timing(
            "tuned", *time_tuned(workload, arrays_path, core_count, options.repeats, options.device)
        )
    if "flower" in options.peers and is_dense_dp_sgd and not on_gpu:
        accuracy_file = temp_directory / f"{name}-accuracy"
        command = ["-m", "benchmarks.flower_peer", name, arrays_path, accuracy_file]
        seconds, _ = time_process(
            command, temp_directory, create_offline_environment(temp_directory)
        )
        print_timing("flower", seconds, float(accuracy_file.read_text()))
