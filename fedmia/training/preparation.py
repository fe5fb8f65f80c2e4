"""The context in which clients create substitute datasets. Nothing here is sent to the server."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.privacy.mechanism import Mechanism, compute_sampling_rate, count_steps_per_epoch
from fedmia.training.hooks import Hooks, SubstituteDataset
from fedmia.training.job import LocalTrainingJob
from fedmia.training.trainer import Trainer


class DatasetPreparationContext:
    """The argument of `Defense.prepare`: the data of a group of clients before their first round.

    A client index is an index into `jobs`, not a client ID: the group may span several trials.
    Build each client's dataset from that client's rows only.

    Attributes:
        jobs: One `LocalTrainingJob` per client. `job.rows` holds the table row indices of its
            members, and `job.reserve` those of its reserve, which requires `uses_reserve = True`.
        mechanisms: One per job: the calibrated mechanism of a built-in defense with the stage
            "dataset", otherwise None.
        rngs: One NumPy generator per client; use no other source of random numbers.
        trainer: A trainer without defenses. `trainer.features` is the table's (rows, features)
            float32 tensor and `trainer.labels` its (rows,) class indices, both on
            `trainer.device`; do not modify them. `trainer.classes` is the number of classes.

    Example:
        ```python
        def prepare(self, context):
            features = context.trainer.features
            tasks = [(index, job.rows, job.rows) for index, job in enumerate(context.jobs)]
            soft_labels = context.predict_with_teachers(tasks, epochs=10)
            return [
                SubstituteDataset(features[job.rows], targets)
                for job, targets in zip(context.jobs, soft_labels)
            ]
        ```
    """

    def __init__(
        self,
        trainer: Trainer,
        jobs: Sequence[LocalTrainingJob],
        initial_weights: Tensor,
        mechanisms: Sequence[Mechanism | None] = (),
    ) -> None:
        self.trainer = trainer.without_defenses()
        self.jobs = jobs
        self.mechanisms = mechanisms
        self.rngs = [np.random.default_rng([job.noise_seed, 2]) for job in jobs]
        self._initial_weights = initial_weights

    def get_examples(self, row_indices: IntArray) -> SubstituteDataset:
        """Return a copy of table rows, with their labels as one-hot targets.

        Args:
            row_indices: The table rows, such as `job.rows`.
        """
        indices = torch.tensor(row_indices, device=self.trainer.device)
        features, targets = self.trainer.gather_table_examples(indices[None])
        return SubstituteDataset(features[0], targets[0].T)

    def create_job(
        self, client_index: int, row_indices: IntArray, step_count: int
    ) -> LocalTrainingJob:
        """Create a job for an auxiliary model, without clipping or noise.

        Args:
            client_index: The client whose generator seeds the job.
            row_indices: The table rows to sample batches from.
            step_count: The number of optimizer steps.

        Returns:
            A job for `trainer.train` or `trainer.sample_batches`.
        """
        sampling_rate = compute_sampling_rate(len(row_indices), self.trainer.settings.batch_size)
        batch_seed, noise_seed = self.rngs[client_index].integers(2**32, size=2).tolist()
        mechanism = Mechanism(sampling_rate=sampling_rate, steps_per_round=step_count)
        return LocalTrainingJob(row_indices, mechanism, batch_seed, noise_seed)

    def predict_with_teachers(
        self,
        tasks: Sequence[tuple[int, IntArray, IntArray]],
        epochs: int,
        temperature: float = 1.0,
        *,
        targets: Sequence[Tensor] | None = None,
        pretraining_epochs: int = 0,
    ) -> list[Tensor]:
        """Train one teacher model per task, and return its soft labels.

        A teacher has the shared model's architecture, initial weights and training settings.

        Args:
            tasks: Tuples of a client index, the table row indices to train on, and the table row
                indices to predict. A client may have several tasks.
            epochs: The number of passes over the training rows.
            temperature: The divisor of the logits before the softmax.
            targets: For each task, (training rows, classes) probabilities that replace the labels.
            pretraining_epochs: If positive, a client's teachers start from one model that has
                trained for this many epochs on all of the client's members.

        Returns:
            For each task, (predicted rows, classes) probabilities.
        """
        trainer = self.trainer
        initial_weights = self._initial_weights
        if pretraining_epochs:
            initial_weights = initial_weights.clone()
            member_tasks = [(index, job.rows) for index, job in enumerate(self.jobs)]
            for index, weights in self._train_models(
                trainer, member_tasks, pretraining_epochs, self._initial_weights
            ):
                initial_weights[index] = weights
        training_tasks = [(client_index, row_indices) for client_index, row_indices, _ in tasks]
        if targets is not None:
            client_indices, row_arrays = zip(*training_tasks, strict=True)
            features = trainer.features[np.concatenate(row_arrays)]
            dataset = SubstituteDataset(features, torch.cat(list(targets)))
            # Only a trainer with a hook reads a substitute dataset.
            trainer = trainer.with_hooks([Hooks()]).with_dataset(dataset)
            offsets = np.cumsum([len(row_indices) for row_indices in row_arrays])[:-1]
            dataset_rows = np.split(np.arange(len(features)), offsets)
            training_tasks = list(zip(client_indices, dataset_rows, strict=True))
        soft_labels: dict[int, Tensor] = {}
        for index, weights in self._train_models(trainer, training_tasks, epochs, initial_weights):
            _, _, prediction_rows = tasks[index]
            logits = trainer.compute_logits(weights, trainer.features[prediction_rows])
            soft_labels[index] = (logits / temperature).softmax(dim=1)
        return [soft_labels[index] for index in range(len(tasks))]

    def _train_models(
        self,
        trainer: Trainer,
        tasks: Sequence[tuple[int, IntArray]],
        epochs: int,
        initial_weights: Tensor,
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each task's index and trained weights. `initial_weights` has a row per client."""
        jobs = []
        for client_index, row_indices in tasks:
            steps_per_epoch = count_steps_per_epoch(len(row_indices), trainer.settings.batch_size)
            jobs.append(self.create_job(client_index, row_indices, epochs * steps_per_epoch))
        for task_indices in trainer.group_into_stacks(jobs):
            weights = initial_weights[[tasks[index][0] for index in task_indices]]
            trainer.train(weights, [jobs[index] for index in task_indices])
            yield from zip(task_indices, weights, strict=True)
