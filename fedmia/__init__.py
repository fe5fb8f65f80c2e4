"""Membership inference against federated learning on non-IID data, beside the DP bounds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedmia.core.errors import InputError

if TYPE_CHECKING:
    from fedmia.api import (
        Attack,
        Defense,
        Results,
        RoundAttack,
        Scenario,
        StudyError,
        load,
        plan,
        run,
        write_report,
    )
    from fedmia.evaluation.external_scores import score
    from fedmia.privacy.calculator import compute_bounds

__all__ = [
    "Attack",
    "Defense",
    "InputError",
    "Results",
    "RoundAttack",
    "Scenario",
    "StudyError",
    "compute_bounds",
    "load",
    "plan",
    "run",
    "score",
    "write_report",
]
_MODULES = {
    "compute_bounds": "fedmia.privacy.calculator",
    "score": "fedmia.evaluation.external_scores",
}


def __getattr__(name: str) -> Any:
    # The API imports NumPy and pandas, for which `fedmia --help` should not wait.
    if name in __all__:
        return getattr(import_module(_MODULES.get(name, "fedmia.api")), name)
    raise AttributeError(f"module 'fedmia' has no attribute '{name}'")
