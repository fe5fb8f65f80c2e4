"""The training workloads that fedmia and its peers all run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from fedmia.data.table import encode_table

NOISE_MULTIPLIER = 2.0
CLIP = 1.0
_UPDATE_ATTACKS = ("loss_series", "update_cosine", "gradient_diff")
PASSIVE_ATTACKS = ", ".join(
    f'{{ kind = "{kind}", observer = "{observer}" }}'
    for observer, kinds in (
        ("model", ("loss",)),
        ("participant", _UPDATE_ATTACKS),
        ("server", (*_UPDATE_ATTACKS, "cross_client", "source")),
    )
    for kind in kinds
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The data, model and schedule of a federation, and the number of federations to time."""

    data: str = "adult"
    defense: str = "local_dp"
    channels: tuple[int, ...] = ()
    clients: int
    clients_per_round: int
    rows_per_client: int
    hidden: tuple[int, ...]
    rounds: int
    steps: int
    batch_size: int
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    federations: int = 64
    gpu_federations: int = 256

    def save_arrays(self, path: Path) -> Path:
        """Write the encoded features and labels to `path` for the peers, and return `path`."""
        table = encode_table(load_records(DataSettings(name=self.data)))
        shape = table.image_shape if self.channels else table.features.shape[1:]
        np.savez(path, features=table.features.reshape(-1, *shape), labels=table.labels)
        return path

    def format_scenario(self, attacks: str = '"loss"') -> str:
        """Return the workload as a TOML scenario, with `attacks` as its list of attacks."""
        # The warm-up trial counts as a federation, because it costs as much as any other.
        cnn = f', kind = "cnn", channels = {list(self.channels)}' if self.channels else ""
        return f"""
            trials = {self.federations - 1}
            warmup = 1
            attacks = [{attacks}]
            candidates = 2000
            data = {{ name = "{self.data}" }}
            subpopulations = {{ kind = "random", groups = 2 }}
            game = {{ members = {self.clients * self.rows_per_client} }}
            model = {{ hidden = {list(self.hidden)}{cnn} }}

            [federation]
            clients = {self.clients}
            clients_per_round = {self.clients_per_round}
            rounds = {self.rounds}
            local_steps = {self.steps}

            [training]
            optimizer = "{self.optimizer}"
            learning_rate = {self.learning_rate}
            batch_size = {self.batch_size}

            [[defenses]]
            kind = "{self.defense}"
            noise_multiplier = {NOISE_MULTIPLIER}
            clip = {CLIP}
        """


WORKLOADS = {
    "paper": Workload(
        clients=1,
        clients_per_round=1,
        rows_per_client=10_000,
        hidden=(256, 256),
        rounds=1,
        steps=1000,
        batch_size=200,
        optimizer="adam",
        learning_rate=0.01,
        gpu_federations=64,
    ),
    "silos": Workload(
        clients=10,
        clients_per_round=10,
        rows_per_client=960,
        hidden=(64, 64),
        rounds=20,
        steps=30,
        batch_size=32,
    ),
    "devices": Workload(
        clients=200,
        clients_per_round=20,
        rows_per_client=48,
        hidden=(64,),
        rounds=50,
        steps=3,
        batch_size=16,
    ),
    "cnn": Workload(
        data="mnist",
        clients=4,
        clients_per_round=4,
        rows_per_client=1000,
        channels=(16, 32),
        hidden=(64,),
        rounds=10,
        steps=10,
        batch_size=64,
        gpu_federations=64,
    ),
    "crowd": Workload(
        defense="central_dp",
        clients=1000,
        clients_per_round=100,
        rows_per_client=20,
        hidden=(64,),
        rounds=100,
        steps=3,
        batch_size=16,
    ),
}
