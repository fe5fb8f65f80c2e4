"""Formats result rows for the terminal, the figures and `page.html.jinja`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from fedmia.metrics.utility import UTILITY_METRICS, UtilityMetric

Row = Mapping[Any, Any]

GAME_LABELS = {
    "mixture": "Mixture game (non-IID)",
    "iid": "IID control",
    "biased": "Biased game",
    "shifted": "Shifted game",
}
SHIFTED_GAMES = ("biased", "shifted")
"""The games in which members and outsiders are overlapping mixtures of the groups."""
COMPARISON_LABELS = {"held_out": "held out", "outsiders": "outsiders"}
OBSERVER_LABELS: dict[Any, str] = {
    "service": "the service's users",
    "model": "the model's holders",
    "participant": "a participant",
    "server": "the server",
}


def to_records(frame: pd.DataFrame) -> list[Row]:
    """Return each row of `frame` as a mapping from column name to value."""
    # `to_dict` creates a Series per column, which dominates for the report's small, wide frames.
    names = list(frame.columns)
    return [dict(zip(names, row, strict=True)) for row in frame.to_numpy(dtype=object).tolist()]


def get_metric(column: str) -> UtilityMetric:
    """Return the utility metric of a `held_out_*` column."""
    return UTILITY_METRICS[column.removeprefix("held_out_")]


def get_role_metric(rows: pd.DataFrame) -> UtilityMetric:
    """Return the metric that `rows` has for every role: accuracy, or the error of another task."""
    errors = (metric for metric in UTILITY_METRICS.values() if metric.is_error)
    measured = (metric for metric in errors if f"member_{metric.name}" in rows)
    return next(
        (metric for metric in measured if rows[f"member_{metric.name}"].notna().any()),
        UTILITY_METRICS["accuracy"],
    )


def capitalize_label(text: str) -> str:
    """Capitalize the first letter of `text`, and keep the case of the others."""
    return text[:1].upper() + text[1:]


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with three significant digits and a decimal prefix."""
    exponent = min(4, int(math.log10(max(byte_count, 1) * 1.0005)) // 3)
    return f"{byte_count / 1000**exponent:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[exponent]}"


def format_number(value: float) -> str:
    """Format `value` with three decimals and no negative zero; NaN gives an empty string."""
    return "" if math.isnan(value) else f"{value:z.3f}"


def format_epsilon(epsilon: float) -> str:
    """Format `epsilon` with four significant digits, or two if that rounds up by at most 0.25%.

    Calibration ends slightly below the requested ε, so the short form restores the requested value.
    """
    if epsilon == math.inf:
        return "∞"
    rounded = float(f"{epsilon:.2g}")
    return f"{rounded:g}" if 0 <= rounded - epsilon <= 0.0025 * rounded else f"{epsilon:.4g}"


def format_interval(row: Row, column: str = "advantage") -> str:
    """Format `row[column]` as "mean [low, high]", or as the mean alone if it has no interval."""
    low = format_number(row[f"{column}_low"])
    high = format_number(row[f"{column}_high"])
    return format_number(row[column]) + (f" [{low}, {high}]" if low else "")


def is_game_or_epsilon(key: str) -> bool:
    """Return whether the scenario key `key` sets the game kind or an ε."""
    return key == "game.kind" or key.endswith(".epsilon")


def exclude_defense_keys(keys: Iterable[str]) -> list[str]:
    """Return the scenario keys in `keys` that do not configure a defense."""
    return [key for key in keys if not key.startswith("defense")]


def format_other_settings(row: Row, swept_keys: Iterable[str]) -> str:
    """Format the values of `swept_keys` in `row`, except the game kind and ε."""
    return format_settings(row, (key for key in swept_keys if not is_game_or_epsilon(key)))


def format_settings(row: Row, keys: Iterable[str]) -> str:
    """Format the values of `keys` in `row` as "key = value, ...", skipping missing values."""
    return ", ".join(
        GAME_LABELS[row[key]] if key == "game.kind" else f"{key} = {row[key]}"
        for key in keys
        if pd.notna(row[key])
    )


def format_attack_name(row: Row) -> str:
    """Return a noun phrase for the attack in `row`, such as "the server's source attack"."""
    observer_prefix = (
        ""
        if row["observer"] == "model"
        else f"{row['observer']}'s ".replace("service", "service user")
    )
    variant_description = row.get("variant_description", "")
    return f"the {observer_prefix}{row['attack']} attack {variant_description}".rstrip()


def format_defense_name(row: Row) -> str:
    """Return the defense in `row`, with its privacy unit if the study varies the unit."""
    units = [value for key, value in row.items() if key.endswith(".unit") and pd.notna(value)]
    return f"{row['defense']} ({units[0]})" if units else str(row["defense"])


def format_defense_settings(row: Row) -> str:
    """Return the defense in `row` with its varied settings, such as "local_dp, ε = 2"."""
    keys = [
        key
        for key, value in row.items()
        if key.startswith(("defense.", "defenses.")) and pd.notna(value)
    ]
    values = (f"{row[key]:g}" if isinstance(row[key], float) else row[key] for key in keys)
    names = (key.rpartition(".")[2].replace("epsilon", "ε") for key in keys)
    defense = "no defense" if row["defense"] == "none" else row["defense"]
    return ", ".join(
        [defense, *(f"{name} = {value}" for name, value in zip(names, values, strict=True))]
    )


def format_shared_settings(rows: pd.DataFrame, swept_keys: Iterable[str]) -> str:
    """Format the swept settings, other than a defense's, that have one value in `rows`."""
    keys = [key for key in exclude_defense_keys(swept_keys) if rows[key].nunique() == 1]
    return format_settings(to_records(rows[:1])[0], keys)


def describe_limits(recommendation: pd.DataFrame) -> str:
    """Explain the advantage, and state the limits of the `recommendation` table."""
    text = (
        "An attacker's advantage is 0 for a coin toss and 1 for certainty. Brackets are 95% "
        "intervals."
    )
    for row in to_records(recommendation[:1]):
        metric = get_metric(row["metric"])
        text += (
            f" A recommendation must be shown to keep the advantage within "
            f"{row['max_advantage']:g} and the {'relative ' if metric.is_error else ''}loss of "
            f"{metric.label} within {row['max_utility_loss']:g}, as set in [recommendation]."
        )
    return text
