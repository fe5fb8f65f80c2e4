"""Parses the weights and formats the results of `fedmia bound`."""

import math
import re
from collections.abc import Iterator, Mapping

from fedmia.core.errors import InputError
from fedmia.privacy.bounds import CLASSICAL_BOUND_NAMES

_HINTS = {"mechanism": "needs --sampling-rate and --steps", "group": "needs --members"}
_PARAMETER_NAME = re.compile(
    r"(?<![\w'])(epsilon|delta|noise_multiplier|sampling_rate|steps|members|shift|max_advantage|"
    r"(?:non_)?member_weights)(?![\w'])"
)


def parse_weights(key: str, text: str | None) -> dict[str, float] | list[float] | None:
    """Parse `0.8,0.2` or `north=0.8,south=0.2`, the value of the parameter `key`.

    Raises:
        InputError: A weight is not a number, or the names are incomplete or repeated.
    """
    if text is None:
        return None
    entries = [entry.rpartition("=") for entry in text.split(",")]
    names = [name.strip() for name, _, _ in entries]
    try:
        weights = [float(weight) for _, _, weight in entries]
    except ValueError:
        raise InputError(f"{key}: expected 0.8,0.2 or a=0.8,b=0.2, got {text!r}") from None
    if not any(names):
        return weights
    if not all(names) or len(set(names)) < len(names):
        raise InputError(f"{key}: name every group once, or none, got {text!r}")
    return dict(zip(names, weights, strict=True))


def format_option_names(message: str) -> str:
    """Replace the parameter names of `compute_bounds` in `message` by their options."""
    return _PARAMETER_NAME.sub(lambda match: f"--{match[0].replace('_', '-')}", message)


def format_values(values: Mapping[str, float | None]) -> Iterator[str]:
    """Yield one line per result of `compute_bounds`, and a hint for each missing bound."""
    texts = {}
    if "bound_tight" in values:
        texts = {name: _HINTS.get(name, "") for name in CLASSICAL_BOUND_NAMES}
    for key, value in values.items():
        name = key if key.startswith("bound_shift") else key.removeprefix("bound_")
        texts[name] = "none" if value is None else f"{_round_safely(key, value):.7f}"
    width = max(20, 2 + max(map(len, texts)))
    for name, text in texts.items():
        yield f"{name:<{width}}{text}"


def list_notes(values: Mapping[str, float | None]) -> Iterator[str]:
    """Yield what a reader needs to interpret the results of `compute_bounds`."""
    if values.get("shift") and "bound_shift" in values:
        yield "Only bound_shift applies at a shift above 0."
    if any(key.endswith("_any_weights") for key in values):
        yield (
            "--shift means two groups with the weights (1 ± shift) / 2. The results that end in "
            "_any_weights hold for any groups at that shift."
        )
    if "max_epsilon" not in values or values["max_epsilon"] is not None:
        return
    if values.get("min_noise_multiplier"):
        yield (
            "min_noise_multiplier meets the target, but has ε = 0 at this δ. Decrease --delta to "
            "obtain max_epsilon."
        )
    else:
        yield (
            f"No ε meets the target. An attacker who knows the groups reaches the shift, "
            f"{values['shift']:g}, without the model, and any mechanism adds to that."
        )


def _round_safely(key: str, value: float) -> float:
    """Round a limit to 7 decimals, in the direction in which it still meets the target."""
    if key.startswith("max_") and value < math.inf:
        return math.floor(value * 1e7) / 1e7
    return math.ceil(value * 1e7) / 1e7 if key.startswith("min_") else value
