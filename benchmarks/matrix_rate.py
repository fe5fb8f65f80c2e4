"""Compares the FLOP rate of training `paper` on one core with that of float32 matrix products."""

import math
import tomllib
from functools import partial
from itertools import pairwise

import torch

import fedmia
from benchmarks.timing import time_call
from benchmarks.workloads import WORKLOADS
from fedmia.federation.flower.transports import create_local_transport
from fedmia.federation.rounds import run_rounds
from fedmia.planning.plan import plan_study
from fedmia.training.backends.batched.products import compute_product
from fedmia.training.device import use_single_core

_MATRIX_SIZE = 1024


def time_matrix_rate() -> None:
    """Print the FLOP rate of training, and its ratio to that of each matrix product."""
    workload = WORKLOADS["paper"]
    [cell_plan] = plan_study(
        fedmia.Scenario.from_dict(tomllib.loads(workload.format_scenario())), 1
    )
    trainer = cell_plan.create_trainer(torch.device("cpu"))
    federations = [
        cell_plan.create_federation(trial, cell_plan.game.sample_split(trial)) for trial in (0, 1)
    ]
    first_size, *later_sizes = map(math.prod, pairwise(cell_plan.model_spec.widths))
    # The forward pass, the weight gradient and, except in the first layer, the input gradient.
    flops_per_record = 2 * (2 * first_size + 3 * sum(later_sizes))
    flop_count = flops_per_record * workload.batch_size * workload.steps * len(federations)
    matrix = torch.randn(1, _MATRIX_SIZE, _MATRIX_SIZE)
    with use_single_core():
        transport = create_local_transport(trainer, federations)
        rate = flop_count / min(time_call(lambda: run_rounds(trainer, transport)) for _ in range(2))
        print(f"Training on paper: {rate / 1e9:.0f} GFLOP/s")
        for name, multiply in (("torch.bmm", torch.bmm), ("fedmia's product", compute_product)):
            seconds = time_call(partial(multiply, matrix, matrix), repeats=20)
            peak_rate = 2 * _MATRIX_SIZE**3 / seconds
            print(
                f"{rate / peak_rate:6.2f}× the {peak_rate / 1e9:.0f} GFLOP/s of {name} "
                f"on {_MATRIX_SIZE}² matrices"
            )
