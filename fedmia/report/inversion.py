"""Summarizes gradient inversion as a finding."""

from fedmia.report.formatting import Row, format_defense_settings, format_interval, to_records
from fedmia.storage.results import Results


def describe_inversion(results: Results) -> list[str]:
    """Return one paragraph with the lowest and the highest relative error, or none."""
    if results.inversion.empty:
        return []
    rows = to_records(
        results.inversion.dropna(subset="relative_error").sort_values("relative_error")
    )
    if not rows:
        return ["Gradient inversion has no result: the server received no non-zero update."]
    extremes = " to ".join(map(_describe_row, rows[:1] + rows[1:][-1:]))
    return [
        f"The server's gradient inversion has a relative error {'from' if rows[1:] else 'of'} "
        f"{extremes}. 0 is an exact copy of a client's records, and 1 is no better than the mean "
        f"record; inversion.csv has every cell."
    ]


def _describe_row(row: Row) -> str:
    return (
        f"{format_interval(row, 'relative_error')} in cell {row['cell']} "
        f"({format_defense_settings(row)}, round {row['round']})"
    )
