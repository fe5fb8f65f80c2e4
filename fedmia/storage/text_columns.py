"""Transforms the text in a result table, once per distinct string."""

from collections.abc import Callable

import pandas as pd


def map_text_values(function: Callable[[str], str], frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `frame` in which each string value is replaced by `function(value)`."""
    changed_columns = {}
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        replacements = {
            value: replacement
            for value in column.unique()
            if isinstance(value, str) and (replacement := function(value)) != value
        }
        if replacements:
            changed_columns[str(name)] = column.mask(
                column.isin(replacements), column.map(replacements)
            )
    return frame.assign(**changed_columns)
