"""The first screen of the report and of the terminal: the decision, in plain words."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from fedmia.core.errors import format_list
from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT
from fedmia.privacy.mechanism import UNPROTECTED_RESERVE
from fedmia.report import formatting
from fedmia.report.formatting import OBSERVER_LABELS, Row, format_interval, to_records
from fedmia.storage.results import Results

_REFERENCE_ATTACKS = ("lira", "rmia", "reference")
_USEFUL_AUROC = 0.6


class Statement(NamedTuple):
    """One item of the decision."""

    topic: str
    verdict: str
    """The answer in a few words. It may be empty."""
    details: str
    is_warning: bool = False


def list_statements(results: Results) -> list[Statement]:
    """Return the warnings, then the recommendations, the most exposed group and the omissions."""
    return [
        *_describe_useless_models(results),
        *_describe_alarm(results),
        *_describe_scope(results),
        *_describe_recommendations(results),
        *_describe_exposure(results),
        Statement("Not tested", "", " ".join(_list_omissions(results))),
    ]


def select_first_set(table: pd.DataFrame, results: Results) -> pd.DataFrame:
    """Return the rows of `table` for the set of cells that the first screen decides among."""
    if not len(results.recommendation):
        return table[:0]
    first_set = int(results.recommendation["comparison_set"].iloc[0])
    return table[table["comparison_set"] == first_set]


def get_focus_row(results: Results) -> Row | None:
    """Return a `tradeoff` row of the first recommended cell, or else of the baseline cell."""
    rows = select_first_set(results.tradeoff, results)
    if not len(rows):
        return None
    candidates = (rows[rows["recommended"]], rows[rows["cell"] == rows["baseline_cell"]], rows)
    return to_records(next(frame for frame in candidates if len(frame))[:1])[0]


def _describe_useless_models(results: Results) -> Iterator[Statement]:
    cells = results.summary.drop_duplicates("cell")
    useless_cells = cells[~cells["model_learned"].fillna(True)]
    if not len(useless_cells):
        return
    if len(useless_cells) == len(cells):
        verdict = "No model learned."
        details = "None is shown to predict held-out records better than the baseline."
    else:
        verdict = f"In {len(useless_cells)} of {len(cells)} cells the model did not learn."
        labels = dict.fromkeys(map(formatting.format_defense_settings, to_records(useless_cells)))
        # A label with settings has commas of its own.
        names = (f"({label})" if "," in label else label for label in labels)
        details = (
            f"It is not shown to predict better than the baseline under "
            f"{format_list(names, limit=3)}."
        )
    details += " Such a model can look private only for that reason, and is never recommended."
    if "held_out_auroc" in cells and (useless_cells["held_out_auroc_low"] > _USEFUL_AUROC).any():
        auroc = formatting.format_number(useless_cells["held_out_auroc"].max())
        details += (
            f" One still ranks the records (AUROC {auroc}) but predicts nearly one class, which "
            f"is common with a rare outcome or under clipping."
        )
    yield Statement("Warning", verdict, details, True)


def _describe_alarm(results: Results) -> Iterator[Statement]:
    if results.has_alarm:
        details = "No cell with that mechanism is recommended. The findings give the evidence."
        yield Statement("ALARM", "A mechanism leaks more than its ε claims.", details, True)


def _describe_scope(results: Results) -> Iterator[Statement]:
    """Name the first set's swept settings, if the study has several sets."""
    table = results.recommendation
    if not len(table) or table["comparison_set"].nunique() == 1:
        return
    first_set = select_first_set(results.tradeoff, results)
    settings = formatting.format_shared_settings(first_set, results.run["varied_columns"])
    first_labels, *other_labels = table.groupby("comparison_set", sort=False)["label"].agg(tuple)
    different_count = sum(labels != first_labels for labels in other_labels)
    details = (
        f"The decision differs in {different_count} of the study's {len(other_labels) + 1} "
        f"settings, which recommendation.csv lists."
        if different_count
        else "The decision is the same in every setting that recommendation.csv lists."
    )
    yield Statement("Scope", f"This is for {settings}.", details, different_count > 0)


def _describe_recommendations(results: Results) -> Iterator[Statement]:
    rows = select_first_set(results.recommendation, results)
    if not len(rows):
        reason = (
            "No attack of this study uses only the model."
            if len(results.cost)
            else "These results have no utility measurements. Run the study again."
        )
        yield Statement("Recommendation", "None.", reason)
        return
    # One reason for all threats, such as too few trials, is stated once.
    if rows["cell"].isna().all() and rows["reason"].nunique() == 1:
        yield Statement("Recommendation", "None.", rows["reason"].iloc[0])
        return
    for comparison in formatting.COMPARISON_LABELS:
        comparison_rows = rows[rows["against"] == comparison]
        for _, frame in comparison_rows.groupby(["cell", "reason"], sort=False, dropna=False):
            threat_rows = to_records(frame)
            observers = _join_words([OBSERVER_LABELS[row["observer"]] for row in threat_rows])
            topic = f"Against {observers}, to hide {_describe_secret(results, threat_rows[0])}"
            if pd.isna(threat_rows[0]["cell"]):
                yield Statement(topic, "No recommendation.", threat_rows[0]["reason"])
            else:
                verdict = f"Use {threat_rows[0]['label']} (cell {threat_rows[0]['cell']})."
                yield Statement(topic, verdict, _justify_recommendation(results, threat_rows))


def _describe_secret(results: Results, row: Row) -> str:
    if row["against"] == "held_out":
        return "whether a person's record was used"
    if row["game"] in formatting.SHIFTED_GAMES:
        return "the members among people from another mixture of groups"
    return f"whether a person's {_get_group_noun(results, row['comparison_set'])} took part"


def _justify_recommendation(results: Results, rows: Sequence[Row]) -> str:
    row = max(rows, key=lambda row: row["advantage"])
    weakest = max(rows, key=lambda row: row["epsilon"])
    guarantee = "no guarantee backs this"
    if weakest["epsilon"] < math.inf:
        guarantee = (
            f"differential privacy guarantees ε = {formatting.format_epsilon(weakest['epsilon'])} "
            f"and δ = {weakest['delta']:g} for replacing one {weakest['privacy_unit']}"
        )
        notes = results.summary["bound_note"][results.summary["cell"] == row["cell"]]
        if notes.str.contains(UNPROTECTED_RESERVE).any():
            guarantee += f", but {UNPROTECTED_RESERVE}"
    metric = formatting.get_metric(row["metric"])
    cost = ""
    if row["cell"] != row["baseline_cell"]:
        baseline = results.tradeoff["label"][results.tradeoff["cell"] == row["baseline_cell"]]
        cost = (
            f", a {'relative ' if metric.is_error else ''}loss of "
            f"{format_interval(row, 'utility_loss')} against {baseline.iloc[0]}"
        )
    tuned_settings = results.run["cells"][row["cell"]]["tuned_settings"]
    settings = formatting.format_settings(tuned_settings, tuned_settings)
    return (
        f"The strongest attack has an advantage of {format_interval(row)}; {guarantee}. "
        f"Its {metric.label} is {formatting.format_number(row['utility'])}{cost}. "
        f"{row['reason']}{_describe_other_observers(results, row)}"
        f"{f' Train it with {settings}.' if settings else ''}"
    )


def _describe_other_observers(results: Results, row: Row) -> str:
    tradeoff = results.tradeoff
    rows = tradeoff[(tradeoff["cell"] == row["cell"]) & (tradeoff["against"] == row["against"])]
    observers = [OBSERVER_LABELS[name] for name in rows["observer"][~rows["qualifies"]]]
    return (
        f" It is not shown to be enough against {_join_words(observers, 'or')}."
        if observers
        else ""
    )


def _describe_exposure(results: Results) -> Iterator[Statement]:
    """Name the group with the highest advantage, and say whether it is shown to be the highest."""
    focus = get_focus_row(results)
    if focus is None or not len(results.risk):
        return
    risk = results.risk
    rows = risk[(risk["cell"] == focus["cell"]) & (risk["by"] == "group") & (risk["trials"] > 1)]
    if not len(rows):
        return
    rows = rows[rows["against"] == rows["against"].min()]
    attacks = (frame for _, frame in rows.groupby(["observer", "knowledge"]))
    rows = max(attacks, key=lambda frame: frame["advantage"].mean())
    # A sampled group that trained in very few trials would lead by chance.
    min_trial_count = min(MIN_TRIALS_FOR_A_VERDICT, rows["trials"].median())
    [row] = to_records(rows[rows["trials"] >= min_trial_count].nlargest(1, "advantage"))
    other_limits = rows["advantage_high"][rows["value"] != row["value"]]
    evidence = (
        f"Under {focus['label']}, the advantage of {OBSERVER_LABELS[row['observer']]} on the "
        f"members of “{row['value']}” is {format_interval(row)}, in {row['trials']} trials."
    )
    topic = f"Most exposed {_get_group_noun(results, row['cell'])}"
    if row["advantage_low"] <= 0:
        yield Statement(topic, "None is shown to be exposed.", f"{evidence} That is the highest.")
    elif (other_limits < row["advantage_low"]).all():
        yield Statement(topic, f"“{row['value']}”.", evidence)
    else:
        caveat = "That is the highest, but it is not shown to exceed the others."
        yield Statement(topic, f"“{row['value']}”, perhaps.", f"{evidence} {caveat}")


def _list_omissions(results: Results) -> Iterator[str]:
    summary = results.summary
    model_rows = summary[summary["attack_input"] == "model"]
    tested_observers = set(model_rows["observer"])
    observers = [
        label
        for observer, label in OBSERVER_LABELS.items()
        if observer not in tested_observers and (observer != "service" or not tested_observers)
    ]
    if observers:
        yield f"Attacks by {_join_words(observers, 'or')}."
    attacks = list(dict.fromkeys(name.partition("(")[0] for name in model_rows["attack"]))
    if attacks:
        has_references = any(name.startswith(_REFERENCE_ATTACKS) for name in attacks)
        stronger = "" if has_references else "; lira and rmia are usually stronger"
        yield f"Attacks other than {format_list(attacks, limit=4)}{stronger}."
    if any(" is left out of some cells" in note for note in results.notes):
        yield "Some attacks in some cells, as the notes say."
    scenarios = (cell["scenario"] for cell in results.run["cells"])
    if any(scenario["game"].get("reserve") for scenario in scenarios):
        yield "The exposure of the reserve rows, on which some defenses train."
    if failure_count := sum(bool(cell["failure"]) for cell in results.run["cells"]):
        yield f"The {failure_count} of {len(results.run['cells'])} cells that failed."
    if len(results.tuning):
        yield "The privacy cost of tuning: a deployment that tunes on its private data must pay ε."
    elif (summary["epsilon"] < math.inf).any():
        yield "Other hyperparameters: without [tuning], DP usually looks more costly than it is."


def _get_group_noun(results: Results, cell: int) -> str:
    subpopulations = results.run["cells"][cell]["scenario"]["subpopulations"]
    is_named = subpopulations["kind"] == "column" and not (
        subpopulations["values"] or subpopulations["cuts"] or subpopulations["column"] == "file"
    )
    return str(subpopulations["column"]) if is_named else "group"


def _join_words(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
