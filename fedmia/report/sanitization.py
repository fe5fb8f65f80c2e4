"""Escapes control characters and removes absolute paths from results before they are displayed."""

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fedmia.core.errors import escape_control_characters
from fedmia.core.settings import map_strings
from fedmia.storage.results import TABLES, Results
from fedmia.storage.text_columns import map_text_values

_DIRECTORY_IN_TEXT = re.compile(r"""(?<=['"])/[^'"\n]*/|(?<![\w/:.<])/\S*/""")


def sanitize_results(results: Results) -> Results:
    """Return a copy for the terminal and the report. The stored tables keep the original text."""
    tables: dict[str, Any] = {
        name: map_text_values(escape_control_characters, getattr(results, name)) for name in TABLES
    }
    scenario = map_strings(_remove_directory, results.run["scenario"])
    run = map_strings(escape_control_characters, {**results.run, "scenario": scenario})
    for cell in run["cells"]:
        cell["failure"] = cell["failure"] and _DIRECTORY_IN_TEXT.sub("", cell["failure"])
    return replace(results, run=run, **tables)


def _remove_directory(text: str) -> str:
    return PurePath(text).name if PurePath(text).is_absolute() else text
