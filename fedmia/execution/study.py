"""Runs the steps of a study, from its scenario to its report."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

from fedmia.config.cells import expand_cells
from fedmia.config.scenario import Scenario
from fedmia.evaluation.cell_evaluator import CellEvaluator
from fedmia.evaluation.provenance import describe_run
from fedmia.evaluation.study_tables import compute_results
from fedmia.execution.batches import interleave_games, separate_cache_keys
from fedmia.execution.calibration_cache import CalibrationCache
from fedmia.execution.device_cache import DeviceCache
from fedmia.execution.executors.base import Executor, ExecutorFactory
from fedmia.execution.input_cache import InputCache
from fedmia.execution.progress import ProgressBar, open_progress_bar
from fedmia.execution.scoring_pool import ScoringPool
from fedmia.execution.study_cache import StudyCache
from fedmia.execution.tuning import Row, require_held_out_records, tune_cells
from fedmia.planning.cache_keys import (
    add_executor_to_key,
    compute_cell_key,
    fingerprint_training,
    list_cache_warnings,
)
from fedmia.planning.plan import CellPlan
from fedmia.planning.planner import Planner
from fedmia.simulation.trial_batch import BatchGroup
from fedmia.storage.blob_cache import BlobCache
from fedmia.storage.output_directory import OutputDirectory, open_output_directory
from fedmia.storage.results import Results

ReportWriter = Callable[[Results, Path, Path, int], None]


def run_study(
    scenario: Scenario,
    start_executor: ExecutorFactory,
    output_path: Path | None,
    write_report: ReportWriter,
    *,
    start_tuning: ExecutorFactory,
    workers: int,
    show_progress: bool,
) -> Results:
    """Run the steps of a study in order. A cell that fails is recorded, and the others continue.

    Args:
        scenario: The study, including its sweep.
        start_executor: Called once planning has succeeded.
        output_path: The output directory, or `None` to write no files.
        write_report: Called with the results, the directory to write to, the cache directory and
            a worker count.
        start_tuning: Called for each step of tuning, which only needs trained models.
        workers: The number of processes for calibration, scoring and the report.
        show_progress: Whether to show a progress bar.

    Returns:
        The tables of the finished cells, with the failures of the others.

    Raises:
        InputError: Before any training, with every error in the scenario and its data.
    """
    with open_progress_bar(show=show_progress) as progress, ExitStack() as resources:
        # Data and game: tables, each trial's members, and the mechanisms calibrated to them.
        calibrations = CalibrationCache(output_path)
        inputs = InputCache(output_path) if output_path else None
        planner = Planner(workers, calibrations, inputs)
        plan = planner.plan_cells(expand_cells(scenario))
        require_held_out_records(plan)

        @cache
        def open_output() -> OutputDirectory | None:
            if output_path is None:
                return None
            return resources.enter_context(open_output_directory(output_path))

        # Tuning: each cell's hyperparameters, from splits of their own.
        tuning_rows: dict[int, list[Row]] = {}
        if any(cell_plan.cell.tuning_candidates for cell_plan in plan):
            output = open_output()
            tuning_cache = BlobCache(output.cache_directory / "tuning") if output else None
            plan, tuning_rows = tune_cells(plan, planner, start_tuning, tuning_cache, progress)
        cell_keys, cache_warnings = _compute_cell_keys(plan)
        devices = DeviceCache(output_path, cell_keys) if output_path else None
        cached_device = devices.load() if devices else None
        executor = resources.enter_context(start_executor(plan, cached_device))
        output = open_output()
        description = executor.description
        groups = executor.create_groups(plan)
        cache_keys = [
            add_executor_to_key(key, description["engine"], description["device"])
            for key in cell_keys
        ]
        cache_keys = separate_cache_keys(cache_keys, groups)
        study_cache = StudyCache(output, plan, cache_keys) if output else None
        calibrations.save()
        if inputs:
            inputs.save()
        if devices:
            devices.save(description["device"])
        # Federation and attacks: trained batches become scores and metrics, in trial order.
        scoring = ScoringPool(plan, workers, progress.advance)
        interrupt = _run_cells(plan, groups, executor, study_cache, scoring, progress)
        # Metrics: estimates, bounds, verdicts and recommendations.
        notes = cache_warnings if output else []
        metadata = describe_run(scenario, plan, scoring.failures, description, cache_keys, notes)
        results = compute_results(plan, scoring.tables, tuning_rows, metadata, output_path)
        # Report. A run with no finished cell replaces nothing.
        if output and study_cache and scoring.tables:
            study_cache.discard_records(scoring.failures)
            _publish_results(results, output, write_report, 1 if interrupt else workers)
            study_cache.prune_cells()
    if interrupt:
        raise interrupt
    return results


def _compute_cell_keys(plan: Sequence[CellPlan]) -> tuple[list[str], list[str]]:
    """Return the key of each cell's training, and the reasons why any cannot be reused."""
    cache_keys: list[str] = []
    cache_warnings: list[str] = []
    for cell_plan in plan:
        fingerprint = fingerprint_training(cell_plan)
        cache_keys.append(compute_cell_key(cell_plan, fingerprint))
        cache_warnings += list_cache_warnings(cell_plan, fingerprint)
    return cache_keys, cache_warnings


def _run_cells(
    plan: Sequence[CellPlan],
    all_groups: Sequence[BatchGroup],
    executor: Executor,
    cache: StudyCache | None,
    scoring: ScoringPool,
    progress: ProgressBar,
) -> KeyboardInterrupt | None:
    """Load the cached cells into `scoring`, and train and score the others."""
    if cache:
        scoring.tables |= cache.load_cells()
    if len(scoring.tables) == len(plan):
        return None
    groups: list[BatchGroup] = []
    for group in all_groups:
        if batches := [batch for batch in group if batch.cell_number not in scoring.tables]:
            groups.append(cache.attach_caches(batches) if cache else batches)
    groups = interleave_games(groups, plan)
    progress.start(sum(len(batch.trials) for group in groups for batch in group))
    evaluator = CellEvaluator(
        plan, cache.record_directory if cache else None, cache.cell_caches if cache else {}
    )
    with closing(executor.run_groups(plan, groups)) as results:
        return scoring.score_groups(evaluator, groups, results)


def _publish_results(
    results: Results, output: OutputDirectory, write_report: ReportWriter, workers: int
) -> None:
    results.save(output.staging_directory)
    try:
        write_report(results, output.staging_directory, output.cache_directory, workers)
    finally:  # The report can be rebuilt from the tables.
        output.publish()
