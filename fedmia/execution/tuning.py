"""Selects each cell's hyperparameters by successive halving, on utility alone."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fedmia.config.cells import Cell, convert_to_columns
from fedmia.config.search_space import FIRST_TUNING_TRIAL, count_federations, list_rungs
from fedmia.core.errors import InputError
from fedmia.core.fingerprint import Fingerprint
from fedmia.execution.executors.base import ExecutorFactory
from fedmia.execution.progress import ProgressBar
from fedmia.game.split import compute_held_out_weights
from fedmia.metrics.utility import list_measured_metrics
from fedmia.planning.cache_keys import compute_cell_key, fingerprint_training
from fedmia.planning.plan import CellPlan
from fedmia.planning.planner import Planner
from fedmia.simulation.trial_batch import BatchResult
from fedmia.storage.blob_cache import BlobCache, compute_blob_key

Row = dict[str, Any]


class TuningResult(NamedTuple):
    """The plan with the selected values, and the rows of the `tuning` table by cell number."""

    plan: list[CellPlan]
    rows: dict[int, list[Row]]


def require_held_out_records(plan: Sequence[CellPlan]) -> None:
    """Raise an `InputError` if a cell that is to be tuned has no records to measure utility on."""
    for game in {cell_plan.game for cell_plan in plan if cell_plan.cell.tuning_candidates}:
        if not compute_held_out_weights(game.sample_split(FIRST_TUNING_TRIAL)).any():
            raise InputError(
                "tuning: requires held-out records to measure utility on. Decrease "
                "game.member_share or game.members, or remove [tuning]."
            )


def tune_cells(
    plan: Sequence[CellPlan],
    planner: Planner,
    start_executor: ExecutorFactory,
    cache: BlobCache | None,
    progress: ProgressBar,
) -> TuningResult:
    """Search each cell's candidates separately. The candidates of all cells train as stacks.

    Args:
        plan: The untuned plans, indexed by cell number.
        planner: Plans the candidates and the tuned cells.
        start_executor: Runs the candidates of one rung.
        cache: Stores the candidates' utilities, so that a rerun trains none again.
        progress: Advanced by each trained federation.

    Raises:
        InputError: A combination of values is invalid. Raised before any training.
        ExecutorError: The executor failed.
    """
    searches = [_Search(cell_plan, cache) for cell_plan in plan if cell_plan.cell.tuning_candidates]
    progress.start(sum(search.count_pending_federations() for search in searches), "Tuning")
    for rung_index in range(max(len(search.rungs) for search in searches)):
        pending = [
            (search, index) for search in searches for index in search.list_pending(rung_index)
        ]
        if pending:
            cells = [
                replace(search.create_candidate(index, rung_index), number=number)
                for number, (search, index) in enumerate(pending)
            ]
            _train_candidates(planner.plan_cells(cells), pending, start_executor, progress)
    cells = [cell_plan.cell for cell_plan in plan]
    for search in searches:
        cells[search.cell.number] = search.create_tuned_cell()
    rows = {search.cell.number: search.create_rows() for search in searches}
    return TuningResult(planner.plan_cells(cells), rows)


def _train_candidates(
    plan: Sequence[CellPlan],
    candidates: Sequence[tuple["_Search", int]],
    start_executor: ExecutorFactory,
    progress: ProgressBar,
) -> None:
    with start_executor(plan, None) as executor:
        groups = executor.create_groups(plan)
        with closing(executor.run_groups(plan, groups)) as results:
            batches = chain.from_iterable(groups)
            for batch, result in zip(batches, chain.from_iterable(results), strict=True):
                search, index = candidates[batch.cell_number]
                search.add_result(index, batch.trials, result)
                progress.advance(len(batch.trials))


class _Search:
    """One cell's candidates, and the utility of each on the tuning trials that it has run."""

    def __init__(self, cell_plan: CellPlan, cache: BlobCache | None) -> None:
        self.cell = cell_plan.cell
        self._candidates = self.cell.tuning_candidates
        self.rungs = list_rungs(len(self._candidates))
        self._cache = cache
        self._cache_key = _compute_search_key(cell_plan)
        content = cache and cache.load(self._cache_key)
        # By candidate and trial: the held-out utility columns, or the `failure`.
        self._outcomes: list[dict[str, Row]] = (
            json.loads(content) if content else [{} for _ in self._candidates]
        )

    def count_pending_federations(self) -> int:
        """Return the number of federations that remain to be trained in all rungs."""
        return count_federations(self.rungs) - sum(map(len, self._outcomes))

    def list_pending(self, rung_index: int) -> list[int]:
        """Return the candidates that reach a rung and have not yet run its trials."""
        if rung_index >= len(self.rungs):
            return []
        rung = self.rungs[rung_index]
        return [
            index
            for index in sorted(self._rank_candidates(rung_index)[: rung.candidate_count])
            if any(str(trial) not in self._outcomes[index] for trial in rung.trials)
        ]

    def create_candidate(self, index: int, rung_index: int) -> Cell:
        """Return a cell that only trains, with the values of candidate `index`."""
        cell = self.cell.with_tuned_settings(self._candidates[index])
        scenario = cell.scenario.model_copy(update={"attacks": (), "audit": None})
        return replace(cell, scenario=scenario, tuning_trials=self.rungs[rung_index].trials)

    def add_result(self, index: int, trials: range, result: BatchResult) -> None:
        """Record one batch. A candidate that fails, as by diverging, is only ranked last."""
        if result.failure:
            self._outcomes[index] |= {str(trial): {"failure": result.failure} for trial in trials}
        for statistics in result.trial_statistics:
            utility = statistics.utility["all"]
            self._outcomes[index][str(statistics.trial)] = {
                metric.column: float(utility[metric.column][0])
                for metric in list_measured_metrics(utility)
            }
        if self._cache:
            self._cache.save(self._cache_key, json.dumps(self._outcomes).encode())

    def create_tuned_cell(self) -> Cell:
        """Return the cell with the best candidate's values."""
        best_index = self._rank_candidates(len(self.rungs))[0]
        return self.cell.with_tuned_settings(self._candidates[best_index])

    def create_rows(self) -> list[Row]:
        """Return one row per candidate, from the best to the worst."""
        rows = []
        for rank, index in enumerate(self._rank_candidates(len(self.rungs))):
            outcomes = list(self._outcomes[index].values())
            failures = [outcome["failure"] for outcome in outcomes if "failure" in outcome]
            rows.append(
                {
                    "selected": rank == 0,
                    "trials": len(outcomes),
                    "failure": next(iter(failures), ""),
                    **_average_utilities(outcomes),
                    **convert_to_columns(self._candidates[index]),
                }
            )
        return rows

    def _rank_candidates(self, rung_count: int) -> list[int]:
        """Rank after the first `rung_count` rungs. Those that reached a later rung come first."""
        ranking = list(range(len(self._candidates)))
        for rung in self.rungs[:rung_count]:
            trials = [str(trial) for trial in range(FIRST_TUNING_TRIAL, rung.trials.stop)]
            scores = {
                index: _compute_score([self._outcomes[index][trial] for trial in trials])
                for index in sorted(ranking[: rung.candidate_count])
            }
            ranking[: rung.candidate_count] = sorted(scores, key=scores.__getitem__, reverse=True)
        return ranking


def _average_utilities(outcomes: Iterable[Row]) -> dict[str, float]:
    """Average each column over the trials in which it is defined."""
    values: dict[str, list[float]] = {}
    for column, value in chain.from_iterable(outcome.items() for outcome in outcomes):
        if column != "failure" and not math.isnan(value):
            values.setdefault(column, []).append(value)
    return {column: float(np.mean(items)) for column, items in values.items()}


def _compute_score(outcomes: Sequence[Row]) -> float:
    """Average the task's first two metrics. AUROC alone could select a one-class predictor."""
    if any("failure" in outcome for outcome in outcomes):
        return -math.inf
    utilities = _average_utilities(outcomes)
    values = [metric.sign * utilities[metric.column] for metric in list_measured_metrics(utilities)]
    return float(np.mean(values[:2])) if values else -math.inf


def _compute_search_key(cell_plan: CellPlan) -> str:
    cell = cell_plan.cell
    training_key = compute_cell_key(cell_plan, fingerprint_training(cell_plan))
    # Utility is measured after the output defenses, which the training key omits.
    defense_key = Fingerprint(cell.defense.defenses).digest
    # A candidate can change a default, such as its optimizer's rate, but not an explicit value.
    sections = (cell.scenario.training, cell.scenario.model, cell.scenario.federation)
    explicit_keys = [sorted(section.model_fields_set) for section in sections]
    return compute_blob_key((training_key, defense_key, explicit_keys, cell.tuning_candidates), ())
