"""The Flower app that `pyproject.toml` declares, and that `--engine flower` starts."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from fedmia import api
from fedmia.core.process_pool import count_available_cores
from fedmia.execution.executors.choice import ExecutorOptions
from fedmia.execution.executors.flower import GridExecutor, serve_job
from fedmia.federation.flower.client_app import client_app
from fedmia.federation.flower.grid import Grid, wait_for_nodes
from fedmia.federation.flower.server_app import create_server_app
from fedmia.planning.plan import CellPlan
from fedmia.report.terminal import print_results
from fedmia.training.device import choose_device


def _run_server(grid: Grid, config: Mapping[str, object]) -> None:
    """Serve the job of `--engine flower`, or run the scenario in the config of `flwr run`."""
    if "job" in config:
        serve_job(grid, Path(str(config["job"])))
        return
    scenario = api.Scenario.from_file(str(config["scenario"]))
    output_directory = Path(str(config["out"]))

    def start_executor(
        plan: Sequence[CellPlan], cached_device: str | None
    ) -> nullcontext[GridExecutor]:
        node_count = len(wait_for_nodes(grid, 1))
        options = ExecutorOptions("flower", str(config["device"]), count_available_cores(), None)
        device = choose_device("cuda" if options.select_gpus(plan, cached_device) else "cpu")
        return nullcontext(GridExecutor(grid, node_count, device))

    options = ExecutorOptions("stacked", str(config["device"]), 1, None)
    results = api.run_with_executor(
        start_executor, scenario, output_directory.absolute(), options, progress=True
    )
    print_results(results)


server = create_server_app(_run_server)
client = client_app
