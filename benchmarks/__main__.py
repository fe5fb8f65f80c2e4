"""Benchmarks fedmia against its peers, its first release, the machine's FLOP rate and itself."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.attacks import time_attacks
from benchmarks.features import time_feature_commands, time_features
from benchmarks.matrix_rate import time_matrix_rate
from benchmarks.mechanisms import compare_distributed_dp, time_mechanisms
from benchmarks.peers import PEERS, time_peers
from benchmarks.references import time_references
from benchmarks.release import time_overhead, time_release
from benchmarks.scaling import time_scaling
from benchmarks.scenarios import time_scenarios
from benchmarks.tasks import time_tasks
from benchmarks.tuning import time_tuning
from benchmarks.workloads import WORKLOADS

_BENCHMARKS = {
    "peers": time_peers,
    "release": time_release,
    "overhead": time_overhead,
    "rate": lambda temp_directory, options: time_matrix_rate(),
    "features": lambda temp_directory, options: time_features(temp_directory, options.only),
    "commands": lambda temp_directory, options: time_feature_commands(temp_directory, options.only),
    "scenarios": time_scenarios,
    "scaling": lambda temp_directory, options: time_scaling(temp_directory),
    "tuning": lambda temp_directory, options: time_tuning(temp_directory),
    "tasks": lambda temp_directory, options: time_tasks(),
    "mechanisms": lambda temp_directory, options: time_mechanisms(),
    "distributed": lambda temp_directory, options: compare_distributed_dp(),
    "attacks": lambda temp_directory, options: time_attacks(options.only),
    "references": lambda temp_directory, options: time_references(),
}


def main() -> None:
    """Run the benchmarks that `--parts` selects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_parts = [name for name in _BENCHMARKS if name not in ("commands", "scenarios", "tasks")]
    parser.add_argument("--parts", nargs="+", choices=_BENCHMARKS, default=default_parts)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--repeats", type=int, default=2, help="federations per core, for the tuned peer"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="device for the peers benchmark"
    )
    parser.add_argument(
        "--only", default="", help="regular expression that selects features or scenarios"
    )
    parser.add_argument("--devices", nargs="+", help="devices for the scenarios; by default all")
    parser.add_argument("--trials", type=int, help="overrides the scenarios' trial counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in options.parts:
            _BENCHMARKS[name](Path(temp_directory), options)
            print(flush=True)


if __name__ == "__main__":
    main()
