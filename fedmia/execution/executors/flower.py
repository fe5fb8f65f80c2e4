"""The Flower engine: one run of the Flower app serves a whole study.

A Flower run has no return value, so the executor and the `ServerApp` exchange pickle files in the
runtime's private directory.
"""

import os
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch
from ray import cloudpickle

from fedmia.core.errors import ClientError, ExecutorError, InputError
from fedmia.execution.batches import create_groups
from fedmia.execution.executors.base import GroupResults
from fedmia.execution.worker import BatchWorker
from fedmia.federation.flower.grid import Grid, GridTransport
from fedmia.federation.flower.runtime import Runtime, open_flower_runtime
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, BatchResult
from fedmia.training.device import get_device_name

_APP_MODULE = "fedmia.flower_app"
# The runtime takes about 0.1 s to relay a round's messages, so several trials share each round.
_MAX_NODES = 64
_STATUS_CHECK_SECONDS = 8


@dataclass(frozen=True)
class GridExecutor:
    """An `Executor` that runs inside the `ServerApp`, on the nodes of its run."""

    grid: Grid
    node_count: int
    device: torch.device

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "flower", "device": get_device_name(self.device)}

    def create_groups(self, plan: Sequence[CellPlan]) -> list[BatchGroup]:
        client_count = max(cell_plan.game.partition.clients for cell_plan in plan)
        if client_count > self.node_count:
            raise InputError(
                f"federation.clients: the run has only {self.node_count} nodes; start it with "
                f"--federation-config num-supernodes={client_count}"
            )
        return create_groups(plan, max_clients=self.node_count)

    def run_groups(self, plan: Sequence[CellPlan], groups: Sequence[BatchGroup]) -> GroupResults:
        worker = BatchWorker(plan, partial(GridTransport, self.grid))
        try:
            yield from (worker(group, self.device) for group in groups)
        except ClientError as error:
            # The client's process may have exited, and Flower would not replace it.
            raise ExecutorError(str(error)) from None


@dataclass(frozen=True)
class FlowerExecutor:
    """An `Executor` that starts Flower's runtime and submits the study as one run."""

    worker_count: int
    device: torch.device
    ray_address: str | None

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "flower", "device": get_device_name(self.device)}

    def create_groups(self, plan: Sequence[CellPlan]) -> list[BatchGroup]:
        return create_groups(plan, max_clients=_MAX_NODES)

    def run_groups(self, plan: Sequence[CellPlan], groups: Sequence[BatchGroup]) -> GroupResults:
        node_count = max(
            sum(len(batch.trials) for batch in group)
            * plan[group[0].cell_number].game.partition.clients
            for group in groups
        )
        with open_flower_runtime(self.ray_address) as runtime:
            # cloudpickle serializes the classes of `__main__` by value, such as a script's attacks.
            job = cloudpickle.dumps((plan, groups, node_count, self.device))  # type: ignore[no-untyped-call]
            (runtime.directory / "job").write_bytes(job)
            runtime.submit(
                _APP_MODULE, {"job": str(runtime.directory)}, self._compute_resources(node_count)
            )
            for group_index in range(len(groups)):
                yield _wait_for_result(runtime, group_index)

    def _compute_resources(self, node_count: int) -> dict[str, float]:
        worker_count = min(self.worker_count, node_count)
        gpu_count = torch.cuda.device_count() if self.device.type == "cuda" else 0
        gpus_per_worker = 1 / -(-worker_count // gpu_count) if gpu_count else 0.0
        resources = {
            "num-supernodes": node_count,
            "client-resources-num-cpus": 1,
            "client-resources-num-gpus": int(gpus_per_worker * 1000) / 1000,
        }
        return resources if self.ray_address else {**resources, "init-args-num-cpus": worker_count}


def serve_job(grid: Grid, job_directory: Path) -> None:
    """Run the job in `job_directory` inside the `ServerApp`, and write each result there."""
    _write_pickle(job_directory / "server", os.getpid())
    try:
        plan, groups, node_count, device = pickle.loads((job_directory / "job").read_bytes())
        executor = GridExecutor(grid, node_count, device)
        for group_index, result in enumerate(executor.run_groups(plan, groups)):
            _write_pickle(job_directory / f"result-{group_index}", result)
    except Exception as error:
        _write_pickle(
            job_directory / "failure",
            str(error) if isinstance(error, ExecutorError) else repr(error),
        )


def _write_pickle(path: Path, value: object) -> None:
    """Write atomically, so that the polling reader never sees a partial file."""
    temporary_path = path.with_suffix(".part")
    temporary_path.write_bytes(pickle.dumps(value))
    temporary_path.replace(path)


def _wait_for_result(runtime: Runtime, group_index: int) -> list[BatchResult]:
    job_directory = runtime.directory
    last_check_time = time.monotonic()
    while True:
        # Check the process first: a server writes its files before it exits.
        has_started = (job_directory / "server").exists()
        has_exited = has_started and not _is_running(
            pickle.loads((job_directory / "server").read_bytes())
        )
        has_failed = (job_directory / "failure").exists()
        path = job_directory / f"result-{group_index}"
        if path.exists():
            result: list[BatchResult] = pickle.loads(path.read_bytes())
            path.unlink()
            return result
        if has_failed:
            raise ExecutorError(pickle.loads((job_directory / "failure").read_bytes()))
        if has_exited:
            time.sleep(1)  # If the SuperLink exited too, report that as the cause.
        runtime.check_link()
        if has_exited:
            raise runtime.create_error("Flower's ServerApp ended before the study did")
        if not has_started and time.monotonic() > last_check_time + _STATUS_CHECK_SECONDS:
            runtime.check_run()
            last_check_time = time.monotonic()
        time.sleep(0.05)


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
