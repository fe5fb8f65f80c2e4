"""Times the attacks that train or query models against a plain study, and profiles them."""

import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import fedmia
from benchmarks import synthetic
from fedmia.attacks.context import AttackContext
from fedmia.simulation.final_model import FinalModel
from fedmia.simulation.round_attacks import RoundAttackRunner

_ROW_COUNT = 5000
_KINDS = (
    "differential_comparison",
    "loss_trajectory",
    "self_influence",
    "weight_displacement",
    "outlier_reference",
    "optimized_query",
    "adversarial_distance",
    "label_transfer",
    "augmentation_vector",
    "proxy_reference",
)
_ATTACKS: dict[str, dict[str, Any]] = {
    "loss": {"kind": "loss"},
    "lira": {"kind": "lira"},
    **{kind: {"kind": kind} for kind in _KINDS},
    **{
        f"loss_trajectory, {observer}": {"kind": "loss_trajectory", "observer": observer}
        for observer in ("participant", "server")
    },
}


def time_attacks(name_pattern: str = "") -> None:
    """Print the CPU seconds of a default study with each attack that matches `name_pattern`."""
    scenario = fedmia.Scenario(
        data={"frame": synthetic.create_frame(_ROW_COUNT), "label": "label", "drop": ["site"]},
        subpopulations={"kind": "random", "groups": 1},
        candidates=2000,
    )
    fedmia.run(scenario.replace({"trials": 1}), workers=1, device="cpu")  # Imports the libraries.
    print(f"CPU seconds on one core: defaults, {_ROW_COUNT:,} rows, 2,000 candidates")
    print(f"{'':30} total  × loss  warm-up trials  attack: once  in all trials  the rest")
    plain_seconds = None
    for name, attack in _ATTACKS.items():
        if name == "loss" or re.search(name_pattern, name):
            attack_scenario = scenario.replace({"attacks": [attack]})
            seconds = _profile_study(attack_scenario)
            total = seconds["total"]
            plain_seconds = plain_seconds or total
            print(
                f"{name:30} {total:5.1f} {total / plain_seconds:7.1f} "
                f"{attack_scenario.attacks[0].warmup:15} {seconds['once']:13.1f} "
                f"{seconds['attack'] - seconds['once']:14.1f} {total - seconds['attack']:9.1f}",
                flush=True,
            )


def _profile_study(scenario: fedmia.Scenario) -> Counter[str]:
    """Return the CPU seconds in total, in the attack, and in the attack's one-time preparation."""
    seconds: Any = Counter()

    def measure_calls(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            start = time.process_time()
            result = function(*arguments, **keywords)
            seconds[name] += time.process_time() - start
            return result

        return call_function

    def patch_method(name: str, owner: type, method_name: str) -> Any:
        return patch.object(owner, method_name, measure_calls(name, getattr(owner, method_name)))

    with (
        patch_method("attack", FinalModel, "compute_attack_statistics"),
        patch_method("attack", RoundAttackRunner, "on_round_end"),
        patch_method("once", AttackContext, "get_or_compute"),
    ):
        measure_calls("total", fedmia.run)(scenario, workers=1, device="cpu")
    return Counter(seconds)


if __name__ == "__main__":
    time_attacks()
