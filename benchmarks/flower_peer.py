"""Peer "flower": one federation on Flower's simulation runtime, with Opacus's default mode."""

import sys
from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.opacus_client import OpacusClient
from benchmarks.workloads import WORKLOADS


@cache
def _get_client(name: str, arrays_path: Path) -> OpacusClient:
    return OpacusClient(WORKLOADS[name], arrays_path, "default")


def simulate_federation(name: str, arrays_path: Path, accuracy_file: Path) -> None:
    """Train one federation of workload `name`, and write its accuracy to `accuracy_file`."""
    workload = WORKLOADS[name]
    client_app = ClientApp()
    server_app = ServerApp()

    @client_app.train()
    def train_client(message: Message, context: Context) -> Message:
        global_weights = torch.tensor(message.content["arrays"].to_numpy_ndarrays()[0])
        client_id = int(context.node_config["partition-id"])
        local_weights = _get_client(name, arrays_path).train_locally(
            client_id, global_weights, workload.steps
        )
        metrics = MetricRecord({"num-examples": workload.rows_per_client})
        content = RecordDict({"arrays": ArrayRecord([local_weights.numpy()]), "metrics": metrics})
        return Message(content, reply_to=message)

    @server_app.main()
    def run_server(grid: Grid, context: Context) -> None:
        strategy = FedAvg(
            fraction_train=workload.clients_per_round / workload.clients,
            fraction_evaluate=0,
            min_train_nodes=workload.clients_per_round,
            min_available_nodes=workload.clients,
        )
        evaluation_client = _get_client(name, arrays_path)
        result = strategy.start(
            grid, ArrayRecord([evaluation_client.get_weights().numpy()]), workload.rounds
        )
        final_weights = torch.tensor(result.arrays.to_numpy_ndarrays()[0])
        accuracy_file.write_text(str(evaluation_client.compute_accuracy(final_weights)))

    # With no address, Ray would wait for any cluster that previously ran on this machine.
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"address": "local"},
    }
    run_simulation(server_app, client_app, workload.clients, backend_config=backend)


if __name__ == "__main__":
    # Imported by name, so that each Ray worker's cached client persists between rounds.
    from benchmarks import flower_peer

    flower_peer.simulate_federation(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
