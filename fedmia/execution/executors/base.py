"""The interface of an executor."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, BatchResult

GroupResults = Generator[list[BatchResult], None, None]


class Executor(Protocol):
    """Divides cells into batches and runs them."""

    @property
    def description(self) -> dict[str, str]:
        """The `engine` and `device` entries of `run.json`."""

    def create_groups(self, plan: Sequence[CellPlan]) -> list[BatchGroup]:
        """Divide the trials and audit runs into groups of a size that suits this executor."""

    def run_groups(self, plan: Sequence[CellPlan], groups: Sequence[BatchGroup]) -> GroupResults:
        """Yield the results of each group's batches, in order. Closing it stops the work.

        Args:
            plan: The plans, indexed by cell number.
            groups: The groups to run.

        Raises:
            ExecutorError: If the remaining batches cannot be run.
        """


ExecutorFactory = Callable[[Sequence[CellPlan], str | None], AbstractContextManager[Executor]]
"""Takes the plan, and the device type of its cached trials if there are any."""
