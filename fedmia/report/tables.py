"""Formats the summary as a LaTeX table and as a Markdown table."""

import html
import re

from fedmia.report import formatting
from fedmia.storage.results import Results

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "ε": r"$\varepsilon$",
    "∞": r"$\infty$",
}


def _build_table(results: Results) -> list[list[str]]:
    """Return the header followed by the rows, without the columns that are entirely empty."""
    rows = formatting.to_records(results.summary)
    swept_keys = results.run["varied_columns"]
    metric = formatting.get_role_metric(results.summary)
    columns = {
        "Game": [row["game"] for row in rows],
        "Defense": [row["defense"] for row in rows],
        "ε": [formatting.format_epsilon(row["epsilon"]) for row in rows],
        "Settings": [formatting.format_other_settings(row, swept_keys) for row in rows],
        **{
            name.capitalize(): [row[name] for row in rows]
            for name in ("observer", "attack", "knowledge")
        },
        "Against": [formatting.COMPARISON_LABELS[row["against"]] for row in rows],
        "Advantage [95%]": [formatting.format_interval(row) for row in rows],
        f"Members' {metric.label}": [
            formatting.format_number(row[f"member_{metric.name}"]) for row in rows
        ],
        "Tight bound": [formatting.format_number(row["bound_tight"]) for row in rows],
        "Applies": ["yes" if row["bound_applies"] else "no" for row in rows],
        "Shift": [formatting.format_number(row["shift"]) for row in rows],
        "Shift bound": [formatting.format_number(row["bound_shift"]) for row in rows],
        "Exceeds": [row["exceeds"] for row in rows],
    }
    non_empty_columns = ([name, *values] for name, values in columns.items() if any(values))
    return [
        [" ".join(value.split()) for value in row] for row in zip(*non_empty_columns, strict=True)
    ]


def format_markdown(results: Results) -> str:
    """Return the contents of `summary.md`."""
    header, *rows = ([*map(_escape_markdown, row)] for row in _build_table(results))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_latex(results: Results) -> str:
    """Return the contents of `summary.tex`, a `tabular` that requires the booktabs package."""
    table = _build_table(results)
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table)
    preamble = [
        "% Needs the booktabs package.",
        rf"\begin{{tabular}}{{{'l' * len(table[0])}}}",
        r"\toprule",
    ]
    return "\n".join([*preamble, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(
        r"([\\`*|$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[]))",
        r"\\\1",
        html.escape(text, quote=False),
    )


def _escape_latex(text: str) -> str:
    """Escape special characters, and typeset the sign of a negative number as a minus."""
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(str.maketrans(_LATEX_ESCAPES)))
