"""One scenario on Flower's real runtime and on a real Ray cluster, through the command line."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from ipaddress import ip_address
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import psutil
import pytest

import fedmia
from fedmia.execution.executors import choice
from fedmia.federation.offline import create_offline_environment

ROOT = Path(__file__).parents[2]
SCENARIO = """
    trials = 7
    attacks = ["loss", { kind = "update_cosine", observer = "server" }]
    data = { name = "rand" }
    subpopulations = { kind = "kmeans" }
    game = { members = 1800, member_groups = ["0"] }
    federation = { clients = 3, rounds = 3, local_steps = 8 }
    model = { hidden = [8] }
    training = { optimizer = "sgd", batch_size = 100 }
    defenses = [
        { kind = "none" },
        { kind = "local_dp", epsilon = 1 },
        { kind = "central_dp", epsilon = 8 },
        { kind = "digestive", width = 8, surrogate_steps = 10 },
    ]
"""


def format_mod_sweep(*names):
    mod_lists = [[], *([f"tests.user_flower_code:{name}"] for name in names)]
    return f"--set=sweep={{'federation.mods'={mod_lists}}}"


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines") / "study.toml"
    path.write_text(SCENARIO)
    return path


@pytest.fixture(scope="module")
def stacked_results(scenario):
    sweep = {"sweep": {"federation.mods": [[], ["tests.user_flower_code:noisy"]]}}
    return fedmia.run(
        fedmia.Scenario.from_file(scenario, sweep), scenario.parent / "out", device="cpu"
    )


class StudyProcess:
    """A `fedmia run` subprocess that inherits no `FLWR_*` or `RAY_*` environment variable."""

    def __init__(self, scenario, output_path, *arguments, traced=False, ray_token=None):
        self.trace_path = output_path.with_suffix(".trace")
        self.log_path = output_path.with_suffix(".log")
        command = [
            sys.executable,
            "-m",
            "fedmia",
            "run",
            scenario,
            "--out",
            output_path,
            "--device=cpu",
        ]
        if traced and shutil.which("strace"):
            command = [
                "strace",
                "-f",
                "--seccomp-bpf",
                "-e",
                "trace=connect,bind",
                "-o",
                self.trace_path,
                *command,
            ]
        home = output_path.with_suffix(".home")
        home.mkdir()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("FLWR_", "RAY_"))
        }
        if ray_token:
            (home / ".ray").mkdir()
            (home / ".ray/auth_token").write_text(ray_token)
        environment |= {"HOME": str(home), "PYTHONPATH": str(ROOT)}
        with self.log_path.open("w") as log:
            self.process = psutil.Popen(
                [*command, *arguments], env=environment, stdout=log, stderr=log
            )
        self.descendants = set()

    def wait_until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, self.log_path.read_text()
            self._record_descendants()
            time.sleep(0.2)

    def wait_while_running(self, condition):
        self.wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_path.read_text()

    def _record_descendants(self):
        with suppress(psutil.Error):
            self.descendants.update(self.process.children(recursive=True))

    def wait_for_exit(self, timeout=240):
        try:
            self.wait_until(lambda: self.process.poll() is not None, timeout)
        finally:
            with suppress(psutil.Error):
                self.process.kill()
        return self.process.returncode, " ".join(self.log_path.read_text().split())

    def list_live_processes(self, name=""):
        processes = []
        for process in self.descendants:
            with suppress(psutil.Error):
                is_alive = process.status() != psutil.STATUS_ZOMBIE
                if is_alive and name in " ".join(process.cmdline()[:3]):
                    processes.append(process)
        return processes

    def find_process(self, name):
        """The oldest match, since a child that was just forked has its parent's command line."""
        return min(self.list_live_processes(name), key=psutil.Process.create_time)

    def get_listening_addresses(self):
        addresses = set()
        for process in self.list_live_processes():
            with suppress(psutil.NoSuchProcess):
                addresses |= {address.ip for address in list_listening_sockets(process)}
        return {address.removeprefix("::ffff:") for address in addresses}

    def assert_only_loopback(self):
        """Ray binds a socket to every address to find a free port, and closes it unused."""
        if self.trace_path.exists():
            calls = re.findall(
                r'(connect|bind)\(.*?_port=htons\((\d+)\).*?"(.*?)"', self.trace_path.read_text()
            )
            assert calls
            for call, port, address in calls:
                loopback = ip_address(address.removeprefix("::ffff:")).is_loopback
                assert loopback or (call, port) == ("bind", "0"), (call, address, port)


def list_listening_sockets(process):
    connections = process.net_connections()
    return [connection.laddr for connection in connections if connection.status == "LISTEN"]


def get_listening_port(process):
    [port] = {address.port for address in list_listening_sockets(process)}
    return port


def assert_requires_ray_token(gcs_server):
    with grpc.insecure_channel(f"127.0.0.1:{get_listening_port(gcs_server)}") as channel:
        get_nodes = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        with pytest.raises(grpc.RpcError) as error_info:
            get_nodes(b"", timeout=30)
    assert error_info.value.code() == grpc.StatusCode.UNAUTHENTICATED


def assert_rejects_other_users(superlink):
    """Only root can open a socket as another user."""
    port = get_listening_port(superlink)

    def get_health_status():
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status

    assert get_health_status() == 200
    if os.geteuid() == 0:
        os.seteuid(65534)
        try:
            with pytest.raises(ConnectionError):
                get_health_status()
        finally:
            os.seteuid(0)


def assert_same_study(directory, expected):
    actual = fedmia.load(directory)
    for cell, trial in expected.trials[["cell", "trial"]].drop_duplicates().to_numpy():
        for name, weights in expected.weights(cell, trial).items():
            np.testing.assert_allclose(actual.weights(cell, trial)[name], weights, atol=1e-4)
    verdicts = ["cell", "attack", "knowledge", "against", "bound_applies", "alarm"]
    pd.testing.assert_frame_equal(actual.summary[verdicts], expected.summary[verdicts])
    # Failed cells still count in Holm's correction, so they can only remove an exceeded bound.
    for names, expected_names in zip(
        actual.summary["exceeds"], expected.summary["exceeds"], strict=True
    ):
        assert names == expected_names or (
            actual.failures and {*names.split()} < {*expected_names.split()}
        )
    np.testing.assert_allclose(
        actual.summary["advantage"], expected.summary["advantage"], atol=2e-3
    )
    np.testing.assert_allclose(actual.summary["auc"], expected.summary["auc"], atol=1e-3)
    assert "tight" in " ".join(actual.summary["exceeds"])


def test_flowers_runtime_gives_the_same_study_and_a_failing_client_ends_it(
    scenario, stacked_results, tmp_path
):
    mods = format_mod_sweep("noisy", "broken")
    run = StudyProcess(scenario, tmp_path / "out", "--engine=flower", mods, traced=True)
    run.wait_while_running(lambda: run.list_live_processes("ClientAppActor"))
    assert run.get_listening_addresses() == {"127.0.0.1"}
    assert_requires_ray_token(run.find_process("gcs_server"))
    assert_rejects_other_users(run.find_process("fedmia.federation.flower.superlink"))
    status, output = run.wait_for_exit()
    assert status == 1
    assert "client 0 in round 1 of trial -4 failed: OSError: the ward's disk is gone" in output
    assert re.search(r"user_flower_code.py, line \d+", output)
    assert run.list_live_processes() == []
    assert_same_study(tmp_path / "out", stacked_results)
    assert fedmia.load(tmp_path / "out").run["engine"] == "flower"
    run.assert_only_loopback()


@pytest.mark.parametrize(
    ("target", "signal_number", "cause"),
    [
        ("superlink", signal.SIGKILL, "SuperLink ended with status -9"),
        (None, signal.SIGINT, ""),
        (None, signal.SIGKILL, ""),
    ],
)
def test_an_aborted_flower_run_exits_promptly_and_cleans_up(
    scenario, tmp_path, target, signal_number, cause
):
    run = StudyProcess(
        scenario,
        tmp_path / "out",
        "--engine=flower",
        "--set=federation.rounds=9000",
        "--set=defenses=['none']",
    )
    run.wait_while_running(lambda: run.list_live_processes("raylet"))
    superlink = run.find_process("fedmia.federation.flower.superlink")
    directory = Path(superlink.environ()["FLWR_HOME"])
    (superlink if target else run.process).send_signal(signal_number)
    status, output = run.wait_for_exit(timeout=30)
    assert (status != 0, cause in output) == (True, True)
    run.wait_until(lambda: not run.list_live_processes(), timeout=10)
    assert not directory.exists()


# `ray start --address` joins a node only with the setting that makes Ray seek an outward address.
TWO_NODE_CLUSTER_SCRIPT = """
import os, signal
from ray.cluster_utils import Cluster
cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
os.environ["DOOMED_NODE"] = "1"
[raylet] = cluster.add_node(num_cpus=1).all_processes["raylet"]
print("ready", cluster.address, raylet.process.pid, flush=True)
signal.pause()
"""


@pytest.fixture
def cluster(tmp_path):
    """Yield the address and token of a two-node cluster, and the process of its second node."""
    # Not in `tmp_path`, since the paths of Ray's Unix sockets are limited to 107 bytes.
    home = Path(tempfile.mkdtemp())
    command = [
        sys.executable,
        "-m",
        "fedmia.federation.flower.supervisor",
        home,
        sys.executable,
        "-c",
        TWO_NODE_CLUSTER_SCRIPT,
    ]
    environment = create_offline_environment(home)
    environment |= {"PYTHONPATH": str(ROOT), "STALLED_FILE": str(tmp_path / "stalled")}
    log = tmp_path / "cluster.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
        ),
    ):
        deadline = time.monotonic() + 120
        while not (ready := re.search(r"ready (\S+) (\d+)\n", log.read_text())):
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield ready[1], environment["RAY_AUTH_TOKEN"], psutil.Process(int(ready[2]))


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for descendant in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


def test_a_ray_cluster_gives_the_same_study_after_a_node_failure(
    scenario, stacked_results, cluster, tmp_path, monkeypatch
):
    address, token, worker = cluster
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "absent"))
    for client_token, cause in (("", "requires a token"), ("incorrect", "rejected the token")):
        monkeypatch.setenv("RAY_AUTH_TOKEN", client_token)
        with pytest.raises(fedmia.InputError, match=f"{cause}.*RAY_AUTH_TOKEN"):
            fedmia.run(fedmia.Scenario.from_file(scenario), ray_address=address, workers=1)
    mods = format_mod_sweep("noisy_but_stalling")
    option = f"--ray-address={address}"
    run = StudyProcess(scenario, tmp_path / "out", option, mods, traced=True, ray_token=token)
    run.wait_while_running((tmp_path / "stalled").exists)
    kill_process_tree(worker)
    status, output = run.wait_for_exit()
    assert status == 0, output
    assert_same_study(tmp_path / "out", stacked_results)
    run.assert_only_loopback()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "flour"}, "choose stacked or flower"),
        ({"ray_address": "head"}, "write HOST:PORT"),
    ],
)
def test_invalid_options_are_rejected(scenario, options, message):
    with pytest.raises(fedmia.InputError, match=message):
        fedmia.run(fedmia.Scenario.from_file(scenario), **options)


def test_an_unreachable_cluster_is_rejected_immediately(scenario):
    with (
        socket.socket() as unlistened_socket,
        pytest.raises(fedmia.InputError, match="cannot reach"),
    ):
        unlistened_socket.bind(("127.0.0.1", 0))
        fedmia.run(
            fedmia.Scenario.from_file(scenario),
            ray_address=f"127.0.0.1:{unlistened_socket.getsockname()[1]}",
        )


@pytest.mark.parametrize("options", [{"engine": "flower"}, {"ray_address": "auto"}])
def test_without_ray_the_error_names_the_extra_to_install(scenario, monkeypatch, options):
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    with pytest.raises(fedmia.InputError, match=r"pip install '\.\[ray\]'"):
        fedmia.run(fedmia.Scenario.from_file(scenario), **options)


def test_joining_a_cluster_reads_the_token_before_home_is_replaced(tmp_path, monkeypatch):
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_AUTH_MODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "RAY_AUTH_MODE" not in create_offline_environment(tmp_path, "127.0.0.1:6379")
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("secret\n")
    environment = create_offline_environment(tmp_path, "127.0.0.1:6379")
    assert (environment["RAY_AUTH_MODE"], environment["RAY_AUTH_TOKEN"]) == ("token", "secret")
    assert create_offline_environment(tmp_path)["RAY_AUTH_TOKEN"] != "secret"
