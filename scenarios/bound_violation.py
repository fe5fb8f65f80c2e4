"""Finds the smallest bias at which each bound is exceeded, for each ε.

Usage: python -m fedmia.scenarios.bound_violation [OUT]

The members come from two groups in the shares `bias` and 1 − `bias`, and the non-members from both
equally. At a bias of 0.5 the data are IID.
"""

import sys

import fedmia

scenario = fedmia.Scenario(
    data={"name": "rand"},
    subpopulations={"kind": "kmeans"},
    game={"kind": "biased", "bias": 0.5, "members": 1600},
    federation={"rounds": 10, "local_steps": 4},
    model={"hidden": [32]},
    training={"optimizer": "sgd", "learning_rate": 0.5, "batch_size": 100},
    defenses=[{"kind": "local_dp", "epsilon": [0.25, 0.5, 1]}],
    sweep={"game.bias": [0.5, 0.6, 0.7, 0.8, 0.9, 1.0]},
)

if __name__ == "__main__":
    output_directory = sys.argv[1] if len(sys.argv) > 1 else "results/bound_violation"
    summary = fedmia.run(scenario, output_directory, progress=True).summary
    for epsilon, rows in summary.groupby("defense.epsilon"):
        for bound in ("mechanism", "tight"):
            violating_biases = rows["game.bias"][rows["exceeds"].str.contains(bound)]
            verdict = (
                f"from a bias of {violating_biases.min():g}"
                if len(violating_biases)
                else "at no bias"
            )
            print(f"ε = {epsilon:g}: the {bound} bound is exceeded {verdict}")
