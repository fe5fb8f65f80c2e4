"""What an attacker has besides the target model: the public table, and models of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedmia.attacks.evidence import PublicSetup
from fedmia.core.arrays import IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.game.cache import BoundedCache
from fedmia.game.game import Game
from fedmia.models.mlp import MlpSpec
from fedmia.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.frozen_model import FrozenModel
    from fedmia.training.trainer import Trainer

_STUDENT_LEARNING_RATE = 0.003
_STUDENT_STEPS_PER_EPOCH = 16
_TENSORS: BoundedCache[Tensor] = BoundedCache(2**30, lambda tensor: tensor.nbytes, evicts=True)


class AuxiliaryRows(NamedTuple):
    """Training rows for auxiliary models that have not seen the records that they score."""

    row_indices: IntArray
    """(rows,) table row indices, sampled without regard to membership."""
    row_sets: list[IntArray]
    """For each of 1 or 2 models, its indices into `row_indices`."""
    record_sets: list[IntArray]
    """For each model, the indices of the records that it scores. They partition the records."""

    def compute_logits(self, models: Sequence[FrozenModel], features: Tensor) -> Tensor:
        """Return (records, classes) logits, each from the model that has not seen the record.

        Args:
            models: One model per entry of `row_sets`.
            features: The models' (records, features) inputs.
        """
        import torch

        if len(models) == 1:
            return models[0].compute_logits(features)
        logits = [
            model.compute_logits(features[record_indices])
            for model, record_indices in zip(models, self.record_sets, strict=True)
        ]
        return torch.cat(logits)[np.argsort(np.concatenate(self.record_sets))]


class AttackContext:
    """The attacker's resources, which are equal in every trial and contain no membership.

    Attributes:
        table: The whole dataset.
        row_indices: (records,) table row indices of the scored records.
        groups: (table rows,) subpopulation indices. Random groups are as first assigned.
        table_features: `table.features` on the training device.
        table_labels: `table.labels` on the training device.
        setup: The public training configuration.
    """

    def __init__(
        self, game: Game, row_indices: IntArray, trainer: Trainer, setup: PublicSetup
    ) -> None:
        self.table = game.population.table
        self.row_indices = row_indices
        self.groups = game.population.groups
        self.table_features = trainer.features
        self.table_labels = trainer.labels
        self.setup = setup
        self._game = game
        self._seed = game.seed
        self._trainer = trainer

    @cached_property
    def feature_spans(self) -> Tensor:
        """The (features,) positive ranges. Express noise and distances as multiples of them."""
        return self.table_features.new_tensor(self.table.feature_spans)

    def create_rng(self, stream_index: int = 0) -> np.random.Generator:
        """Create a generator that yields the same sequence in every trial.

        Args:
            stream_index: Distinguishes independent sequences.
        """
        return create_rng(self._seed, StreamId.REFERENCE_MODELS, 0, stream_index)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor once per worker process, for all trials. Do not modify the result.

        Args:
            key: Identifies the value, for example by the attack itself.
            compute: Must be deterministic, and depend only on `key` and this context.
        """
        setup = self.setup
        full_key = (
            key,
            len(self.row_indices),
            self._trainer.model_spec,
            self._trainer.device,
            self._get_reference_schedule(),
            (setup.training, setup.record_clip, self.member_count),
        )
        return _TENSORS.get_or_create(self._game, full_key, compute)

    @property
    def member_count(self) -> int:
        """The approximate number of rows that the federation trains on."""
        return self.setup.typical_members * (self.setup.federation.clients or 1)

    def sample_auxiliary_rows(self, max_row_count: int) -> AuxiliaryRows:
        """Sample training rows that exclude the subjects of the records to be scored.

        If too few rows are not records, the records' subjects are divided into two folds, and each
        fold's model may train on the other fold.

        Args:
            max_row_count: The maximum number of training rows per model.
        """
        rng = create_rng(self._seed, StreamId.AUXILIARY_ROWS)
        row_count = len(self.table)
        other_count = row_count - len(self.row_indices)
        fold_count = 1 if other_count >= min(max_row_count, row_count / 2) else 2
        subjects = self._game.population.subjects
        subject_ids = self.row_indices if subjects is None else subjects[self.row_indices]
        subject_indices = np.unique(subject_ids, return_inverse=True)[1]
        record_folds = rng.permutation(subject_indices.max() + 1)[subject_indices] % fold_count
        row_folds = np.full(row_count, -1)
        row_folds[self.row_indices] = record_folds
        order = rng.permutation(row_count)
        samples = [order[row_folds[order] != fold][:max_row_count] for fold in range(fold_count)]
        row_indices = np.unique(np.concatenate(samples))
        return AuxiliaryRows(
            row_indices,
            [np.searchsorted(row_indices, sample) for sample in samples],
            [np.flatnonzero(record_folds == fold) for fold in range(fold_count)],
        )

    def train_references(
        self, features: Tensor, labels: Tensor, row_sets: Sequence[IntArray], stream_index: int = 0
    ) -> list[FrozenModel]:
        """Train models with the federation's architecture, optimizer, clip and step count.

        Training is central, with one batch for all of a round's clients, and without noise or any
        other defense.

        Args:
            features: (rows, features) inputs.
            labels: (rows,) class indices.
            row_sets: Each model's non-empty indices into those rows.
            stream_index: Calls with the same value share their initial weights and batches.
        """
        from fedmia.training.auxiliary_models import TrainingRecipe, train_auxiliary_models

        rounds, steps_per_round, batch_size = self._get_reference_schedule()
        recipe = TrainingRecipe(
            self._trainer.model_spec,
            self.setup.training.model_copy(update={"batch_size": batch_size}),
            rounds,
            steps_per_round,
            self.setup.record_clip,
        )
        rng = create_rng(self._seed, StreamId.REFERENCE_MODELS, 1, stream_index)
        models = train_auxiliary_models(self._trainer, recipe, (features, labels), row_sets, rng)
        return deque(models, maxlen=1).pop()

    def train_students(
        self,
        features: Tensor,
        targets: Tensor,
        row_sets: Sequence[IntArray],
        epochs: int,
        *,
        is_linear: bool = False,
    ) -> Iterator[list[FrozenModel]]:
        """Train models by Adam at rate 0.003 with 16 steps per epoch, and yield them per epoch.

        Args:
            features: (rows, features) inputs.
            targets: (rows,) class indices, or (rows, classes) class probabilities.
            row_sets: Each model's non-empty indices into those rows.
            epochs: The number of passes over a model's rows.
            is_linear: Whether the models are linear. Otherwise they have the target's architecture.
        """
        from fedmia.training.auxiliary_models import TrainingRecipe, train_auxiliary_models

        linear_spec = MlpSpec((features.shape[1], len(self.table.classes)))
        batch_size = -(-max(map(len, row_sets)) // _STUDENT_STEPS_PER_EPOCH)
        recipe = TrainingRecipe(
            linear_spec if is_linear else self._trainer.model_spec,
            TrainingSettings(learning_rate=_STUDENT_LEARNING_RATE, batch_size=batch_size),
            epochs,
            _STUDENT_STEPS_PER_EPOCH,
        )
        rng = create_rng(self._seed, StreamId.REFERENCE_MODELS, 2)
        return train_auxiliary_models(self._trainer, recipe, (features, targets), row_sets, rng)

    def _get_reference_schedule(self) -> tuple[int, int, int]:
        """Return the rounds, the steps per round and the batch size of a reference model."""
        federation = self.setup.federation
        batch_size = self.setup.training.batch_size
        mechanism = federation.create_base_mechanism(self.setup.typical_members, batch_size)
        return federation.rounds, mechanism.steps_per_round, batch_size * federation.round_size
