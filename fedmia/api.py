"""The Python API: plan and run a study, load its results and rebuild its report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedmia.attacks import Attack, RoundAttack
from fedmia.config.scenario import Scenario
from fedmia.core.process_pool import count_available_cores
from fedmia.defenses import Defense
from fedmia.execution.executors.choice import ExecutorOptions
from fedmia.planning.plan import plan_study
from fedmia.storage.output_directory import open_output_directory
from fedmia.storage.plan_summary import StudyPlanSummary
from fedmia.storage.results import Results

if TYPE_CHECKING:
    from fedmia.execution.executors.base import ExecutorFactory

__all__ = [
    "Attack",
    "Defense",
    "Results",
    "RoundAttack",
    "Scenario",
    "StudyError",
    "load",
    "plan",
    "run",
    "write_report",
]


class StudyError(RuntimeError):
    """Raised by `run` if at least one cell failed.

    Attributes:
        results: The results of the other cells, which are also written to the output directory.
            `results.failures` lists the causes.
    """

    def __init__(self, results: Results) -> None:
        super().__init__("\n".join(results.failures))
        self.results = results


def run(
    scenario: Scenario,
    out: str | Path | None = None,
    *,
    workers: int | None = None,
    device: str = "auto",
    engine: str = "stacked",
    ray_address: str | None = None,
    progress: bool = False,
) -> Results:
    """Run a study: train the federations, attack them and compare the advantage with the bounds.

    Args:
        scenario: The study to run.
        out: The output directory for the result tables, the report and the trial cache. Trials
            that are cached there are not trained again. If None, nothing is written.
        workers: The number of training processes. The default is one per CPU core, and on GPUs
            there are at most four per GPU.
        device: `"cpu"`, `"cuda"`, or `"auto"` for the one that is estimated to be faster.
        engine: `"stacked"` to train many clients as batched tensors, or `"flower"` to use Flower's
            simulation runtime, which requires the `ray` extra.
        ray_address: `"HOST:PORT"` or `"auto"` to run on an existing Ray cluster, which requires the
            `ray` extra. If None, the study runs on this machine.
        progress: Whether to show the progress on stderr.

    Returns:
        The result tables of all cells.

    Raises:
        InputError: The scenario, its data or an argument is invalid. Raised before training.
        StudyError: At least one cell failed. Raised after the other cells have finished.
    """
    options = ExecutorOptions(engine, device, _resolve_worker_count(workers), ray_address)
    output_directory = None if out is None else Path(out)
    return run_with_executor(options.start, scenario, output_directory, options, progress=progress)


def run_with_executor(
    start_executor: "ExecutorFactory",
    scenario: Scenario,
    output_directory: Path | None,
    options: ExecutorOptions,
    *,
    progress: bool,
) -> Results:
    """Run a study on a caller-supplied executor. Internal: `run` and the Flower app call it.

    Args:
        start_executor: Returns a context manager for the executor. Called with the plan.
        scenario: The study to run.
        output_directory: The directory to write to, or None to write nothing.
        options: The number of processes, and where tuning runs, always on the stacked engine.
        progress: Whether to show the progress on stderr.

    Returns:
        The result tables of all cells.

    Raises:
        InputError: The scenario or its data is invalid.
        StudyError: At least one cell failed.
    """
    from fedmia.execution.study import run_study  # Slow to import.

    results = run_study(
        scenario,
        start_executor,
        output_directory,
        _write_report,
        start_tuning=replace(options, engine="stacked").start,
        workers=options.workers,
        show_progress=progress,
    )
    if results.failures:
        raise StudyError(results)
    return results


def plan(
    scenario: Scenario, *, workers: int | None = None, device: str = "auto"
) -> StudyPlanSummary:
    """Validate a study, calibrate its noise and estimate its duration from a shortened run.

    Args:
        scenario: The study to plan.
        workers: The number of training processes that the estimate assumes. The default is one per
            CPU core.
        device: `"cpu"`, `"cuda"`, or `"auto"` for the one that is estimated to be faster.

    Returns:
        A summary with `cells` (a DataFrame with one row per cell), `groups` (the group sizes of
        each population), `seconds` (the estimated duration, ignoring cached trials) and `warnings`.

    Raises:
        InputError: The scenario, its data or an argument is invalid.
        TrainingError: Training fails in the shortened run.
    """
    options = ExecutorOptions("stacked", device, _resolve_worker_count(workers), None)
    cell_plans = plan_study(scenario, options.workers)
    # These import torch, so they follow the validation.
    from fedmia.execution.preview import summarize_plan
    from fedmia.training.device import choose_device

    device_name = "cuda" if options.select_gpus(cell_plans) else "cpu"
    return summarize_plan(cell_plans, options.workers, choose_device(device_name))


def load(folder: str | Path) -> Results:
    """Load the results of an earlier run.

    Args:
        folder: The run's output directory.

    Returns:
        The stored result tables.

    Raises:
        InputError: `folder` contains no readable results, or their format version is unsupported.
    """
    return Results.load(Path(folder))


def write_report(folder: str | Path) -> Results:
    """Rebuild `report.html`, `figures/`, `summary.md` and `summary.tex` without training.

    Args:
        folder: The output directory of an earlier run.

    Returns:
        The stored results from which the report was built.

    Raises:
        InputError: `folder` contains no readable results, or another run is using it.
    """
    directory = Path(folder)
    load(directory)  # Validates first, so that a directory without results is not modified.
    with open_output_directory(directory) as output:
        results = load(directory)
        _write_report(results, directory, output.cache_directory, count_available_cores())
    return results


def _resolve_worker_count(workers: int | None) -> int:
    return count_available_cores() if workers is None else workers


def _write_report(results: Results, directory: Path, cache_directory: Path, workers: int) -> None:
    from fedmia.report import page  # Imports Jinja.

    page.write_report(results, directory, cache_directory, workers)
