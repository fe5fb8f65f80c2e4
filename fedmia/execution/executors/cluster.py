"""The stacked engine on an existing Ray cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import ray
import torch
from ray.exceptions import RayError

from fedmia.core.errors import ExecutorError, InputError
from fedmia.core.process_pool import prefetch_in_order
from fedmia.execution.batches import create_groups
from fedmia.execution.executors.base import GroupResults
from fedmia.execution.worker import BatchWorker, CachedTrials
from fedmia.federation.offline import RAY_TOKEN_ADVICE
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, BatchResult, read_cache, write_cache

_MAX_RETRIES = 5
# Results are consumed in order, so tasks must be queued well past a slow batch.
_QUEUED_TASKS_PER_SLOT = 4


@dataclass(frozen=True)
class ClusterExecutor:
    """An `Executor` that runs each group of batches as a Ray task."""

    slot_count: int
    """The number of tasks that the cluster runs concurrently."""
    gpu_count: int

    @property
    def description(self) -> dict[str, str]:
        return {
            "engine": "stacked",
            "device": "cuda" if self.gpu_count else "cpu",
            "cluster": "Ray",
        }

    def create_groups(self, plan: Sequence[CellPlan]) -> list[BatchGroup]:
        return create_groups(plan, on_gpu=self.gpu_count > 0)

    def run_groups(self, plan: Sequence[CellPlan], groups: Sequence[BatchGroup]) -> GroupResults:
        # Ray does not resolve a reference inside a list, so each process can fetch it once.
        worker_references = [ray.put(BatchWorker(plan))]
        device = self.description["device"]
        # With no `max_calls`, Ray would start a new process for every batch on a GPU.
        options = {"num_gpus": min(self.gpu_count, 1), "max_retries": _MAX_RETRIES, "max_calls": 0}
        task = cast(Any, ray).remote(num_cpus=1, **options)(_run_group)
        submitted_tasks = (
            task.remote(worker_references, group, device, read_cache(group)) for group in groups
        )
        try:
            # The workers may not share this machine's disk, so this process writes the cache.
            pending_tasks = prefetch_in_order(
                submitted_tasks, _QUEUED_TASKS_PER_SLOT * self.slot_count
            )
            for group, reference in zip(groups, pending_tasks, strict=True):
                yield write_cache(group, cast(list[BatchResult], ray.get(reference)))
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ExecutorError(
                f"the Ray cluster failed: {type(error).__name__}: {cause}"
            ) from None


@contextmanager
def open_cluster_executor(
    address: str, device: str, prefers_gpu: Callable[[int, int], bool]
) -> Iterator[ClusterExecutor]:
    """Connect to the Ray cluster at `address`. An existing connection is used, and left open.

    For the device "auto", `prefers_gpu` decides from the cluster's numbers of CPUs and GPUs.

    Raises:
        InputError: If the connection fails, or the cluster has no resource for `device`.
    """
    was_connected = ray.is_initialized()
    try:
        if not was_connected:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"ray-address: cannot join {address}: {error}",
            f"ray-address: the cluster may require authentication. {RAY_TOKEN_ADVICE}",
        ) from None
    try:
        resources = cast(Any, ray).cluster_resources()
        cpu_count = int(resources.get("CPU", 0))
        gpu_count = 0 if device == "cpu" else int(resources.get("GPU", 0))
        if device == "cuda" and not gpu_count:
            raise InputError(f"ray-address: the cluster at {address} has no GPU")
        if not cpu_count:
            raise InputError(f"ray-address: the cluster at {address} has no CPU")
        if device == "auto" and gpu_count and not prefers_gpu(cpu_count, gpu_count):
            gpu_count = 0
        yield ClusterExecutor(gpu_count or cpu_count, gpu_count)
    finally:
        if not was_connected:
            ray.shutdown()


def _run_group(
    worker_references: list[Any], group: BatchGroup, device: str, cached_trials: CachedTrials
) -> list[BatchResult]:
    return _fetch_worker(worker_references[0]).run_group(group, torch.device(device), cached_trials)


@lru_cache(maxsize=1)
def _fetch_worker(reference: Any) -> BatchWorker:
    """Deserialize the plan and its data once per process. Ray sends them once per node."""
    return cast(BatchWorker, ray.get(reference))
