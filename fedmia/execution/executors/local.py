"""The stacked engine on this machine, with one process per core or several per GPU.

On CPUs it imports torch only to train, so a rerun of a finished study does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fedmia.core.errors import ExecutorError
from fedmia.core.process_pool import WORKER_DIED, get_worker_index, map_in_order
from fedmia.execution.batches import create_groups
from fedmia.execution.executors.base import GroupResults
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, BatchResult

if TYPE_CHECKING:
    from fedmia.execution.gpu_probe import Gpus
    from fedmia.execution.worker import BatchWorker


@dataclass(frozen=True)
class LocalExecutor:
    """An `Executor` that uses a local process pool."""

    worker_count: int
    gpus: Gpus | None
    """The GPUs to train on, or `None` for the CPU."""

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "stacked", "device": self.gpus.name if self.gpus else "cpu"}

    def create_groups(self, plan: Sequence[CellPlan]) -> list[BatchGroup]:
        return create_groups(plan, on_gpu=self.gpus is not None)

    def run_groups(self, plan: Sequence[CellPlan], groups: Sequence[BatchGroup]) -> GroupResults:
        from fedmia.execution.worker import BatchWorker

        gpus = self.gpus
        run_group = partial(_run_on_worker_device, BatchWorker(plan), gpus.count if gpus else 0)
        try:
            yield from map_in_order(
                run_group,
                groups,
                workers=self._count_workers(plan, len(groups)),
                force_spawn=gpus is not None and not gpus.is_forkable,
            )
        except BrokenExecutor:
            raise ExecutorError(WORKER_DIED) from None

    def _count_workers(self, plan: Sequence[CellPlan], group_count: int) -> int:
        """Return the argument of `map_in_order`, for which 1 means this process."""
        from fedmia.training.forking import can_fork_autograd

        worker_count = min(self.worker_count, group_count)
        if self.gpus and self.gpus.is_forkable:
            # Even a single group forks, or this process could not fork for a later study.
            process_count = self.gpus.count * self.gpus.max_process_count
            return min(self.worker_count, max(2, process_count))
        if self.gpus:
            # A spawned process runs the user's script again, so a single GPU trains in this one.
            return min(worker_count, self.gpus.count)
        uses_autograd = any(
            cell_plan.has_user_classes
            or cell_plan.cell.scenario.trains_with_user_code
            or cell_plan.cell.scenario.model.is_fine_tuned
            or cell_plan.cell.defense.hooks
            for cell_plan in plan
        )
        return 1 if worker_count > 1 and uses_autograd and not can_fork_autograd() else worker_count


def _run_on_worker_device(
    worker: BatchWorker, gpu_count: int, group: BatchGroup
) -> list[BatchResult]:
    import torch

    device = torch.device(f"cuda:{get_worker_index() % gpu_count}" if gpu_count else "cpu")
    return worker(group, device)
