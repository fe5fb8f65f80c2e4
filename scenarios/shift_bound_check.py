"""Checks the shift bound on four data sets, at shifts from 0 to 1 and at ε = 0.5, 2 and 8.

Usage: python -m fedmia.scenarios.shift_bound_check [OUT]

It needs `fedmia data fetch adult compas heart`. The exit status is 3 if an attack's lower 95% limit
is above the bound.
"""

import sys
from pathlib import Path

import pandas as pd

import fedmia

ATTACKS = ["loss", "stratified", "modified_entropy", "correctness", "blind"]
# The groups are two k-means clusters, except for the four hospitals of heart.
OVERRIDES = {
    "rand": {},
    "adult": {"game.members": 4000},
    "compas": {},
    "heart": {
        "subpopulations": {"kind": "column"},
        "game.member_groups": ["cleveland", "hungary"],
        "game.members": 200,
        "training.batch_size": 16,
    },
}


def create_scenario(dataset_name: str) -> fedmia.Scenario:
    """Return the scenario `shift-bound` on one of the data sets in `OVERRIDES`."""
    overrides = {"data.name": dataset_name, "attacks": ATTACKS, "combine": False}
    return fedmia.Scenario.from_file("shift-bound", overrides | OVERRIDES[dataset_name])


def compare_with_bound(summary: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's bound, and its highest advantage and lower limit over the attacks."""
    cells = summary.groupby(["defense.epsilon", "game.shift"])
    return cells[["bound_shift", "advantage", "advantage_low"]].max()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "results/shift_bound_check")
    violation_count = 0
    for name in OVERRIDES:
        results = fedmia.run(create_scenario(name), output_directory / name, progress=True)
        table = compare_with_bound(results.summary)
        violation_count += (table["advantage_low"] > table["bound_shift"]).sum()
        print(f"{name}\n{table.round(3).to_string()}\n")
    print(f"A lower limit is above the bound in {violation_count} cells.")
    sys.exit(3 if violation_count else 0)
