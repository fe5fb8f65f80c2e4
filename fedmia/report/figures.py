"""Selects the figures of a study's report, and the result rows that each one shows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedmia.report import formatting
from fedmia.report.decision import get_focus_row, select_first_set
from fedmia.report.strongest import strongest_attacks
from fedmia.storage.results import Results

FILE_FORMATS = ("svg", "pdf")

_MAX_CURVES = 8
_MAX_SELECTED_CELLS = 6
_SHIFT_KEYS = ("game.bias", "game.shift", "game.member_weights", "game.non_member_weights")
_ATTACK_INSTANCE_COLUMNS = ["cell", "observer", "attack", "knowledge"]


@dataclass(frozen=True)
class Panel:
    """All inputs of one panel. They are data, so they can be hashed without Matplotlib."""

    kind: str
    """The name of a `plot_*` function, without the prefix."""
    rows: pd.DataFrame
    height: float
    """In inches."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The function's keyword arguments."""


@dataclass(frozen=True)
class Plot:
    """A figure that has not been rendered yet."""

    caption: str
    """The settings that distinguish it from the other figures of its kind."""
    panels: list[Panel]
    """The panels from top to bottom."""


def create_frontier_plots(results: Results) -> Iterator[Plot]:
    """Yield the utility against the advantage of the first screen's best-informed observer."""
    rows = select_first_set(results.tradeoff, results)
    if len(rows) and len(rows := rows.dropna(subset=["advantage", "utility"])):
        rows = rows[rows["against"] == rows["against"].min()]
        observer = _select_last_observer(rows)
        caption = f"The strongest attack by {formatting.OBSERVER_LABELS[observer]}"
        yield _create_plot(caption, "frontier", rows[rows["observer"] == observer], 2.2)


def create_utility_plots(results: Results) -> Iterator[Plot]:
    """Yield the utility by group and by client, for the first screen's cell."""
    focus = get_focus_row(results)
    if focus is None or not len(results.utility):
        return
    rows = results.utility[results.utility["cell"] == focus["cell"]].dropna(subset=focus["metric"])
    for _, strata in rows.groupby("by", sort=False):
        if len(strata) > 1:
            height = min(2.4, 0.7 + 0.15 * len(strata))
            caption = formatting.capitalize_label(focus["label"])
            yield _create_plot(caption, "utility", strata, height, column=focus["metric"])


def create_advantage_plots(results: Results) -> Iterator[Plot]:
    """Yield the advantage and the accuracy against ε, for each DP defense and game."""
    for caption, rows in _group_epsilon_sweeps(results):
        yield Plot(caption, [Panel("advantage", rows, 1.9), Panel("accuracy", rows, 0.8)])


def create_shift_plots(results: Results) -> Iterator[Plot]:
    """Yield the advantage against the shift, for each guarantee that is tested at several shifts.

    The IID control and the mixture game's outsiders are the two ends of the axis.
    """
    summary = results.summary
    if not summary["game"].isin(formatting.SHIFTED_GAMES).any():
        return
    headlines = results.headlines
    is_selected = summary.index.isin(headlines.index) | (summary["attack"] == "stratified")
    is_on_axis = (summary["against"] == "outsiders") | (summary["game"] == "iid")
    rows = summary[is_selected & is_on_axis & (summary["epsilon"] < math.inf)]
    rows = rows.assign(knowledge=rows["knowledge"].mask(rows["knowledge"] == ""))
    swept_keys = [key for key in results.run["varied_columns"] if key != "game.kind"]
    sweeps_shift = any(key.startswith(_SHIFT_KEYS) for key in swept_keys)
    keys = [key for key in (*swept_keys, "knowledge") if not key.startswith(_SHIFT_KEYS)]
    for (observer, defense), defense_rows in rows.groupby(["observer", "defense"], sort=False):
        curves = [
            curve_rows
            for _, curve_rows in _group_by_settings(defense_rows, keys)
            if curve_rows["shift"].nunique() > 1
        ]
        # Without a sweep of the shift, the figures against ε already show every such point.
        for curve_rows in curves if sweeps_shift else curves[len(curves) // 2 :][:1]:
            title = (
                f"{formatting.OBSERVER_LABELS[observer].capitalize()} under {defense} at "
                f"ε = {formatting.format_epsilon(curve_rows['epsilon'].max())}"
            )
            first_row = formatting.to_records(curve_rows[:1])[0]
            settings = formatting.format_other_settings(first_row, keys)
            yield _create_plot(_join_caption(title, settings), "shift", curve_rows)


def create_parts_plots(results: Results) -> Iterator[Plot]:
    """Yield the record and population parts against ε, where the results have them."""
    for caption, rows in _group_epsilon_sweeps(results):
        if rows["record_part"].notna().any():
            yield _create_plot(caption, "parts", rows)


def create_roc_plots(results: Results) -> Iterator[Plot]:
    """Yield ROC curves for the cells whose advantage is highest relative to the mechanism bound."""
    headlines = results.headlines
    bounds = headlines["bound_mechanism"].where(headlines["epsilon"] < math.inf, 1.0)
    for caption, rows in _select_top_cells(results, results.roc, headlines["advantage"] - bounds):
        yield _create_plot(caption, "roc", rows)


def create_tradeoff_plots(results: Results) -> Iterator[Plot]:
    """Yield the accuracy against the advantage, for studies of at most `_MAX_CURVES` defenses."""
    for settings, rows in _group_comparable_defenses(results):
        if rows["defense"].nunique() <= _MAX_CURVES:
            for (_, observer), observer_rows in rows.groupby(["against", "observer"]):
                observer_label = formatting.OBSERVER_LABELS[str(observer)].capitalize()
                caption = _join_caption(observer_label, settings)
                yield _create_plot(caption, "tradeoff", observer_rows)


def create_ranking_plots(results: Results) -> Iterator[Plot]:
    """Yield a ranking of the defenses, for studies of more than `_MAX_CURVES` of them."""
    for settings, rows in _group_comparable_defenses(results):
        if rows["defense"].nunique() > _MAX_CURVES:
            for _, comparison_rows in rows.groupby("against"):
                height = 0.2 * min(comparison_rows["cell"].nunique(), 60)
                yield _create_plot(settings, "ranking", comparison_rows, height)


def create_risk_plots(results: Results) -> Iterator[Plot]:
    """Yield the advantage by group, client and class, for the cell with the highest advantage."""
    top_cells = _select_top_cells(results, results.risk, results.headlines["advantage"])
    for caption, rows in list(top_cells)[:1]:
        for _, strata in rows.groupby("by", sort=False):
            stratum_count = strata["value"].nunique()
            if stratum_count > 1:
                yield _create_plot(caption, "risk", strata, min(2.4, 0.7 + 0.15 * stratum_count))


def create_split_plots(results: Results) -> Iterator[Plot]:
    """Yield each client's member counts by group and by class, for at most two cells."""
    keys = [key for key in _list_non_defense_keys(results) if key != "game.kind"]
    for _, rows in list(results.draw.groupby("cell"))[:2]:
        first_row = formatting.to_records(rows[:1])[0]
        caption = _join_caption(
            formatting.GAME_LABELS[first_row["game"]], formatting.format_settings(first_row, keys)
        )
        for column in ("group", "class"):
            yield _create_plot(caption, "draw", rows, 1.4, by=column)


def create_learning_plots(results: Results) -> Iterator[Plot]:
    """Yield the utility by round, and the advantage and ε where the results have them."""
    curves = results.learning[results.learning.groupby("cell")["round"].transform("max") > 1]
    if not len(curves):
        return
    for settings, rows in _group_by_settings(curves, _list_non_defense_keys(results)):
        cells = rows["cell"].unique()
        selected_cells = cells[np.linspace(0, len(cells) - 1, _MAX_CURVES).round().astype(int)]
        panels = [Panel("learning", rows[rows["cell"].isin(selected_cells)], 1.3)]
        if len(results.rounds) and len(
            rounds := results.rounds[results.rounds["cell"].isin(selected_cells)]
        ):
            observer = _select_last_observer(rounds)
            panels += _create_round_panels(rounds[rounds["observer"] == observer])
            settings = _join_caption(f"Attacks by {formatting.OBSERVER_LABELS[observer]}", settings)
        yield Plot(settings, panels)


def _create_round_panels(rows: pd.DataFrame) -> list[Panel]:
    comparisons = [comparison_rows for _, comparison_rows in rows.groupby("against")]
    panels = [Panel("rounds", comparison_rows, 0.9) for comparison_rows in comparisons]
    if (rows["epsilon"] < math.inf).any():
        panels.append(Panel("rounds", comparisons[0], 0.7, {"column": "epsilon"}))
    return panels


def _select_last_observer(rows: pd.DataFrame) -> str:
    return str(max(rows["observer"].unique(), key=list(formatting.OBSERVER_LABELS).index))


def _create_plot(
    caption: str, kind: str, rows: pd.DataFrame, height: float = 2.0, **options: str
) -> Plot:
    return Plot(caption, [Panel(kind, rows, height, options)])


def _group_comparable_defenses(results: Results) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the strongest attacks for each set of two or more cells that differ only in defense."""
    strongest_rows = strongest_attacks(results.summary)
    if not len(strongest_rows):
        return
    for settings, rows in _group_by_settings(strongest_rows, _list_non_defense_keys(results)):
        if rows["cell"].nunique() > 1:
            yield settings, rows


def _group_epsilon_sweeps(results: Results) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the first observer's headline attack, for each defense with a finite ε."""
    rows = results.headlines
    rows = rows[rows["observer"] == rows["observer"].iloc[0]]
    keys = [key for key in results.run["varied_columns"] if not formatting.is_game_or_epsilon(key)]
    keys = [key for key in keys if not key.endswith(".noise_multiplier")] + ["knowledge"]
    rows = rows.assign(knowledge=rows["knowledge"].mask(rows["knowledge"] == ""))
    for defense in rows["defense"][rows["epsilon"] < math.inf].unique():
        defense_rows = rows[rows["defense"].isin([defense, "none"])]
        for settings, settings_rows in _group_by_settings(defense_rows, keys):
            for game, game_rows in settings_rows.groupby("game", sort=False):
                attack_name = formatting.format_attack_name(formatting.to_records(game_rows[:1])[0])
                title = f"{formatting.GAME_LABELS[str(game)]}: {attack_name} under {defense}"
                yield _join_caption(title, settings), game_rows


def _select_top_cells(
    results: Results, table: pd.DataFrame, priorities: "pd.Series[float]"
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the rows of `table` for the highest-priority cell of each observer and defense.

    `priorities` has the index of `results.headlines`.
    """
    if not len(table):
        return
    order = priorities.sort_values(ascending=False, kind="stable").index
    top_rows = results.headlines.loc[order].drop_duplicates(["observer", "defense"])
    for row in formatting.to_records(top_rows[:_MAX_SELECTED_CELLS]):
        attack_instance = pd.Series(row)[_ATTACK_INSTANCE_COLUMNS]
        matching_rows = table[(table[_ATTACK_INSTANCE_COLUMNS] == attack_instance).all(axis=1)]
        if len(matching_rows):
            attack_name = formatting.format_attack_name(row)
            title = f"T{attack_name[1:]}; {formatting.format_defense_settings(row)}"
            settings = formatting.format_settings(row, _list_non_defense_keys(results))
            yield _join_caption(title, settings), matching_rows


def _list_non_defense_keys(results: Results) -> list[str]:
    return formatting.exclude_defense_keys(results.run["varied_columns"])


def _join_caption(*phrases: str) -> str:
    return "; ".join(filter(None, phrases))


def _group_by_settings(rows: pd.DataFrame, keys: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the formatted settings and the rows for each combination of values of `keys`.

    A missing value matches any value: `none` has no `clip`, so it is in the group of every `clip`.
    """
    if not keys:
        yield "", rows
        return
    settings = rows[keys]
    value_counts = settings.notna().sum(axis=1)
    combinations = settings[value_counts == value_counts.max()].drop_duplicates()
    for combination in formatting.to_records(combinations):
        is_match = settings.isna() | (settings == pd.Series(combination, dtype=object))
        yield formatting.format_settings(combination, keys), rows[is_match.all(axis=1)]
