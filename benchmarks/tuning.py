"""Times the default search against the same study untuned, and prints what it gains."""

from pathlib import Path

import fedmia
from benchmarks.timing import time_process

_SCENARIO = """\
trials = 20
data = { name = "ist" }
game = { member_groups = 10 }
federation = { partition = "group" }
defenses = ["none", { kind = "local_dp", epsilon = 2 }]
"""


def time_tuning(temp_directory: Path) -> None:
    """Print the seconds and each cell's held-out AUROC: untuned, tuned, and the tuned rerun."""
    scenario_path = temp_directory / "tuning.toml"
    scenario_path.write_text(_SCENARIO)
    print("Ten hospitals of ist, 20 trials: seconds, and AUROC without DP and at ε = 2")
    baseline_seconds = None
    for name, directory_name, tuning in (
        ("untuned", "untuned", "false"),
        ("tuned", "tuned", "{}"),
        ("rerun", "tuned", "{}"),
    ):
        output_directory = temp_directory / directory_name
        arguments = ["-m", "fedmia", "run", scenario_path, "--out", output_directory]
        seconds, _ = time_process([*arguments, f"--set=tuning={tuning}"], temp_directory)
        baseline_seconds = baseline_seconds or seconds
        cells = fedmia.load(output_directory).summary.drop_duplicates("cell")
        aurocs = "  ".join(f"{auroc:.3f}" for auroc in cells["held_out_auroc"])
        print(f"{name:8} {seconds:5.1f} s  {seconds / baseline_seconds:.2f}×  {aurocs}", flush=True)
