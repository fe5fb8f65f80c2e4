"""Selects each observer's strongest attack."""

import pandas as pd

from fedmia.privacy.observers import get_included_observers
from fedmia.report.formatting import OBSERVER_LABELS, get_role_metric


def strongest_attacks(summary: pd.DataFrame) -> pd.DataFrame:
    """Select the attack with the highest advantage that is available to each observer.

    An observer can also run the attacks of the observers whose view it includes, and every observer
    can query the service. Only attacks with `attack_input == "model"` are considered, which
    excludes those that do not use the model and those that require the training loss.

    Args:
        summary: `Results.summary`, or a subset of its rows.

    Returns:
        One row of `summary` for each `observer`, `cell`, `knowledge` and `against`. `observer` is
        set to the observer for whom the row was selected.

    Raises:
        KeyError: `summary` lacks a column of `Results.summary` that the selection requires.
    """
    eligible_rows = summary[summary["attack_input"] == "model"]
    observers = eligible_rows["observer"]
    observer_frames = [
        eligible_rows[observers.isin(("service", *get_included_observers(observer)))].assign(
            observer=observer
        )
        for observer in OBSERVER_LABELS
        if observer in set(observers)
    ]
    rows = pd.concat(observer_frames or [eligible_rows], ignore_index=True)
    groups = rows.groupby(["observer", "cell", "knowledge", "against"], sort=False)
    return rows.loc[groups["advantage"].idxmax()]


def add_accuracy_column(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with `accuracy`: `held_out_accuracy`, or `outsider_accuracy` if it is missing.

    Held-out records have the clients' distribution, so they measure a defense's cost to clients.
    For a task without accuracy, the column has that task's error.
    """
    name = get_role_metric(rows).name
    return rows.assign(accuracy=rows[f"held_out_{name}"].fillna(rows[f"outsider_{name}"]))
