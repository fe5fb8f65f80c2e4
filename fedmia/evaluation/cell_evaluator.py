"""Turns the batches of one cell into its rows of the result tables and its record files."""

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

from fedmia.core.errors import TrainingError
from fedmia.evaluation.figure_tables import create_roc_rows, create_split_rows
from fedmia.evaluation.inversion import InversionEvaluator
from fedmia.evaluation.record_writer import RecordWriter
from fedmia.evaluation.round_table import create_learning_rows, create_round_rows
from fedmia.evaluation.scoring import CellScorer, Row
from fedmia.game.game import Game
from fedmia.metrics.audit import CanaryGuessCounts
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import AuditRun, BatchResult
from fedmia.storage.cell_cache import CellCache


@dataclass(frozen=True)
class CellTables:
    """A finished cell's rows, without the columns that identify the cell."""

    trial_rows: list[Row]
    detail_rows: dict[str, list[Row]]
    """The rows of the tables that do not depend on other cells, by table name."""
    utility_columns: Row
    """The summary's columns that are equal for all attacks."""
    audit_runs: list[AuditRun]

    def serialize(self) -> bytes:
        """Return JSON for `deserialize`."""
        runs = list(map(astuple, self.audit_runs))
        content = [self.trial_rows, self.detail_rows, self.utility_columns, runs]
        return json.dumps(content, default=lambda scalar: scalar.item()).encode()

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        """Invert `serialize`, with Python's scalars in place of NumPy's."""
        trial_rows, detail_rows, utility_columns, runs = json.loads(content)
        audit_runs = [
            AuditRun(kind, stage, CanaryGuessCounts(*counts)) for kind, stage, counts in runs
        ]
        return cls(trial_rows, detail_rows, utility_columns, audit_runs)


@dataclass(frozen=True)
class ScoringTask:
    """The next batch of a cell."""

    cell_number: int
    result: BatchResult | None = None
    """`None` before any training, to start on the built-in attacks that need no model."""
    is_last: bool = False


@dataclass(frozen=True)
class ScoringOutcome:
    """The end of a cell: its serialized `CellTables`, or the error message."""

    tables: bytes | None = None
    failure: str | None = None


class CellEvaluator:
    """Scores the batches of any number of cells. Each cell's batches must arrive in order.

    Args:
        plan: The plans, indexed by cell number.
        record_directory: The directory for per-record scores, or `None` to discard them.
        caches: The cache of each cell whose tables can be reused, by cell number.
    """

    def __init__(
        self,
        plan: Sequence[CellPlan],
        record_directory: Path | None,
        caches: Mapping[int, CellCache],
    ) -> None:
        self._plan = plan
        self._record_directory = record_directory
        self._caches = caches
        self._shared_states: dict[Game, dict[Hashable, Any]] = defaultdict(dict)
        self._open_cells: dict[int, _OpenCell] = {}
        self._failed_cells: set[int] = set()

    def __call__(self, task: ScoringTask) -> ScoringOutcome | None:
        """Score one batch. Return `None` unless that finishes or fails its cell."""
        number = task.cell_number
        if number in self._failed_cells:
            return None
        cell_plan = self._plan[number]
        shared_state = self._shared_states[cell_plan.game]
        if task.result is None:
            CellScorer(cell_plan, shared_state).fit_model_free_attacks(cell_plan.cell.trials)
            return None
        if number not in self._open_cells:
            self._open_cells[number] = _OpenCell(cell_plan, shared_state, self._record_directory)
        try:
            self._open_cells[number].add_batch(task.result)
        except TrainingError as error:
            self._failed_cells.add(number)
            self._open_cells.pop(number).discard()
            return ScoringOutcome(failure=str(error))
        if not task.is_last:
            return None
        content = self._open_cells[number].finish().serialize()
        del self._open_cells[number]
        if number in self._caches:
            self._caches[number].save(content)
        return ScoringOutcome(tables=content)

    def close(self) -> None:
        """Close and delete the record files of the unfinished cells."""
        while self._open_cells:
            self._open_cells.popitem()[1].discard()


class _OpenCell:
    def __init__(
        self, cell_plan: CellPlan, shared_state: dict[Hashable, Any], record_directory: Path | None
    ) -> None:
        self._cell_plan = cell_plan
        self._scorer = CellScorer(cell_plan, shared_state)
        self._writer = RecordWriter(record_directory, cell_plan) if record_directory else None
        self._record_directory = record_directory
        self._inversions = InversionEvaluator(cell_plan)
        self._audit_runs: list[AuditRun] = []

    def add_batch(self, result: BatchResult) -> None:
        if result.failure:
            raise TrainingError(result.failure)
        for statistics in result.trial_statistics:
            scores = self._scorer.score_trial(statistics)
            self._inversions.add_trial(statistics.trial, statistics.inversions)
            if self._writer:
                self._writer.write_scores(statistics, scores)
        self._audit_runs += result.audit_runs

    def finish(self) -> CellTables:
        cell_plan = self._cell_plan
        scorer = self._scorer
        risks = scorer.risks
        learning_rows = create_learning_rows(cell_plan, scorer.checkpoints)
        detail_rows = {
            "risk": [
                {**instance.key_columns, **row}
                for instance, risk in risks.items()
                for row in risk.create_breakdown_rows()
            ],
            "roc": [
                row
                for instance, risk in risks.items()
                for comparison, tprs in risk.compute_mean_tprs().items()
                for row in create_roc_rows(cell_plan, instance, comparison, tprs)
            ],
            "learning": learning_rows,
            "rounds": list(create_round_rows(cell_plan, scorer.checkpoints, learning_rows)),
            "utility": list(scorer.utility.create_stratum_rows()),
            "cost": [_create_cost_row(cell_plan, scorer.training_seconds)],
            "inversion": self._inversions.create_rows(),
            "draw": create_split_rows(cell_plan),
        }
        if self._writer:
            self._writer.write_exposure(risks)
            self._writer.close(keep_file=True)
        if self._record_directory:
            self._inversions.write_samples(self._record_directory)
        utility_columns = scorer.utility.create_summary_columns()
        return CellTables(scorer.trial_rows, detail_rows, utility_columns, self._audit_runs)

    def discard(self) -> None:
        if self._writer:
            self._writer.close(keep_file=False)


def _create_cost_row(cell_plan: CellPlan, training_seconds: Sequence[float]) -> Row:
    """Return the cost of one federation. The median omits a process's one-time setup."""
    federation = cell_plan.cell.scenario.federation
    return {
        "training_seconds": median(training_seconds),
        "bytes_sent": cell_plan.update_bytes * federation.round_size * federation.rounds,
        "bytes_per_update": cell_plan.update_bytes,
    }
