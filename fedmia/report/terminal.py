"""The terminal output of `fedmia run` and `fedmia plan`."""

import math
from functools import partial

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fedmia.core.errors import escape_control_characters, format_list
from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT
from fedmia.report import formatting
from fedmia.report.decision import list_statements
from fedmia.report.findings import list_findings
from fedmia.report.formatting import Row
from fedmia.report.sanitization import sanitize_results
from fedmia.storage.plan_summary import StudyPlanSummary
from fedmia.storage.results import Results

_MAX_UNFILTERED_ROWS = 40
# User-supplied names must not be interpreted as markup.
_create_console = partial(Console, markup=False, emoji=False, highlight=False)


def print_results(results: Results, *, show_table: bool = False) -> None:
    """Print the decision and the findings to stdout, and notes and failures to stderr.

    Args:
        results: The study's results.
        show_table: Whether to also print a table of the summary's rows.
    """
    failures = results.failures
    results = sanitize_results(results)
    console = _create_console()
    error_console = _create_console(stderr=True, soft_wrap=True)
    if len(results.summary):
        for topic, verdict, details, is_warning in list_statements(results):
            style = "bold yellow" if is_warning else "bold"
            heading = f"{topic}: {verdict}".rstrip()
            console.print(Text.assemble((heading, style), f" {details}"), end="\n\n")
        console.print(formatting.describe_limits(results.recommendation), style="dim", end="\n\n")
        if show_table:
            _print_table(results, console)
        for finding in list_findings(results):
            console.print(finding, end="\n\n")
    for note in results.notes:
        error_console.print(f"note: {note}", style="yellow")
    for failure in map(escape_control_characters, failures):
        error_console.print(f"error: {failure}", style="red")
    if results.folder and len(results.summary):
        console.print(f"Report: {results.folder / 'report.html'}", soft_wrap=True)


def print_plan_summary(plan_summary: StudyPlanSummary) -> None:
    """Print the groups, a table of the cells, the estimated duration and the warnings."""
    console = _create_console(soft_wrap=True)
    rows = formatting.to_records(plan_summary.cells)
    for groups in plan_summary.groups:
        sizes = format_list(f"{name} ({size:,})" for name, size in groups.items())
        console.print(f"Groups: {escape_control_characters(sizes)}")
    swept_keys = [
        key for key in plan_summary.cells.columns if "." in key or key in ("seed", "trials")
    ]
    columns = {
        "cell": [str(row["cell"]) for row in rows],
        "game": [row["game"] for row in rows],
        "defense": [row["defense"] for row in rows],
        "ε": [formatting.format_epsilon(row["epsilon"]) for row in rows],
        "settings": [formatting.format_other_settings(row, swept_keys) for row in rows],
        "clients\n× members": [
            f"{row['clients']} × {_format_range(row['fewest_members'], row['most_members'])}"
            for row in rows
        ],
        "noise": [_format_range(row["least_noise"], row["most_noise"]) for row in rows],
        "bounds apply:\nheld out": [row["bounds_held_out"] or "no" for row in rows],
        "\noutsiders": [row["bounds_outsiders"] or "no" for row in rows],
    }
    columns = {name: values for name, values in columns.items() if any(values)}
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    for values in zip(*columns.values(), strict=True):
        table.add_row(*map(escape_control_characters, values))
    _create_console(width=max(console.width, _compute_table_width(columns))).print(table)
    if any(row["game"] in formatting.SHIFTED_GAMES for row in rows):
        console.print("These are the classical bounds. The shift bound also covers outsiders.")
    federation_count = plan_summary.cells["federations"].sum()
    duration = _format_duration(plan_summary.seconds)
    console.print(f"\n{len(rows)} cells, {federation_count:,} federations, about {duration}.")
    for warning in plan_summary.warnings:
        console.print(f"warning: {escape_control_characters(warning)}", style="yellow")


def _format_range(low: float, high: float) -> str:
    limits = (f"{limit:.4g}" if limit < 1e4 else f"{limit:.0f}" for limit in (low, high))
    return " to ".join(dict.fromkeys(limits))


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("h", 3600), ("min", 60)):
        if seconds > 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def _compute_table_width(columns: dict[str, list[str]]) -> int:
    column_lines = ("\n".join([name, *values]).splitlines() for name, values in columns.items())
    return sum(1 + max(map(cell_len, lines)) for lines in column_lines)


def _print_table(results: Results, console: Console) -> None:
    summary = results.summary
    metric = formatting.get_role_metric(summary)
    title = f"Advantage (TPR − FPR) ± its 95% interval, and the members' {metric.label}"
    if len(summary) > _MAX_UNFILTERED_ROWS:
        summary = summary[summary.index.isin(results.headlines.index) | summary["alarm"]]
        if len(summary) < len(results.summary):
            title += ".\nThe report has the other attacks"
    rows = formatting.to_records(summary)
    columns = _format_columns(rows, results.run["varied_columns"])
    columns[metric.label] = [formatting.format_number(row[f"member_{metric.name}"]) for row in rows]
    if set(summary["observer"]) == {"model"}:
        del columns["observer"]
    if summary["attack"].nunique() == 1:
        title = f"The {columns.pop('attack')[0]} attack. {title}"
    table = Table(*(Column(name, no_wrap=True) for name in columns), box=None, padding=(0, 1, 0, 0))
    table.add_column("bounds\nexceeded")
    for row, *values in zip(rows, *columns.values(), strict=True):
        color = "red" if row["alarm"] else "yellow" if row["exceeds"] else None
        table.add_row(*values, _format_verdict(row), style=color)
    # Only the verdict column wraps, so no number is truncated. A file has no width limit.
    min_width = 11 + _compute_table_width(columns)
    width = max(min_width, console.width if console.is_terminal else min_width + 40)
    console.print(f"{title}.", end="\n\n", soft_wrap=True)
    _create_console(width=width).print(table)
    console.print()


def _format_columns(rows: list[Row], swept_keys: list[str]) -> dict[str, list[str]]:
    has_shifted_game = any(row["game"] in formatting.SHIFTED_GAMES for row in rows)
    columns = {
        "game": [row["game"] for row in rows],
        "defense": [f"{row['defense']}\n {row['knowledge']}".strip() for row in rows],
        "ε": [formatting.format_epsilon(row["epsilon"]) for row in rows],
        "settings": [formatting.format_other_settings(row, swept_keys) for row in rows],
        "observer": [row["observer"] for row in rows],
        "attack": [row["attack"] for row in rows],
        "against": [formatting.COMPARISON_LABELS[row["against"]] for row in rows],
        "advantage": [_format_advantage(row) for row in rows],
        "record\npart": [formatting.format_number(row["record_part"]) for row in rows],
        "tight\nbound": [formatting.format_number(row["bound_tight"]) for row in rows],
        "shift\nbound": [
            formatting.format_number(row["bound_shift"]) if has_shifted_game else "" for row in rows
        ],
    }
    return {name: values for name, values in columns.items() if any(values)}


def _format_advantage(row: Row) -> str:
    mean = row["advantage"]
    # The interval is clipped to [-1, 1], so the half-width is the larger of the two distances.
    half_width = formatting.format_number(
        max(mean - row["advantage_low"], row["advantage_high"] - mean)
    )
    return f"{formatting.format_number(mean):>6}" + (f" ± {half_width}" if half_width else "")


def _format_verdict(row: Row) -> str:
    if row["epsilon"] == math.inf:
        return "no bound"
    if row["trials"] < MIN_TRIALS_FOR_A_VERDICT:
        return "no verdict"
    return f"{'ALARM ' if row['alarm'] else ''}{row['exceeds'] or 'none'}"
