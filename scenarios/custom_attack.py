"""Compares a custom attack with built-in attacks.

Usage: python -m fedmia.scenarios.custom_attack [OUT]
"""

import sys
from typing import ClassVar

import numpy as np

import fedmia


class Surprise(fedmia.Attack):
    """Scores a record by its margin minus its median margin in earlier trials."""

    kind: str = "surprise"
    uses_history: ClassVar[bool] = True
    warmup: ClassVar[int] = 8

    def observe(self, view):
        return view.label_margins

    def decide(self, statistics, history):
        previous_margins = [trial.statistics for trial in history.trials]
        return statistics - np.median(previous_margins, axis=0) if previous_margins else statistics


scenario = fedmia.Scenario(
    trials=10,
    attacks=["loss", "surprise", "lira"],
    data={"name": "digits"},
    subpopulations={"kind": "random", "groups": 1},
    game={"members": 300},
)

if __name__ == "__main__":
    output_directory = sys.argv[1] if len(sys.argv) > 1 else "results/custom_attack"
    summary = fedmia.run(scenario, output_directory, progress=True).summary
    print(summary[["attack", "advantage", "advantage_low", "advantage_high", "auc"]])
