"""Shows the progress of a study on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_LOG_LINES = 5


class ProgressBar:
    """Redraws only in `advance`, because a refresh thread could hold a lock during a fork."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task_id = progress.add_task("Reading the data and calibrating", total=None)

    def start(self, federation_count: int, description: str = "Federations") -> None:
        """Reset the bar to a total of `federation_count`."""
        self._progress.reset(self._task_id, total=federation_count, description=description)

    def advance(self, federation_count: int) -> None:
        """Add `federation_count` finished federations and redraw."""
        progress = self._progress
        [task] = progress.tasks
        previous_line_count = task.percentage * _LOG_LINES // 100
        progress.update(self._task_id, advance=federation_count, refresh=True)
        # A log file shows no live bar, so it gets one line per 1/_LOG_LINES of the total.
        is_log_file = not (
            progress.disable or progress.console.is_interactive or progress.console.is_jupyter
        )
        if is_log_file and previous_line_count < task.percentage * _LOG_LINES // 100 < _LOG_LINES:
            progress.console.print(progress.get_renderable())


@contextmanager
def open_progress_bar(*, show: bool) -> Iterator[ProgressBar]:
    """Yield a progress bar, which writes nothing unless `show` is set."""
    with Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        "left",
        console=Console(stderr=True, quiet=not show),
        auto_refresh=False,
        speed_estimate_period=3600,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not show,
    ) as progress:
        yield ProgressBar(progress)
