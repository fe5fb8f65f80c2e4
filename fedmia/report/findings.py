"""Generates the sentences that summarize a study's results."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT
from fedmia.privacy.mechanism import SEES_UPDATES
from fedmia.report.formatting import (
    Row,
    exclude_defense_keys,
    format_attack_name,
    format_defense_settings,
    format_epsilon,
    format_interval,
    format_number,
    format_other_settings,
    format_settings,
    to_records,
)
from fedmia.report.inversion import describe_inversion
from fedmia.report.strongest import strongest_attacks
from fedmia.storage.results import Results

_COMPARISON_PHRASES = {"held_out": "held-out records", "outsiders": "outsiders"}


def list_findings(results: Results) -> list[str]:
    """Return the findings on the bounds, the audit and the defenses, one paragraph per item."""
    descriptions = {
        name: description
        for variants in _list_attack_variants(results)
        for name, description in variants["descriptions"].items()
    }
    for cell in results.run["cells"]:
        descriptions |= cell["personal_variants"]
    phrases = [descriptions.get(name, "") for name in results.summary["knowledge"]]
    results = replace(results, summary=results.summary.assign(variant_description=phrases))
    return [
        *_describe_bounds(results),
        *_describe_audit(results),
        *_describe_output_defenses(results),
        *_describe_attack_variants(results),
        *describe_inversion(results),
    ]


def _describe_bounds(results: Results) -> list[str]:
    summary = pd.concat([results.headlines, results.summary.drop(results.headlines.index)])
    dp_rows = summary[summary["epsilon"] < math.inf]
    tested_rows = dp_rows[dp_rows["trials"] >= MIN_TRIALS_FOR_A_VERDICT]
    if tested_rows.empty:
        reason = (
            "No cell has a privacy guarantee, so there is no bound to compare with."
            if dp_rows.empty
            else f"Fewer than {MIN_TRIALS_FOR_A_VERDICT} trials give no verdict on any bound."
        )
        return [*_describe_largest_advantage(results), reason]
    without_yeom = tested_rows["exceeds"].str.replace("yeom", "").str.strip()
    tested_rows = tested_rows.assign(
        exceeds=tested_rows["exceeds"].mask(_is_yeom_invalid(tested_rows), without_yeom)
    )
    swept_keys = results.run["varied_columns"]
    is_blind = tested_rows["attack_input"] == "none"
    return [
        *_describe_outsider_violations(tested_rows[~is_blind], swept_keys),
        *_describe_shift_bound(tested_rows, swept_keys),
        *_describe_blind_attack(tested_rows[is_blind]),
        *_describe_server_violations(tested_rows, swept_keys),
        *_describe_applicable_bounds(tested_rows, swept_keys),
    ]


def _is_yeom_invalid(rows: pd.DataFrame) -> "pd.Series[bool]":
    """Yeom's bound assumes δ = 0, so a correct mechanism with a large δ can exceed it."""
    return rows["bound_yeom"] < rows["bound_mechanism"]


def _describe_largest_advantage(results: Results) -> list[str]:
    keys = exclude_defense_keys(results.run["varied_columns"])
    sentences = []
    for comparison, comparison_rows in strongest_attacks(results.summary).groupby("against"):
        for row in to_records(comparison_rows.nlargest(1, "advantage")):
            settings = format_settings(row, keys)
            suffix = f" [{settings}]" if settings else ""
            sentences.append(
                f"Against {_COMPARISON_PHRASES[str(comparison)]}, the largest advantage is "
                f"{format_interval(row)}, by {format_attack_name(row)} under "
                f"{format_defense_settings(row)}{suffix}."
            )
    return sentences


def _describe_blind_attack(rows: pd.DataFrame) -> list[str]:
    violations = to_records(rows[(rows["against"] == "outsiders") & (rows["exceeds"] != "")])
    return [
        f"The {row['attack']} attack never sees the model, yet reaches {format_interval(row)} "
        f"against outsiders. The split alone gives that much away, and no defense can lower it."
        for row in violations[:1]
    ]


def _describe_outsider_violations(rows: pd.DataFrame, swept_keys: list[str]) -> list[str]:
    outsider_rows = rows[rows["against"] == "outsiders"]
    # If the bounds do not apply to held-out records either, the subpopulation is not the cause.
    uncovered_rows = rows[(rows["against"] == "held_out") & ~rows["bound_applies"]]
    is_uncovered = _index_by_attack(outsider_rows).isin(_index_by_attack(uncovered_rows))
    outsider_rows = outsider_rows[~is_uncovered]
    if outsider_rows.empty:
        return []
    violations = outsider_rows[outsider_rows["exceeds"] != ""]
    if violations.empty:
        return ["No bound that holds for held-out records was shown to fail against outsiders."]
    # `rows` starts with the headline attacks, so these take precedence.
    attack = next(kind for kind in rows["attack"].unique() if kind in set(violations["attack"]))
    row = max(
        to_records(violations[violations["attack"] == attack]),
        key=lambda row: (len(row["exceeds"].split()), row["advantage"]),
    )
    bounds = (f"{name} ({format_number(row[f'bound_{name}'])})" for name in row["exceeds"].split())
    sentences = [
        f"Against outsiders, a DP bound is exceeded in {violations['cell'].nunique()} of "
        f"{outsider_rows['cell'].nunique()} cells with a guarantee. "
        f"{_format_attack_clause(row, swept_keys)} reaches an advantage of "
        f"{format_interval(row)}, above {', '.join(bounds)}."
    ]
    if not (math.isnan(row["record_part"]) or row["bound_applies"]):
        sentences.append(
            f"Of that advantage, {format_number(row['record_part'])} comes from the record itself "
            f"and {format_number(row['population_part'])} from the subpopulation that it belongs "
            f"to. The bounds cover only the first part, so they do not apply here."
        )
    return sentences


def _describe_shift_bound(rows: pd.DataFrame, swept_keys: list[str]) -> list[str]:
    """Say what holds against outsiders. An exceeded shift bound is reported as an alarm instead."""
    rows = rows[(rows["against"] == "outsiders") & rows["bound_shift"].notna()]
    rows = rows[~rows["bound_applies"]]
    if rows.empty or rows["alarm"].any():
        return []
    overlapping_rows = rows[rows["shift"] < 1]
    if overlapping_rows.empty:
        return [
            "The shift bound holds on non-IID data, but members and outsiders share no group here, "
            "so it is 1. Where they overlap it is lower, as the scenario shift-bound shows."
        ]
    sentence = (
        f"The shift bound allows for non-IID data, and is exceeded in none of the "
        f"{len(overlapping_rows)} rows against outsiders at a shift below 1."
    )
    model_rows = overlapping_rows[overlapping_rows["attack_input"] == "model"]
    margins = model_rows["bound_shift"] - model_rows["advantage"]
    for row in to_records(model_rows.assign(margin=margins).nsmallest(1, "margin")):
        sentence += (
            f" {_format_attack_clause(row, swept_keys)} comes closest: {format_interval(row)} at "
            f"a shift of {format_number(row['shift'])}, where the shift bound is "
            f"{format_number(row['bound_shift'])} and the mechanism bound is "
            f"{format_number(row['bound_mechanism'])}."
        )
    return [sentence]


def _index_by_attack(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[["cell", "observer", "attack", "knowledge"]])


def _describe_server_violations(rows: pd.DataFrame, swept_keys: list[str]) -> list[str]:
    server_rows = rows[(rows["observer"] == "server") & (rows["against"] == "held_out")]
    violations = server_rows[
        (server_rows["bound_note"].str.startswith(SEES_UPDATES)) & (server_rows["exceeds"] != "")
    ]
    return [
        f"Central DP does not protect against the server, which sees the updates before the noise. "
        f"{_format_attack_clause(row, swept_keys)} reaches {format_interval(row)} against "
        f"held-out records."
        for row in to_records(violations.nlargest(1, "advantage"))
    ]


def _describe_applicable_bounds(rows: pd.DataFrame, swept_keys: list[str]) -> list[str]:
    alarms = to_records(rows[rows["alarm"]])
    if alarms:
        return [
            f"ALARM: a bound that applies is exceeded in {len(alarms)} of the rows, so the "
            f"mechanism leaks more than it claims. {_format_attack_clause(alarms[0], swept_keys)} "
            f"reaches {format_interval(alarms[0])}."
        ]
    covered_rows = rows[rows["bound_applies"]]
    if covered_rows.empty:
        qualifier = "classical " if rows["bound_shift"].notna().any() else ""
        return [f"The {qualifier}bounds apply to no row of this study."]
    sentence = (
        f"No bound is exceeded in any of the {len(covered_rows)} rows to which the bounds apply."
    )
    if _is_yeom_invalid(covered_rows).any():
        sentence += " That leaves out yeom, which does not allow for so large a δ."
    iid_rows = covered_rows[covered_rows["game"] == "iid"]
    if not iid_rows.empty:
        max_advantage = format_number(iid_rows["advantage"].max())
        sentence += f" Among them, the highest advantage on IID data is {max_advantage}."
    return [sentence]


def _format_attack_clause(row: Row, swept_keys: list[str]) -> str:
    """Return the subject of a sentence, such as "Under local_dp at ε = 1, the loss attack"."""
    settings = format_other_settings(row, swept_keys)
    suffix = f" with {settings}" if settings else ""
    epsilon = format_epsilon(row["epsilon"])
    return f"Under {row['defense']} at ε = {epsilon}{suffix}, {format_attack_name(row)}"


def _describe_audit(results: Results) -> list[str]:
    rows = [row for row in to_records(results.audit) if row["epsilon_claimed"] < math.inf]
    if not rows:
        return []
    row = max(
        rows,
        key=lambda row: (row["alarm"], row["epsilon_steinke"] / (row["epsilon_claimed"] + 1e-9)),
    )
    if row["alarm"]:
        verdict = "ALARM: the audit refutes a claimed ε."
    elif row["epsilon_steinke"] > row["epsilon_claimed"]:
        verdict = "The audit is undecided, since chance could explain this; raise audit.runs."
    else:
        verdict = "The audit refutes no claimed ε."
    adjacency = row["adjacency"].replace("_", "/" if row["adjacency"] == "add_remove" else "-")
    return [
        f"{verdict} Its {row['canary']} canaries show ε ≥ {row['epsilon_steinke']:.2f} for "
        f"{row['audited']} in cell {row['cell']}, which claims "
        f"{format_epsilon(row['epsilon_claimed'])} ({adjacency})."
    ]


def _describe_output_defenses(results: Results) -> list[str]:
    cells = [cell for cell in results.run["cells"] if not cell["failure"]]
    kinds = list({kind: None for cell in cells for kind in cell["output_defenses"]})
    if not kinds:
        return []
    sentence = (
        f"Changing the service's answers ({', '.join(kinds)}) does nothing against anyone who "
        f"holds the model or sees its updates."
    )
    if not (results.summary["observer"] == "service").any():
        sentence += ' No attack here has observer = "service", so that is all this study shows.'
    return [sentence]


def _describe_attack_variants(results: Results) -> list[str]:
    strongest_rows = strongest_attacks(results.summary)
    titles = {variants["defense"]: variants["title"] for variants in _list_attack_variants(results)}
    paragraphs = []
    for kind, title in titles.items():
        defense_rows = strongest_rows[strongest_rows["defense"] == kind]
        sentences = []
        for comparison, rows in defense_rows.groupby("against"):
            maxima = rows.groupby("variant_description", sort=False)["advantage"].max()
            *clauses, last_clause = (
                f"{format_number(value)} {phrase}" for phrase, value in maxima.items()
            )
            advantages = " and ".join(filter(None, [", ".join(clauses), last_clause]))
            sentences.append(
                f"Against {_COMPARISON_PHRASES[str(comparison)]}, the strongest attack on it "
                f"reaches {advantages}."
            )
        if sentences:
            paragraphs.append(" ".join([f"{title} has no guarantee.", *sentences]))
    return paragraphs


def _list_attack_variants(results: Results) -> list[dict[str, Any]]:
    return [variants for cell in results.run["cells"] for variants in cell["attack_variants"]]
