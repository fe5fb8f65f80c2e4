"""Runs the command line with local training replaced by a no-op, to time everything else.

The first argument is "training", or "network" to also replace the final models' forward passes,
which a GPU would run too. It is run by path, with either version of fedmia on `PYTHONPATH`.
"""

import sys
from functools import cache

import torch

from fedmia.cli import app
from fedmia.training.trainer import Trainer


@cache
def _create_logits(row_count: int, class_count: int) -> torch.Tensor:
    return torch.randn(class_count, row_count).T


def _compute_logits(
    trainer: Trainer, weights: torch.Tensor, features: torch.Tensor
) -> torch.Tensor:
    return _create_logits(len(features), trainer.classes) + weights[0]


if __name__ == "__main__":
    Trainer.train = lambda *_, **__: None
    if sys.argv[1] == "network":
        # Version 0.1.0 calls the first name, and the current version the other two.
        Trainer.logits = _compute_logits
        Trainer.compute_logits = _compute_logits
        Trainer.iterate_logits = lambda trainer, stack, rows=None: (
            _compute_logits(trainer, weights, trainer.features if rows is None else rows[0]).numpy()
            for weights in stack
        )
    app(sys.argv[2:])
