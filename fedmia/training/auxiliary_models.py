"""Trains an attacker's own models centrally, without any defense."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.models.mlp import ModelSpec
from fedmia.privacy.mechanism import Mechanism, compute_sampling_rate
from fedmia.training.frozen_model import FrozenModel
from fedmia.training.hooks import Hooks, SubstituteDataset
from fedmia.training.job import LocalTrainingJob
from fedmia.training.settings import TrainingSettings
from fedmia.training.trainer import Trainer


@dataclass(frozen=True)
class TrainingRecipe:
    """The architecture and the schedule of auxiliary models."""

    model_spec: ModelSpec
    settings: TrainingSettings
    rounds: int
    """The number of rounds. The optimizer's state is reset in each."""
    steps_per_round: int
    clip: float = math.inf
    """The clipping norm of per-record gradients."""


def train_auxiliary_models(
    trainer: Trainer,
    recipe: TrainingRecipe,
    examples: tuple[Tensor, Tensor],
    row_sets: Sequence[IntArray],
    rng: np.random.Generator,
) -> Iterator[list[FrozenModel]]:
    """Train one model per row set, and yield the models after each round.

    Args:
        trainer: Provides the device and the task.
        recipe: The architecture and the schedule.
        examples: (rows, features) features, and either (rows,) class indices or (rows, classes)
            class probabilities.
        row_sets: Each model's indices into `examples`.
        rng: The source of the initial weights and the batches.
    """
    trainer = trainer.without_defenses()
    trainer.model_spec = recipe.model_spec
    trainer.settings = recipe.settings
    if examples[1].is_floating_point():
        # The trainer reads a substitute dataset only if it has a hook.
        trainer = trainer.with_dataset(SubstituteDataset(*examples)).with_hooks([Hooks()])
    else:
        trainer.features, trainer.labels = examples
    initial_weights = [recipe.model_spec.create_initial_weights(rng) for _ in row_sets]
    weights = torch.from_numpy(np.stack(initial_weights)).to(trainer.device)
    mechanisms = [
        Mechanism(
            sampling_rate=compute_sampling_rate(len(row_indices), recipe.settings.batch_size),
            steps_per_round=recipe.steps_per_round,
            clip=recipe.clip,
        )
        for row_indices in row_sets
    ]
    for _ in range(recipe.rounds):
        jobs = [
            LocalTrainingJob(row_indices, mechanism, int(rng.integers(2**32)), 0)
            for row_indices, mechanism in zip(row_sets, mechanisms, strict=True)
        ]
        weights = weights.clone()
        for job_indices in trainer.group_into_stacks(jobs):
            stack = weights[job_indices]
            trainer.train(stack, [jobs[index] for index in job_indices])
            weights[job_indices] = stack
        yield [FrozenModel(recipe.model_spec, model_weights) for model_weights in weights]
