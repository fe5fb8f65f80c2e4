"""Flower's simulation runtime, on a SuperLink that runs for the duration of one study."""

import json
import os
import select
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from fedmia.core.errors import ExecutorError
from fedmia.federation.offline import create_offline_environment

_START_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 3
# Ray's Unix sockets are about 85 bytes deeper, and their paths are limited to 107 bytes.
_MAX_TEMPORARY_PATH_LENGTH = 20
_HOST = "127.0.0.1"
_PYPROJECT_TEMPLATE = """\
[project]
name = "fedmia-study"
version = "1.0.0"
description = ""

[tool.flwr.app]
publisher = "fedmia"
components = { serverapp = "app:server", clientapp = "app:client" }
"""


class Runtime:
    """A running SuperLink and the `flwr` commands that address it. See `open_flower_runtime`."""

    def __init__(
        self, directory: Path, environment: dict[str, str], supervisor: "subprocess.Popen[bytes]"
    ) -> None:
        self.directory = directory
        """An owner-only temporary directory, which is removed on exit."""
        self._environment = environment
        self._supervisor = supervisor

    def submit(
        self, module: str, config: Mapping[str, str], resources: Mapping[str, float]
    ) -> None:
        """Start a Flower run, without waiting for it.

        Args:
            module: An importable module that defines the apps `server` and `client`.
            config: The run configuration, which the `ServerApp` receives.
            resources: The options of `flwr run --federation-config`.

        Raises:
            ExecutorError: If `flwr run` fails.
        """
        app_directory = self.directory / "app"
        app_directory.mkdir()
        (app_directory / "app.py").write_text(
            f"import {module} as app\nserver = app.server\nclient = app.client\n"
        )
        config_lines = "".join(
            f"config.{key} = {json.dumps(value, ensure_ascii=False)}\n"
            for key, value in config.items()
        )
        (app_directory / "pyproject.toml").write_text(
            _PYPROJECT_TEMPLATE + config_lines, encoding="utf-8"
        )
        federation_config = " ".join(f"{key}={value}" for key, value in resources.items())
        self._run_flwr("run", str(app_directory), "--federation-config", federation_config)

    def execute_command(self, arguments: Sequence[str]) -> None:
        """Run `flwr` with `arguments` on the terminal, and wait for any run that it starts.

        Raises:
            ExecutorError: If the command or the run fails.
        """
        exit_status = subprocess.call(["flwr", *arguments], env=self._environment)
        if exit_status:
            raise ExecutorError(f"flwr exited with status {exit_status}")
        while True:
            runs = self._run_flwr("ls")["runs"]
            if all(run["status"].startswith("finished") for run in runs):
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
        for run in runs:
            if run["status"] != "finished:completed":
                raise self._create_run_error(run)

    def check_link(self) -> None:
        """Raise an `ExecutorError` if the SuperLink has exited."""
        status_pipe = cast(IO[bytes], self._supervisor.stdout)
        if select.select([status_pipe], [], [], 0)[0]:
            exit_status = status_pipe.readline().decode().strip()
            raise self.create_error(f"Flower's SuperLink ended with status {exit_status}")

    def check_run(self) -> None:
        """Raise an `ExecutorError` if the submitted run has finished. Takes about 1 s."""
        # The exit status of `flwr run` is 0 even if the run fails.
        [run] = self._run_flwr("ls")["runs"]
        if run["status"].startswith("finished"):
            raise self._create_run_error(run)

    def _create_run_error(self, run: Mapping[str, str]) -> ExecutorError:
        return self.create_error(f"Flower's run is {run['status']}: {run.get('status-details')}")

    def create_error(self, message: str) -> ExecutorError:
        """Return an error with `message` and the last three error lines of the SuperLink's log."""
        log = (self.directory / "log").read_text(encoding="utf-8", errors="replace").splitlines()
        errors = [line.strip() for line in log if "Error" in line or "ERROR" in line][-3:]
        return ExecutorError("; ".join([message, *errors]))

    def _run_flwr(self, *arguments: str) -> Any:
        command = ["flwr", *arguments, "--format", "json"]
        process = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        try:
            response = json.loads(process.stdout)
            if response["success"]:
                return response
        except ValueError:
            pass
        self.check_link()
        raise self.create_error(
            f"flwr {arguments[0]} failed: {(process.stdout + process.stderr).strip()}"
        )


@contextmanager
def open_flower_runtime(ray_address: str | None) -> Iterator[Runtime]:
    """Start a supervised SuperLink on a free loopback port, and stop it on exit.

    By default, `flwr run` would start a SuperLink on a fixed port and leave it running.

    Args:
        ray_address: The Ray cluster to join, or `None` to start a local one.

    Raises:
        ExecutorError: If the SuperLink exits or does not listen within the timeout.
    """
    is_short_path = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_PATH_LENGTH
    directory = Path(tempfile.mkdtemp(prefix="fedmia-", dir=None if is_short_path else "/tmp"))
    with socket.create_server((_HOST, 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]
    (directory / "config.toml").write_text(
        f'[superlink]\ndefault = "fedmia"\n'
        f'fedmia = {{ address = "{_HOST}:{port}", insecure = true }}\n'
    )
    environment = {
        **create_offline_environment(directory, ray_address),
        "FLWR_HOME": str(directory),
        # Flower starts its children by name, through PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        # With no address, Ray would join any cluster that it finds on this machine.
        "RAY_ADDRESS": ray_address or "local",
        "NO_PROXY": _HOST,
        "no_proxy": _HOST,
    }
    command = [sys.executable, "-m", "fedmia.federation.flower.supervisor", str(directory)]
    command += [sys.executable, "-m", "fedmia.federation.flower.superlink"]
    command += ["--insecure", "--simulation", "--host", _HOST, "--port", str(port)]
    with (
        (directory / "log").open("wb") as log,
        subprocess.Popen(
            [*command, "--disable-runtime-dependency-installation"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as supervisor,
    ):
        runtime = Runtime(directory, environment, supervisor)
        _wait_until_listening(runtime, port)
        yield runtime


def _wait_until_listening(runtime: Runtime, port: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        runtime.check_link()
        with socket.socket() as client_socket:
            if client_socket.connect_ex((_HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise runtime.create_error(f"Flower's SuperLink did not start in {_START_TIMEOUT_SECONDS} s")
