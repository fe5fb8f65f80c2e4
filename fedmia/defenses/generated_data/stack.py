"""What the generators share: weights, the training loop, and the conversion to a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedmia.models.mlp import MlpSpec
from fedmia.training.feature_scale import find_binary_features
from fedmia.training.gradient_estimator import GradientEstimator
from fedmia.training.hooks import SubstituteDataset
from fedmia.training.job import LocalTrainingJob
from fedmia.training.step import Step
from fedmia.training.trainer import Trainer


class GeneratorStack(ABC):
    """One class-conditional generator per job, of features that are scaled to [0, 1].

    If the jobs' mechanisms clip, a subclass may read the batch only through `_estimator`.

    Args:
        trainer: The table, without defenses.
        jobs: The members to fit and their mechanisms, with equal step counts.
        rngs: One generator per job.
        latent_size: The dimension of the latent space.
        width: The width of each network's hidden layer.
    """

    def __init__(
        self,
        trainer: Trainer,
        jobs: Sequence[LocalTrainingJob],
        rngs: Sequence[np.random.Generator],
        latent_size: int,
        width: int,
    ) -> None:
        self._minima = trainer.features.new_tensor(trainer.feature_scale.minima)
        self._spans = trainer.features.new_tensor(trainer.feature_scale.spans)
        self._trainer = trainer
        self._jobs = jobs
        self._rngs = rngs
        self._latent_size = latent_size
        self._width = width
        self._feature_count = trainer.model_spec.features
        self._estimator = GradientEstimator(jobs, trainer.classes, trainer.device)
        self._create_networks()

    def fit_weights(self) -> None:
        """Take one training step per batch of the jobs."""
        # The step provides batches and random numbers, and needs no weights.
        step = Step(self._trainer, self._jobs, self._minima.new_empty(len(self._jobs), 0), None)
        for batch in self._trainer.sample_batches(self._jobs):
            step.begin_step(batch)
            step.features = self._scale_features(step.features)
            self._train_step(step)

    def generate_dataset(self, model_index: int, samples_per_row: int) -> SubstituteDataset:
        """Generate `samples_per_row` samples per member of one job.

        The labels are the members', or under DP are sampled from the noisy class shares.
        """
        trainer = self._trainer
        job = self._jobs[model_index]
        if self._estimator.is_private:
            shares = self._estimator.estimate_class_shares()[model_index].cpu().double().numpy()
            sample_count = samples_per_row * (len(job.rows) - job.canary_rows)
            label_array = self._rngs[model_index].choice(
                trainer.classes, sample_count, p=shares / shares.sum()
            )
            labels = trainer.labels.new_tensor(label_array)
        else:
            labels = trainer.labels[job.rows].repeat(samples_per_row)
        targets = one_hot(labels, trainer.classes).float()
        return self._create_dataset(model_index, self._sample_means(model_index, targets), targets)

    @abstractmethod
    def _create_networks(self) -> None:
        """Create the weights and the optimizers."""

    @abstractmethod
    def _train_step(self, step: Step) -> None:
        """Update the weights from one batch."""

    @abstractmethod
    def _sample_means(self, model_index: int, targets: Tensor) -> Tensor:
        """Return (rows, features) values in [0, 1] for (rows, classes) one-hot `targets`."""

    def _create_weights(self, *specs: MlpSpec) -> Tensor:
        """Return the (models, total size) initial weights of `specs`, end to end."""
        weights = [
            np.concatenate([spec.create_initial_weights(rng) for spec in specs])
            for rng in self._rngs
        ]
        return torch.from_numpy(np.stack(weights)).to(self._trainer.device)

    def _scale_features(self, features: Tensor) -> Tensor:
        return (features - self._minima).div_(self._spans)

    def _sample_latents(self, model_index: int, row_count: int) -> Tensor:
        latents = self._rngs[model_index].normal(size=(row_count, self._latent_size))
        return self._minima.new_tensor(latents)

    def _create_dataset(
        self, model_index: int, means: Tensor, targets: Tensor
    ) -> SubstituteDataset:
        """Sample the binary features from `means`, keep the others, and undo the scaling."""
        trainer = self._trainer
        if self._estimator.is_private:  # No noise covers a statistic of the members' features.
            is_binary = trainer.feature_scale.is_binary
        else:
            features = self._scale_features(trainer.features[self._jobs[model_index].rows])
            is_binary = find_binary_features(features.cpu().numpy())
        uniform = means.new_tensor(self._rngs[model_index].random(means.shape, dtype=np.float32))
        samples = (uniform < means).float().where(means.new_tensor(is_binary).bool(), means)
        return SubstituteDataset(self._minima.addcmul(samples, self._spans), targets)
