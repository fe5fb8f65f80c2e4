"""The attacker that fits a surrogate digestive network to the shared model."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.randomness import StreamId, create_rng
from fedmia.defenses.digestive.network import DigestiveNetwork
from fedmia.federation.spec import FederationSpec
from fedmia.privacy.mechanism import Mechanism, compute_sampling_rate
from fedmia.training.job import LocalTrainingJob
from fedmia.training.trainer import Trainer

_BATCH_SIZE = 64
_LEARNING_RATE = 0.01
_STEP_FRACTION_PER_ROUND = 0.1


class SurrogateEstimator:
    """A `TransformEstimator` that minimizes the task's loss on rows sampled from the whole table.

    The clients' changes are independent, with mean 0. A random initialization or the distance term
    would add one more independent change, so it starts from the identity and omits that term.
    """

    def __init__(self, trainer: Trainer, federations: Sequence[FederationSpec], steps: int) -> None:
        transform = cast(DigestiveNetwork, trainer.input_transform)
        self._trainer = copy(trainer)
        self._trainer.input_transform = replace(
            transform,
            distance_weight=0,
            learning_rate=_LEARNING_RATE,
            inner_learning_rate=_LEARNING_RATE,
        )
        self._federations = federations
        self._step_count = steps
        initial_weights = [
            transform.create_identity_weights(trainer.model_spec.features, rng)
            for rng in self._create_rngs(0)
        ]
        self.weights = torch.from_numpy(np.stack(initial_weights)).to(trainer.device)

    def fit_final(self, global_weights: Tensor) -> None:
        self._fit_weights(global_weights, self._step_count, self._federations[0].rounds.stop)

    def fit_round(self, global_weights: Tensor, round_number: int) -> None:
        self._fit_weights(
            global_weights, math.ceil(_STEP_FRACTION_PER_ROUND * self._step_count), round_number
        )

    def _create_rngs(self, stream_index: int) -> list[np.random.Generator]:
        return [
            create_rng(federation.seed, StreamId.TRANSFORM_ESTIMATE, federation.trial, stream_index)
            for federation in self._federations
        ]

    def _fit_weights(self, global_weights: Tensor, step_count: int, stream_index: int) -> None:
        row_indices = np.arange(len(self._trainer.labels))
        sampling_rate = compute_sampling_rate(len(row_indices), _BATCH_SIZE)
        mechanism = Mechanism(sampling_rate=sampling_rate, steps_per_round=step_count)
        jobs = [
            LocalTrainingJob(row_indices, mechanism, int(rng.integers(2**32)), 0)
            for rng in self._create_rngs(stream_index)
        ]
        self._trainer.train_input_transforms(
            global_weights, jobs, self.weights, self._trainer.settings
        )
