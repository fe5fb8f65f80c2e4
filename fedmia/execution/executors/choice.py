"""Validates the execution options and starts the executor that they select."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fedmia.core.errors import InputError
from fedmia.execution.device_choice import should_use_gpu
from fedmia.federation.offline import (
    RAY_TOKEN_ADVICE,
    get_ray_settings,
    parse_address,
    read_ray_token,
)
from fedmia.planning.plan import CellPlan

if TYPE_CHECKING:
    from fedmia.execution.executors.base import Executor
    from fedmia.execution.gpu_probe import Gpus


@dataclass(frozen=True)
class ExecutorOptions:
    """The options of `fedmia.run` that select an executor.

    Raises:
        InputError: If an option is invalid, Ray is not installed, or the cluster is unreachable.
    """

    engine: str
    device: str
    workers: int
    ray_address: str | None

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise InputError(f"workers: must be at least 1, not {self.workers}")
        if self.engine not in ("stacked", "flower"):
            raise InputError(f"engine: choose stacked or flower, not '{self.engine}'")
        if self.device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device: choose auto, cpu or cuda, not '{self.device}'")
        if self.engine == "flower" or self.ray_address:
            require_ray("ray-address" if self.ray_address else "engine")
        if self.ray_address is not None:
            _check_reachable(self.ray_address)

    def start(
        self, plan: Sequence[CellPlan], cached_device: str | None
    ) -> AbstractContextManager[Executor]:
        """Return a context manager that yields the selected executor for `plan`."""
        # These imports are slow, and Ray may not be installed.
        if self.ray_address:
            _check_token(self.ray_address)
        if self.engine == "flower":
            from fedmia.execution.executors.flower import FlowerExecutor
            from fedmia.training.device import choose_device

            device = choose_device("cuda" if self.select_gpus(plan, cached_device) else "cpu")
            return nullcontext(FlowerExecutor(self.workers, device, self.ray_address))
        if self.ray_address:
            os.environ.update(get_ray_settings(self.ray_address))  # Ray reads them on import.
            from fedmia.execution.executors.cluster import open_cluster_executor

            return open_cluster_executor(
                self.ray_address, self.device, partial(should_use_gpu, plan, cached_device)
            )
        from fedmia.execution.executors.local import LocalExecutor

        return nullcontext(LocalExecutor(self.workers, self.select_gpus(plan, cached_device)))

    def select_gpus(
        self, plan: Sequence[CellPlan], cached_device: str | None = None
    ) -> Gpus | None:
        """Return this machine's GPUs if `plan` trains on them, or `None` for its CPU.

        Raises:
            InputError: If `device` is "cuda" and no CUDA device is available.
        """
        prefers_gpu = partial(
            should_use_gpu, plan, cached_device, self.workers, is_stacked=self.engine == "stacked"
        )
        # A study that is too small for any number of GPUs needs no torch to decide.
        if self.device == "cpu" or (self.device == "auto" and not prefers_gpu(self.workers, 1)):
            return None
        from fedmia.execution.gpu_probe import find_gpus

        gpus = find_gpus(self.device)
        if gpus and self.device == "auto" and not prefers_gpu(gpus.count, gpus.max_process_count):
            return None
        return gpus


def require_ray(option: str) -> None:
    """Raise an `InputError` that names `option` unless the `ray` extra is installed."""
    if not all(map(find_spec, ("ray", "psutil"))):
        raise InputError(
            f"{option}: requires Ray. Install fedmia's `ray` extra; in a clone, run: "
            f".venv/bin/uv pip install '.[ray]'"
        )


def _check_token(address: str) -> None:
    """Ray would retry a rejected token for 20 s, and then report a connection failure."""
    import grpc

    if address == "auto" or "://" in address:
        return
    token = read_ray_token()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(
                b"", timeout=5, metadata=[("authorization", f"Bearer {token}")] if token else []
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                cause = "rejected the token" if token else "requires a token"
                raise InputError(
                    f"ray-address: the cluster at {address} {cause}. {RAY_TOKEN_ADVICE}"
                ) from None


def _check_reachable(address: str) -> None:
    """Ray would retry an unreachable address for minutes."""
    if address == "auto":
        return
    try:
        host, port = parse_address(address)
        if not (host and port):
            raise ValueError("write HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((host, port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(f"ray-address: cannot reach '{address}': {error}") from None
