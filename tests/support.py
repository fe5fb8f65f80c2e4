"""Small synthetic inputs that several test files share."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import nn

import fedmia
from fedmia.data.table import Table
from fedmia.federation.flower.grid import GridTransport, LocalGrid
from fedmia.federation.flower.transports import create_local_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.settings import FederationSettings
from fedmia.federation.spec import FederationSpec
from fedmia.federation.stack import FederationStack
from fedmia.game.game import Game
from fedmia.game.population import Population
from fedmia.game.settings import GameSettings, Partition
from fedmia.models.mlp import MlpSpec
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.settings import TrainingSettings
from fedmia.training.trainer import Trainer

CPU = torch.device("cpu")


def make_random_table(rows=300, features=5, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    return Table(
        features=rng.random((rows, features), dtype=np.float32),
        labels=rng.permutation(np.arange(rows) % classes),
        classes=tuple(map(str, range(classes))),
        feature_names=tuple(map(str, range(features))),
        row_numbers=np.arange(rows) + 2,
        sha256="",
    )


def make_trainer(table, hidden=(8,), device=CPU, front=None, hooks=(), **training):
    model_spec = MlpSpec((table.features.shape[1], *hidden, len(table.classes)))
    return Trainer(
        table, model_spec, TrainingSettings(**training), device, front and front.front, hooks
    )


def make_federation(
    sizes, *, batch=16, clip=1.0, noise=1.0, trial=0, local=None, central=None, **settings
):
    """`local` and `central` are the (clip, noise multiplier) of client-level DP."""
    settings = FederationSettings(clients=len(sizes), **settings)

    def create_release(parameters, sampled):
        base = settings.create_release_mechanism(sampled=sampled)
        return parameters and replace(base, clip=parameters[0], noise_multiplier=parameters[1])

    base_mechanisms = {size: settings.create_base_mechanism(size, batch) for size in sizes if size}
    return FederationSpec(
        settings=settings,
        seed=0,
        trial=trial,
        members=np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]),
        mechanisms={
            size: Mechanism(**{**vars(mechanism), "clip": clip, "noise_multiplier": noise})
            for size, mechanism in base_mechanisms.items()
        },
        local=create_release(local, sampled=False),
        central=create_release(central, sampled=True),
    )


def create_job(federation, client_id, round_number):
    jobs = FederationStack([federation], CPU).create_jobs(np.array([client_id]), round_number)
    return jobs.to_jobs()[0]


def train_federations(trainer, federations, round_listener=None):
    return run_rounds(trainer, create_local_transport(trainer, federations), round_listener)


class Recorder:
    """Keeps every round's views of the first federation."""

    needs_each_update = True

    def __init__(self, trainer, federation):
        self.rounds = []
        [self.final] = train_federations(trainer, [federation], self)

    def on_round_end(self, round_number, views):
        self.rounds.append(views[0])


class RecordingGrid(LocalGrid):
    """Keeps a copy of the training traffic, and returns the replies in reverse."""

    def __init__(self, nodes, tamper=lambda reply, request: [reply]):
        super().__init__(nodes)
        self.tamper = tamper
        self.traffic = []

    def send_and_receive(self, messages):
        replies = []
        for request, reply in zip(messages, super().send_and_receive(messages), strict=True):
            is_training = request.metadata.message_type == "train"
            if is_training and not reply.has_error():
                self.traffic.append(deepcopy((request.content, reply.content)))
            replies += self.tamper(reply, request) if is_training else [reply]
        return replies[::-1]


def train_over_messages(trainer, federation, **options):
    """The final weights through the `ClientApp`, and every training request with its reply."""
    grid = RecordingGrid(len(federation.members), **options)
    [final] = run_rounds(trainer, GridTransport(grid, trainer, [federation]))
    return final.numpy(), grid.traffic


def read_weights(content):
    return content["arrays"]["weights"].numpy()


def run_study(scenario_dict, out=None, workers=1, **sections):
    return fedmia.run(
        fedmia.Scenario.from_dict({**scenario_dict, **sections}), out, workers=workers
    )


def make_game(sizes, partition=("iid", 3), *, seed=0, reshuffled=False, classes=2, **settings):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    table = make_random_table(len(groups), classes=classes)
    population = Population(table, tuple(map(str, range(len(sizes)))), groups, reshuffled)
    return Game(population, GameSettings(**settings), Partition(*partition), seed)


def to_module(model_spec, weights):
    widths = model_spec.widths
    layers = [
        m for i in range(1, len(widths)) for m in (nn.Linear(*widths[i - 1 : i + 1]), nn.ReLU())
    ]
    module = nn.Sequential(*layers[:-1])
    nn.utils.vector_to_parameters(weights.clone(), module.parameters())
    return module


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def write_hospitals(path, rows=240, seed=0):
    """Two hospitals at which the marker points opposite ways."""
    rng = np.random.default_rng(seed)
    north, marker = np.arange(rows) % 2 == 0, rng.normal(size=rows).round(2)
    frame = {
        "age": rng.integers(20, 90, rows),
        "marker": marker,
        "ward": rng.choice(["east", "west", "day care"], rows),
        "hospital": np.where(north, "north", "south"),
        "diagnosis": np.where((marker > 0) == north, "ill", "well"),
    }
    pd.DataFrame(frame).to_csv(path, index=False)
    return path
