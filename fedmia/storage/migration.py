"""Upgrades results of earlier formats in memory. The files are not modified."""

import math
from typing import Any

import pandas as pd

# Format 1 did not store these properties, so they are known only for its built-in kinds.
_FORMAT_1_ATTACK_INPUTS = {"blind": "none", "mean_loss": "training_loss"}
_FORMAT_1_OUTPUT_DEFENSES = ("top_k", "label_only", "rounding", "noisy_logits", "mem_guard")
_FORMAT_4_UTILITY_COLUMNS = (
    *("held_out_auroc", "held_out_balanced_accuracy"),
    *("baseline_accuracy", "generalization_gap"),
)


def migrate_results(
    run: dict[str, Any], tables: dict[str, pd.DataFrame]
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Return the contents of `run.json` and the tables, with the current format's additions."""
    if run["format_version"] < 2:
        run, tables = _migrate_from_format_1(run, tables)
    if run["format_version"] < 3:
        run, tables = _migrate_from_format_2(run, tables)
    if run["format_version"] < 4:
        run, tables = _migrate_from_format_3(run, tables)
    return run, tables


def _migrate_from_format_3(
    run: dict[str, Any], tables: dict[str, pd.DataFrame]
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Utility needs the models' outputs, so its columns and the tables that use it are empty."""
    interval_columns = (
        *_FORMAT_4_UTILITY_COLUMNS,
        *("held_out_accuracy", "auc", "tpr_at_1pct_fpr", "tpr_at_0_1pct_fpr"),
    )
    summary_columns = (
        *_FORMAT_4_UTILITY_COLUMNS,
        *(f"{name}_{limit}" for name in interval_columns for limit in ("low", "high")),
        *("model_learned", "attack_accuracy", "precision", "recall", "f1"),
    )
    migrated_tables = {
        name: tables[name].assign(**dict.fromkeys(columns, math.nan))
        for name, columns in (("summary", summary_columns), ("trials", _FORMAT_4_UTILITY_COLUMNS))
    }
    cells = [
        {
            **cell,
            "tuned_settings": {},
            "personal_variants": {},
            "data": {**cell["data"], "task": "classification"},
        }
        for cell in run["cells"]
    ]
    return {**run, "cells": cells}, {**tables, **migrated_tables}


def _migrate_from_format_2(
    run: dict[str, Any], tables: dict[str, pd.DataFrame]
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """The shift needs each trial's split and the distances need the data, so both are empty."""
    migrated_tables = {
        name: tables[name].assign(shift=math.nan, bound_shift=math.nan)
        for name in ("summary", "trials")
    }
    return {**run, "distances": []}, {**tables, **migrated_tables}


def _migrate_from_format_1(
    run: dict[str, Any], tables: dict[str, pd.DataFrame]
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    summary = tables["summary"]
    kinds = [name.partition("(")[0] for name in summary["attack"]]
    summary = summary.assign(
        attack_input=[_FORMAT_1_ATTACK_INPUTS.get(kind, "model") for kind in kinds]
    )
    cells = [_migrate_cell(cell, summary[summary["cell"] == cell["cell"]]) for cell in run["cells"]]
    return {**run, "cells": cells}, {**tables, "summary": summary}


def _migrate_cell(cell: dict[str, Any], summary: pd.DataFrame) -> dict[str, Any]:
    [defense_table] = cell["scenario"]["defenses"]
    kinds = [defense["kind"] for defense in (defense_table, *defense_table.get("with", ()))]
    name = "+".join(kinds)
    descriptions = {
        variant: f"with knowledge '{variant}'"
        for variant in summary["knowledge"].unique()
        if variant
    }
    variants = {"defense": name, "title": name, "descriptions": descriptions}
    return {
        **cell,
        "output_defenses": [kind for kind in kinds if kind in _FORMAT_1_OUTPUT_DEFENSES],
        "attack_variants": [variants] if descriptions else [],
    }
