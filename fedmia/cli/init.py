"""`fedmia init`: summarizes a table, and writes an initial scenario for it."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from fedmia.config.overrides import apply_overrides
from fedmia.config.scenario import Scenario
from fedmia.core.errors import InputError, format_list
from fedmia.data.parsing.columns import Categories
from fedmia.data.records import Column, Records, load_records
from fedmia.data.settings import DataSettings
from fedmia.data.text import split_words
from fedmia.planning.plan import plan_study

# Each of the 4 clients needs members and held-out records.
_MIN_GROUP_SUBJECTS = 16
_MAX_LISTED_COLUMNS = 200
_MAX_INSPECTED_VALUES = 1000
_MIN_PROSE_WORDS = 5
_MIN_SITE_COUNT = 3

_TEMPLATE = """\
# Run it with: fedmia run THIS_FILE --out results
trials = 20                  # more trials narrow the intervals
# blind ignores the model: it measures the leakage of the groups alone
attacks = ["{attack}", "blind", {{ kind = "update_cosine", observer = "server" }}]

[data]
{data}

[subpopulations]
{groups}

[game]
{member_groups}
member_share = 0.5           # the other rows of a group that trains are held out

[federation]
{clients}
rounds = 20

[model]
{model}

[tuning]                     # each cell gets its own learning rate, clip, scaling and model size

[recommendation]
max_advantage = 0.05         # of the strongest attack
max_utility_loss = 0.02      # against no defense

[[defenses]]
kind = "none"

[[defenses]]
kind = "local_dp"            # or "central_dp"
{unit}epsilon = [1, 4, 8]          # one cell per value

# [sweep]
# "game.kind" = ["mixture", "iid"]   # the IID control shows the same model on exchangeable data
"""
_SUBJECT_UNIT = (
    'unit = "subject"             # record-level DP would cover one of a person\'s rows\n'
)


def write_initial_scenario(
    table_paths: list[Path], group_column: str | None, options: dict[str, Any], output_path: Path
) -> list[str]:
    """Write a scenario for `table_paths`, and verify that it can be planned.

    Args:
        table_paths: One data file, or one per site.
        group_column: The column that defines the groups. By default the file, or else k-means.
        options: Values for dotted keys of the `[data]` section.
        output_path: The scenario file to create.

    Returns:
        Lines that describe the table and the inferred settings.

    Raises:
        InputError: `output_path` exists, or the data or `options` are invalid. No file is created.
    """
    if output_path.exists():
        raise InputError(f"--out: {output_path} already exists; choose another name")
    if invalid_keys := [key for key in options if not key.startswith("data.")]:
        raise InputError(f"--set: only keys of data are accepted, got {format_list(invalid_keys)}")
    paths = [str(table_path) for table_path in table_paths]
    raw_scenario = apply_overrides(
        {"data": {"path": paths if len(paths) > 1 else paths[0]}}, options
    )
    settings = Scenario.from_dict(raw_scenario).data
    group_column = group_column or next(iter(settings.group_columns), None)
    records = load_records(settings, group_column=group_column, allow_rejected_columns=True)
    inferred_settings, inference_messages = _infer_settings(records, settings)
    if inferred_settings:
        raw_scenario = {"data": {**raw_scenario["data"], **inferred_settings}}
        settings = Scenario.from_dict(raw_scenario).data
        records = load_records(settings, group_column=group_column, allow_rejected_columns=True)
    # A scenario's paths are resolved relative to its directory.
    paths = [
        os.path.relpath(table_path.parent.resolve() / table_path.name, output_path.parent.resolve())
        for table_path in table_paths
    ]
    data = {**raw_scenario["data"], "path": paths if len(paths) > 1 else paths[0]}
    if records.rejected_columns:
        data["drop"] = [*settings.drop, *records.rejected_columns]
    is_language_model = records.task == "language_model"
    min_rows, site_count = _select_sites(records)
    text = _TEMPLATE.format(
        attack="reference_ratio" if is_language_model else "loss",
        data=_format_toml(data),
        groups=_format_subpopulations(group_column, records, min_rows),
        **_format_clients(site_count),
        model=_format_model(records),
        unit=_SUBJECT_UNIT if settings.subject else "",
    )
    output_path.write_text(text, encoding="utf-8")
    notes = records.notes
    try:
        scenario = Scenario.from_file(output_path, {"defenses": ["none"]})
        if not is_language_model:  # Planning would download a model that the user has not chosen.
            notes = plan_study(scenario, workers=1)[0].game.population.table.notes
    except InputError:
        output_path.unlink()
        raise
    return [
        *_describe_records(records, group_column),
        *inference_messages,
        *notes,
    ]


def _infer_settings(records: Records, settings: DataSettings) -> tuple[dict[str, Any], list[str]]:
    """Return the `[data]` keys that resolve what a run would reject, and a message for each."""
    inferred_settings: dict[str, Any] = {}
    messages = []
    if records.task != settings.task_name:
        inferred_settings["task"] = records.task
        messages.append(
            f"data.task is regression because '{settings.label_column}' looks like a measurement. "
            f"If its values are classes, pass --set data.task=classification."
        )
    text_names = [name for name in records.rejected_columns if _is_prose(records.features[name])]
    if text_names and not settings.text:
        if len(records.features) == len(records.rejected_columns) and len(text_names) == 1:
            inferred_settings["text"] = text_names[0]
            messages.append(f"data.text is '{text_names[0]}', which is the only possible feature.")
        else:
            messages.append(f"To train on free text, pass --set data.text={text_names[0]!r}.")
    identifier = records.repeated_identifier
    if identifier and not (settings.subject or settings.independent_rows):
        inferred_settings["subject"] = identifier.name
        messages.append(
            f"data.subject is set because {identifier.format_summary()}. If the rows are different "
            f"people, pass --set data.independent_rows=true."
        )
    for name, markers in records.sentinels.items():
        markers_by_column = inferred_settings.setdefault(
            "missing_by_column", dict(settings.missing_by_column)
        )
        markers_by_column[name] = [*markers_by_column.get(name, ()), *markers]
        messages.append(
            f"data.missing_by_column reads {format_list(markers)} in column '{name}' as missing. "
            f"If that is a real value, move it to data.not_missing."
        )
    return inferred_settings, messages


def _is_prose(column: Column) -> bool:
    if not isinstance(column, Categories):
        return False
    word_counts = [len(split_words(value)) for value in column.names[:_MAX_INSPECTED_VALUES]]
    return bool(np.median(word_counts) >= _MIN_PROSE_WORDS)


def _format_toml(section: dict[str, Any]) -> str:
    """Format the `key = value` lines of `section`, with nested dictionaries as inline tables."""
    document = tomlkit.document()
    for key, value in section.items():
        if isinstance(value, dict):
            inline_table = tomlkit.inline_table()
            inline_table.update(value)
            document[key] = inline_table
        else:
            document[key] = value
    text = tomlkit.dumps(document).rstrip("\n")
    # TOML allows unescaped C1 controls, but a terminal that displays the file executes them.
    return re.sub(r"[\x80-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _select_sites(records: Records) -> tuple[int | None, int]:
    """Return the `min_rows` that excludes the groups that are too small, and the others' count."""
    if not isinstance(records.grouping, Categories):
        return None, 0
    codes = records.grouping.codes
    subject_ids = np.arange(len(codes)) if records.subjects is None else records.subjects
    subject_counts = np.bincount(
        codes[np.unique(subject_ids, return_index=True)[1]], minlength=codes.max() + 1
    )
    row_counts = np.bincount(codes)
    max_excluded_size = int(row_counts[subject_counts < _MIN_GROUP_SUBJECTS].max(initial=0))
    site_count = int(np.count_nonzero(row_counts > max_excluded_size))
    return max_excluded_size + 1 if max_excluded_size else None, site_count


def _format_subpopulations(group_column: str | None, records: Records, min_rows: int | None) -> str:
    if not isinstance(records.grouping, Categories):
        return 'kind = "kmeans"              # or column = "hospital"'
    min_rows_line = f"\nmin_rows = {min_rows}   # smaller groups cannot fill the clients"
    return _format_toml({"column": group_column}) + (min_rows_line if min_rows else "")


def _format_clients(site_count: int) -> dict[str, str]:
    """Return the template's `member_groups` and `clients`. With enough sites, each is a client."""
    if site_count < _MIN_SITE_COUNT:
        comment = "# one group trains, sampled in each trial; a list of names fixes them"
        return {"member_groups": f"{'member_groups = 1':29}{comment}", "clients": "clients = 4"}
    assignment = f"member_groups = {site_count - max(1, site_count // 4)}"
    return {
        "member_groups": f"{assignment:29}# sampled in each trial; the other sites are outsiders",
        "clients": 'partition = "group"          # one client per site',
    }


def _format_model(records: Records) -> str:
    if records.task == "language_model":
        return 'name = "distilbert/distilgpt2"   # a Hugging Face name or a directory'
    if records.images is not None:
        return 'kind = "cnn"'
    return "# hidden = [64]              # set it to keep one architecture for all cells"


def _describe_records(records: Records, group_column: str | None) -> list[str]:
    lines = [f"Rows: {len(records.row_numbers):,}"]
    if records.targets is not None:
        lines.append(f"Label: numbers from {records.targets.min():g} to {records.targets.max():g}")
    elif records.task == "classification":
        lines.append(f"Classes: {_format_counts(records.label)}")
    if records.texts is not None:
        lines.append(f"Text: {sum(map(len, records.texts)):,} characters, as hashed words")
    if isinstance(records.grouping, Categories):
        lines.append(f"Groups in '{group_column}': {_format_counts(records.grouping)}")
    if records.subjects is not None:
        lines.append(f"Subjects: {records.subjects.max() + 1:,}")
    if records.images is not None:
        lines.append(f"Images: {' × '.join(map(str, records.images.shape[1:]))}")
    names = [
        name
        for index, name in enumerate(records.features)
        if index < _MAX_LISTED_COLUMNS or name in records.rejected_columns
    ]
    width = max(map(len, names), default=0)
    lines += [
        f"  {name:<{width}}  {_describe_column(name, records.features[name], records)}"
        for name in names
    ]
    if unlisted_count := len(records.features) - len(names):
        lines.append(f"  and {unlisted_count:,} more columns")
    return lines


def _format_counts(column: Categories) -> str:
    sizes = zip(column.names, np.bincount(column.codes), strict=True)
    return format_list(f"{name} ({size:,})" for name, size in sizes)


def _describe_column(name: str, column: Column, records: Records) -> str:
    if name in records.rejected_columns:
        reason = records.rejected_columns[name]
        return f"dropped: it {reason}. If it identifies a person, pass it as --subject"
    if isinstance(column, Categories):
        type_name = f"{len(column.names)} categories"
        missing_count = np.sum(column.codes < 0)
    else:
        type_name = "dates" if name in records.date_columns else "numbers"
        missing_count = np.isnan(column).sum()
    return f"{type_name}, {missing_count:,} missing" if missing_count else type_name
