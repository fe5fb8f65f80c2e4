"""Scores a study's batches as they arrive, with each cell in one of several processes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, closing
from itertools import chain

from fedmia.core.errors import ExecutorError
from fedmia.core.process_pool import WORKER_DIED, open_process_pool
from fedmia.evaluation.cell_evaluator import CellEvaluator, CellTables, ScoringOutcome, ScoringTask
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, BatchResult, TrialBatch

_MAX_QUEUED_BYTES = 128 * 2**20
# After an interrupt, a cell that is trained and nearly scored may still finish.
_INTERRUPT_TIMEOUT_SECONDS = 1

type _OutcomeFuture = Future[ScoringOutcome | None]


class ScoringPool:
    """Collects the tables and the failures of cells.

    A cell's thresholds and attacks learn from its earlier trials, so one process scores it.

    Args:
        plan: The plans, indexed by cell number.
        worker_count: The maximum number of scoring processes. With 1, this process scores.
        advance_progress: Called with the trial count of each scored batch.

    Attributes:
        tables: The tables of each finished cell, by cell number.
        failures: The error message of each failed cell, by cell number.
    """

    def __init__(
        self, plan: Sequence[CellPlan], worker_count: int, advance_progress: Callable[[int], None]
    ) -> None:
        self._plan = plan
        self._worker_count = worker_count
        self._advance_progress = advance_progress
        self._queued: dict[_OutcomeFuture, tuple[TrialBatch, int]] = {}
        self.tables: dict[int, CellTables] = {}
        self.failures: dict[int, str] = {}

    def score_groups(
        self,
        evaluator: CellEvaluator,
        groups: Sequence[BatchGroup],
        results: Iterator[list[BatchResult]],
    ) -> KeyboardInterrupt | None:
        """Score the results of `groups`, and record an error message for each unfinished cell.

        Returns:
            The interrupt that stopped the run, for the caller to raise once it has published.
        """
        batches = list(chain.from_iterable(groups))
        remaining_counts = Counter(batch.cell_number for batch in batches)
        try:
            with closing(evaluator), ExitStack() as pools:
                cell_numbers = list(remaining_counts) if len(batches) > 1 else []
                submitters = self._start_processes(evaluator, cell_numbers, pools)
                try:
                    for batch, result in zip(batches, chain.from_iterable(results), strict=True):
                        number = batch.cell_number
                        remaining_counts[number] -= 1
                        task = ScoringTask(number, result, is_last=not remaining_counts[number])
                        if number in submitters:
                            self._queued[submitters[number](task)] = batch, _count_bytes(result)
                        else:
                            self._record_outcome(batch, evaluator(task))
                        self._collect_outcomes(_MAX_QUEUED_BYTES)
                except ExecutorError as error:
                    self._collect_outcomes(-1)
                    self._fail_unfinished_cells(str(error))
                except KeyboardInterrupt:
                    wait(self._queued, _INTERRUPT_TIMEOUT_SECONDS)
                    raise
                self._collect_outcomes(-1)
        except BrokenExecutor:
            self._fail_unfinished_cells(WORKER_DIED)
        except KeyboardInterrupt as interrupt:
            self._fail_unfinished_cells("the run was stopped")
            return interrupt
        return None

    def _start_processes(
        self, evaluator: CellEvaluator, cell_numbers: list[int], pools: ExitStack
    ) -> dict[int, Callable[[ScoringTask], _OutcomeFuture]]:
        """Return the function that queues a task, for each cell that another process scores."""
        if self._worker_count == 1:
            return {}
        # A user's `decide` may have side effects that the user's script reads.
        cells_by_game = defaultdict(list)
        for number in cell_numbers:
            if not self._plan[number].has_user_classes:
                cells_by_game[self._plan[number].game].append(number)
        cell_count = sum(map(len, cells_by_game.values()))
        process_count = min(self._worker_count, cell_count)
        processes = [
            pools.enter_context(open_process_pool(evaluator, 1)) for _ in range(process_count)
        ]
        # A game's cells share attack state, such as `blind`'s trees, so they use few processes.
        submitters = {}
        assigned_count = 0
        for numbers in cells_by_game.values():
            start = assigned_count * process_count // cell_count
            assigned_count += len(numbers)
            count = max(1, assigned_count * process_count // cell_count - start)
            for index, number in enumerate(numbers):
                submitters[number] = processes[start + index % count]
                if index < count:  # This overlaps the import of torch. Scoring repeats any error.
                    submitters[number](ScoringTask(number))
        return submitters

    def _collect_outcomes(self, max_queued_bytes: int) -> None:
        """Record the finished tasks, and wait while the others exceed `max_queued_bytes`."""
        while True:
            for future in [future for future in self._queued if future.done()]:
                self._record_outcome(self._queued.pop(future)[0], future.result())
            queued_bytes = sum(byte_count for _, byte_count in self._queued.values())
            if not self._queued or queued_bytes <= max_queued_bytes:
                return
            wait(self._queued, return_when=FIRST_COMPLETED)

    def _record_outcome(self, batch: TrialBatch, outcome: ScoringOutcome | None) -> None:
        if outcome and outcome.tables:
            self.tables[batch.cell_number] = CellTables.deserialize(outcome.tables)
        elif outcome and outcome.failure:
            self.failures[batch.cell_number] = outcome.failure
        self._advance_progress(len(batch.trials))

    def _fail_unfinished_cells(self, reason: str) -> None:
        for future, (batch, _) in self._queued.items():
            if future.done() and not future.cancelled() and not future.exception():
                self._record_outcome(batch, future.result())
        self._queued.clear()
        for cell_number in range(len(self._plan)):
            if cell_number not in self.tables:
                self.failures.setdefault(cell_number, reason)


def _count_bytes(result: BatchResult) -> int:
    trials = result.trial_statistics
    return sum(array.nbytes for trial in trials for array in trial.attack_statistics)
