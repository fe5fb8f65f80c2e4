"""A study's results and their storage format."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmia.core.errors import InputError, format_list
from fedmia.storage.migration import migrate_results
from fedmia.storage.text_columns import map_text_values

FORMAT_VERSION = 4

# A spreadsheet evaluates a string with such a prefix as a formula; a leading apostrophe escapes it.
_FORMULA_PREFIXES = tuple("=+-@\t\r'")
_TEXT_COLUMNS = (
    *("knowledge", "bound_note", "exceeds", "value", "group", "class"),
    *("label", "tied_cells", "reason", "failure", "privacy_unit", "objection"),
)
_NULLABLE_TYPES = {"model_learned": "boolean", "additional_trials": "Int64"}
_OPTIONAL_TABLES = (
    *("source", "risk", "audit", "roc", "learning", "draw"),
    *("recommendation", "tradeoff", "comparisons", "utility", "rounds", "tuning", "cost"),
    "inversion",
)
TABLES = (*_OPTIONAL_TABLES, "trials", "summary")
CSV_TABLES = (*TABLES, "distances")


def get_scores_path(directory: Path, cell: int) -> Path:
    """Return the path of the scores table of cell number `cell`."""
    return directory / "scores" / f"cell-{cell}.parquet"


def get_exposure_path(directory: Path, cell: int) -> Path:
    """Return the path of the exposure table of cell number `cell`."""
    return directory / "exposure" / f"cell-{cell}.parquet"


def get_inversion_path(directory: Path, cell: int) -> Path:
    """Return the path of the sample reconstructions of cell number `cell`."""
    return directory / "inversion" / f"cell-{cell}.png"


@dataclass(frozen=True, eq=False)
class Results:
    """The result tables and metadata of a study."""

    summary: pd.DataFrame
    """One row per cell, observer, attack and comparison."""
    trials: pd.DataFrame
    """One row per summary row and counted trial."""
    source: pd.DataFrame
    """The accuracy of the `source` attack in each cell; empty where it was not run."""
    risk: pd.DataFrame
    """Each observer's headline attack by group, client and class."""
    audit: pd.DataFrame
    """The canary audit's lower bounds on ε; empty where it was not run."""
    roc: pd.DataFrame
    """Each observer's headline attack: its mean TPR at fixed FPRs, and the mechanism's limit."""
    learning: pd.DataFrame
    """Utility by round, on a sample of records in the first ten trials."""
    draw: pd.DataFrame
    """The first trial's members by client, group and class, for the first cell of each game."""
    recommendation: pd.DataFrame
    """The recommended cell for each observer and comparison, or the reason why there is none."""
    tradeoff: pd.DataFrame
    """The basis of `recommendation`: each cell's strongest attack and its loss of utility."""
    comparisons: pd.DataFrame
    """Paired differences in advantage and utility, between cells that have the same splits."""
    utility: pd.DataFrame
    """Each cell's utility by group and by client."""
    rounds: pd.DataFrame
    """ε, advantage and utility at up to ten rounds, on a sample of records and trials."""
    tuning: pd.DataFrame
    """Each tuning candidate's values and utility; empty without `[tuning]`."""
    cost: pd.DataFrame
    """Each cell's training time and bytes sent, per federation."""
    inversion: pd.DataFrame
    """The reconstruction error of `gradient_inversion` in each cell; empty where it was not run."""
    run: dict[str, Any]
    """The contents of `run.json`."""
    folder: Path | None = None
    """The output directory, or None for a run without one."""

    @property
    def notes(self) -> list[str]:
        """The study's warnings, such as rows excluded from the data or the membership splits."""
        return list(self.run["notes"])

    @property
    def distances(self) -> pd.DataFrame:
        """Estimates of the distance between the groups of a column; empty for other groups."""
        return pd.DataFrame(self.run["distances"])

    @property
    def failures(self) -> list[str]:
        """One message per distinct failure, naming the cells that it affected."""
        cell_names_by_failure = defaultdict(list)
        for cell in self.run["cells"]:
            cell_names_by_failure[cell["failure"]].append(cell["name"])
        return [
            f"{format_list(cells, limit=2)}: {cause}"
            for cause, cells in cell_names_by_failure.items()
            if cause
        ]

    @property
    def alarms(self) -> pd.DataFrame:
        """The summary rows that exceed an applicable bound."""
        return self.summary[self.summary["alarm"].astype(bool)]

    @property
    def headlines(self) -> pd.DataFrame:
        """The summary's rows for each observer's `combined` attack, or else for its first."""
        headline_keys = {
            (cell["cell"], *pair) for cell in self.run["cells"] for pair in cell["headline"].items()
        }
        keys = self.summary[["cell", "observer", "attack"]].itertuples(index=False, name=None)
        return self.summary.loc[[key in headline_keys for key in keys]]

    @property
    def has_alarm(self) -> bool:
        """Whether a bound that applies was exceeded, or the audit refuted a claim."""
        return bool(len(self.alarms) or (len(self.audit) and self.audit["alarm"].any()))

    def scores(self, cell: int) -> pd.DataFrame:
        """Read the score of every attacked record in every counted trial.

        Args:
            cell: The cell number, as in the `cell` column of `summary`.

        Raises:
            InputError: There is no output directory, or it now holds another study.
        """
        return pd.read_parquet(get_scores_path(self._require_directory(), cell))

    def exposure(self, cell: int) -> pd.DataFrame:
        """Read each record's true and false positive counts under the headline attacks.

        Args:
            cell: The cell number, as in the `cell` column of `summary`.

        Raises:
            InputError: There is no output directory, or it now holds another study.
        """
        return pd.read_parquet(get_exposure_path(self._require_directory(), cell))

    def weights(self, cell: int, trial: int) -> dict[str, Any]:
        """Read a trial's final model from the trial cache.

        Args:
            cell: The cell number, as in the `cell` column of `summary`.
            trial: The trial number.

        Returns:
            NumPy arrays, keyed as in the model's `state_dict`.

        Raises:
            InputError: There is no output directory, or it now holds another study.
            FileNotFoundError: The cache does not contain the trial.
        """
        cache_directory = self._require_directory() / "cache" / self.run["cells"][cell]["cache"]
        with np.load(cache_directory / f"trial_{trial}.npz") as archive:
            return dict(archive)

    def _require_directory(self) -> Path:
        if self.folder is None:
            raise InputError(
                "scores, exposure and weights require an output directory, got out=None. "
                "Run the study with out set."
            )
        if not _is_subset(_read_run(self.folder), self.run):
            raise InputError(
                f"{self.folder} now holds another study. Load this one from earlier/ in it."
            )
        return self.folder

    def save(self, folder: Path) -> None:
        """Write the non-empty tables as CSV, and `run.json`, to the existing directory `folder`."""
        for name in CSV_TABLES:
            frame = getattr(self, name)
            if len(frame):
                escaped_frame = map_text_values(_escape_formula, frame)
                escaped_frame.to_csv(folder / f"{name}.csv", index=False)
        text = json.dumps(self.run, indent=2, ensure_ascii=False, allow_nan=False)
        (folder / "run.json").write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the output directory `folder`, migrating an earlier format in memory.

        Raises:
            InputError: A file is missing or malformed, or the format version is unsupported.
        """
        try:
            run = _read_run(folder)
            version = run["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"format_version must be from 1 to {FORMAT_VERSION}, got {version}"
                )
            tables = {
                name: _read_table(folder / f"{name}.csv", run["text_columns"])
                if name not in _OPTIONAL_TABLES or (folder / f"{name}.csv").exists()
                else pd.DataFrame()
                for name in TABLES
            }
            run, tables = migrate_results(run, tables)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot open {folder} as a results directory: {error}") from None
        tables = {name: convert_column_types(frame) for name, frame in tables.items()}
        return cls(**tables, run=run, folder=folder)


def convert_column_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Give the Boolean and integer columns that can be empty a nullable type."""
    types = {name: dtype for name, dtype in _NULLABLE_TYPES.items() if name in frame}
    if "tied_cells" in frame:
        types["cell"] = "Int64"
    return frame.astype(types) if types else frame


def contains_results(directory: Path) -> bool:
    """Whether `directory` contains a `run.json` of fedmia, and not of another tool."""
    try:
        return {"format_version", "scenario", "cells"} <= set(_read_run(directory))
    except (OSError, ValueError, TypeError):
        return False


def _is_subset(stored: Any, loaded: Any) -> bool:
    """Whether `loaded` equals `stored`, apart from the keys that a migration has added."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        return all(key in loaded and _is_subset(stored[key], loaded[key]) for key in stored)
    if isinstance(stored, list) and isinstance(loaded, list):
        return len(stored) == len(loaded) and all(map(_is_subset, stored, loaded))
    return bool(stored == loaded)


def _read_run(directory: Path) -> Any:
    return json.loads((directory / "run.json").read_text(encoding="utf-8"))


def _read_table(path: Path, text_columns: list[str]) -> pd.DataFrame:
    frame = pd.read_csv(
        path,
        dtype=dict.fromkeys((*text_columns, *_TEXT_COLUMNS), str),
        keep_default_na=False,
        na_values=[""],
    )
    frame = frame.fillna(dict.fromkeys(_TEXT_COLUMNS, ""))
    return map_text_values(lambda text: text.removeprefix("'"), frame)


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
