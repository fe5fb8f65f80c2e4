"""One round of local training for a stack of clients, with or without DP-SGD."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.data.table import Table
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.tasks import create_task
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.backends.batches import Batch, gather_rows, sample_poisson_batches
from fedmia.training.backends.clipping import add_canaries
from fedmia.training.backends.network import (
    Network,
    create_network,
    predict_by_stack,
    predict_in_chunks,
    use_training_mode,
)
from fedmia.training.device import get_chunk_size, get_stack_capacity
from fedmia.training.feature_scale import FeatureScale
from fedmia.training.hooks import Hooks, SubstituteDataset
from fedmia.training.input_transform import (
    TRANSFORM_STATE,
    InputTransform,
    InputTransformTrainer,
    bind_feature_scale,
)
from fedmia.training.job import LocalTrainingJob
from fedmia.training.job_stack import Jobs, JobStack, create_column
from fedmia.training.optimizers import Sgd, create_optimizer
from fedmia.training.record_step import PrivateStep
from fedmia.training.settings import TrainingSettings
from fedmia.training.step import Step
from fedmia.training.streams import NoiseStreams

MEMORY_STATE = "memory"
"""The name of the client state that `Hooks.initial_memory` creates."""


class Trainer:
    """Holds a table on a device, and trains stacks of one model specification on its rows.

    Attributes:
        features: The table's (rows, features) float32 features.
        labels: The table's (rows,) `Table.targets`: class indices, or floats for other tasks.
        classes: The number of model outputs, which for classification is the number of classes.
        image_shape: (channels, height, width) for image data, otherwise None.
        feature_scale: The whole table's feature ranges.
        task: The loss function and target encoding.
        model_spec: The architecture of every model.
        settings: The `[training]` section.
        device: The device of all tensors.
        input_transform: The function that clients apply before the shared model, if any.
        hooks: The defenses whose hooks run in training, in call order.
    """

    def __init__(
        self,
        table: Table,
        model_spec: ModelSpec,
        settings: TrainingSettings,
        device: torch.device,
        input_transform: InputTransform | None = None,
        hooks: Sequence[Hooks] = (),
    ) -> None:
        self.model_spec = model_spec
        self.settings = settings
        self.device = device
        self.input_transform = bind_feature_scale(input_transform, table.features)
        self.hooks = hooks
        self.task = create_task(table)
        self.classes = self.task.output_size
        self.image_shape = table.image_shape
        self.feature_scale = FeatureScale(table)
        self._substitute_dataset: SubstituteDataset | None = None
        with warnings.catch_warnings(action="ignore"):  # Ray's arrays are read-only.
            self.features = torch.from_numpy(table.features).to(device)
            self.labels = torch.from_numpy(table.targets).to(device)
        # The batches depend on this value, so it must not depend on the stack or the executor.
        self._steps_per_chunk = min(64, 1 + 2**20 // min(settings.batch_size, len(table)))

    def to_device(self, device: torch.device, row_indices: IntArray | slice = slice(None)) -> Self:
        """Return a copy on `device` whose table holds only `row_indices`, renumbered from 0."""
        trainer = copy(self)
        trainer.features = self.features[row_indices].to(device)
        trainer.labels = self.labels[row_indices].to(device)
        trainer.device = device
        return trainer

    def without_defenses(self) -> Self:
        """Return a copy with no hooks and no input transform."""
        trainer = copy(self)
        trainer.input_transform = None
        trainer.hooks = ()
        return trainer

    def with_hooks(self, hooks: Sequence[Hooks]) -> Self:
        """Return a copy that runs `hooks` instead of the current hooks."""
        trainer = copy(self)
        trainer.hooks = hooks
        return trainer

    def with_dataset(self, dataset: SubstituteDataset) -> Self:
        """Return a copy for which `job.rows` indexes `dataset`. Reserves still index the table."""
        trainer = copy(self)
        trainer._substitute_dataset = dataset
        return trainer

    @property
    def dropout(self) -> float:
        """The largest dropout rate among the hooks."""
        return max((hook.dropout for hook in self.hooks), default=0)

    def gather_examples(self, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Read rows of the substitute dataset if there is one, otherwise of the table.

        Args:
            row_indices: (models, records).

        Returns:
            (models, records, features) features and (models, classes, records) targets.
        """
        dataset = self._substitute_dataset
        if dataset is None:
            return self.gather_table_examples(row_indices)
        features = gather_rows(dataset.features, row_indices)
        return features, gather_rows(dataset.targets, row_indices).mT

    def gather_table_examples(self, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Like `gather_examples`, but always read the table."""
        targets = self.task.encode_targets(gather_rows(self.labels, row_indices))
        return gather_rows(self.features, row_indices), targets

    def group_into_stacks(self, jobs: Jobs) -> Iterator[list[int]]:
        """Yield the job indices of each stack for `train`, sorted by cost to minimize padding."""
        jobs = JobStack.from_jobs(jobs, self.device)
        batch_sizes = jobs.expected_batch_sizes
        pending_indices = np.lexsort((-batch_sizes, -jobs.step_counts))
        while len(pending_indices):
            batch_size = batch_sizes[pending_indices[0]]
            capacity = get_stack_capacity(self.model_spec, batch_size, self.device)
            stack_count = math.ceil(len(pending_indices) / capacity)
            stack_size = math.ceil(len(pending_indices) / stack_count)
            yield pending_indices[:stack_size].tolist()
            pending_indices = pending_indices[stack_size:]

    def train(
        self,
        weights: Tensor,
        jobs: Jobs,
        client_states: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Train a stack for one round.

        Args:
            weights: (jobs, size), updated in place.
            jobs: One stack from `group_into_stacks`: step counts must not increase.
            client_states: (jobs, state_size) tensors under `TRANSFORM_STATE` and `MEMORY_STATE`,
                updated in place.
        """
        jobs = JobStack.from_jobs(jobs, self.device)
        states = client_states or {}
        with use_training_mode(
            self.model_spec, int(jobs.batch_seeds[0]), self.device, has_hooks=bool(self.hooks)
        ):
            step_class = PrivateStep if jobs.is_clipped else Step
            step = step_class(self, jobs, weights, states.get(MEMORY_STATE)) if self.hooks else None
            needs_snapshot = step or jobs.proximal_mus.any()
            initial_weights = weights.clone() if needs_snapshot else weights
            if step:
                step.run_hooks("begin_round")
            self._run_steps(weights, jobs, initial_weights, states.get(TRANSFORM_STATE), step)
            if step:
                step.end_round(initial_weights)

    def _run_steps(
        self,
        weights: Tensor,
        jobs: JobStack,
        initial_weights: Tensor,
        transform_weights: Tensor | None,
        step: Step | None,
    ) -> None:
        device = self.device
        # Dividing by the expected batch size keeps the actual batch size private.
        batch_sizes = jobs.expected_batch_sizes
        divisors = create_column(batch_sizes, device)
        is_clipped = jobs.is_clipped
        clips = create_column(jobs.clips, device)
        noise = None
        if jobs.noise_deviations.any():
            noise = NoiseStreams(jobs.noise_seeds, jobs.noise_deviations / batch_sizes, device)
        rates = None if jobs.learning_rates is None else create_column(jobs.learning_rates, device)
        optimizer = create_optimizer(self.settings, weights, rates)
        proximal_mu = create_column(jobs.proximal_mus, device) if jobs.proximal_mus.any() else None
        transform = None
        if self.input_transform and transform_weights is not None:
            transform = self.input_transform.create_trainer(transform_weights, self.settings)
        audited_jobs = _list_audited_jobs(jobs)
        # Plain SGD can add each layer's product to the weights, and skip two passes over them.
        is_direct = (
            isinstance(optimizer, Sgd)
            and isinstance(self.model_spec, MlpSpec)
            and not (noise or step or audited_jobs or proximal_mu is not None)
        )
        gradient = weights if is_direct else torch.empty_like(weights)
        model_count = None
        for batch in self.sample_batches(jobs):
            if len(batch.rows) != model_count:
                model_count = len(batch.rows)
                weights = weights[:model_count]
                gradient = gradient[:model_count]
                divisors = divisors[:model_count]
                clips = clips[:model_count]
                network = create_network(
                    self.model_spec,
                    weights,
                    is_clipped=is_clipped,
                    has_input_transform=bool(transform),
                )
                gradient_views = network.split_parameters(gradient)
                if step and self.dropout:
                    cast(DenseStack, network).mask_sampler = step.sample_dropout_mask
            if step:
                step.begin_step(batch)
            if noise:
                noise.fill(gradient)
            elif not is_direct:
                gradient.zero_()
            scale = (step or batch).record_mask / divisors
            backward_state = self._backpropagate(network, batch.rows, transform, scale, step)
            clip = clips if is_clipped else None
            if is_direct:
                scale *= -self.settings.learning_rate
            network.add_gradient_sum(gradient_views, backward_state, scale=scale, clip=clip)
            if is_direct:
                continue
            for model_index, job, rng in audited_jobs:
                if model_index < len(gradient):
                    model_clip = None if clip is None else clip[model_index]
                    add_canaries(gradient[model_index], job, rng, model_clip)
            if proximal_mu is not None:
                # The proximal term depends on no record, so it is not clipped.
                trainable = slice(model_count), slice(self.model_spec.trained_size)
                update = weights[trainable] - initial_weights[trainable]
                gradient[trainable].addcmul_(update, proximal_mu[:model_count])
            if step:
                step.run_hooks("change_gradient", gradient)
            optimizer.step(weights, gradient)
            if step:
                step.run_hooks("after_step")

    def train_input_transforms(
        self,
        weights: Tensor,
        jobs: Jobs,
        transform_weights: Tensor,
        settings: TrainingSettings,
    ) -> None:
        """Train only the input transforms, against frozen shared models and without hooks.

        Args:
            weights: The (jobs, size) shared models; not modified.
            jobs: Jobs with equal step counts.
            transform_weights: (jobs, transform_size), updated in place.
            settings: The transforms' optimizer settings.
        """
        jobs = JobStack.from_jobs(jobs, self.device)
        stack_size = len(jobs) if self.model_spec.is_stacked else 1
        for start in range(0, len(jobs), stack_size):
            stack = slice(start, start + stack_size)
            divisors = create_column(jobs[stack].expected_batch_sizes, self.device)
            with use_training_mode(self.model_spec, int(jobs.batch_seeds[start]), self.device):
                # A copy, because a forward pass updates a module's running statistics.
                network = create_network(
                    self.model_spec, weights[stack].clone(), has_input_transform=True
                )
                transform = cast(InputTransform, self.input_transform).create_trainer(
                    transform_weights[stack], settings
                )
                for batch in self.sample_batches(jobs[stack]):
                    scale = batch.record_mask / divisors
                    self._backpropagate(network, batch.rows, transform, scale)

    def sample_batches(self, jobs: Jobs) -> Iterator[Batch]:
        """Yield the Poisson batch of each step for `jobs`, whose step counts must not increase."""
        return sample_poisson_batches(
            JobStack.from_jobs(jobs, self.device),
            self._steps_per_chunk,
            round_widths=self.model_spec.is_stacked,
        )

    def compute_gradient_sum(self, weights: Tensor) -> Tensor:
        """Return the loss gradient at (size,) `weights`, summed over the untransformed table."""
        gradient_sum = torch.zeros_like(weights)
        with use_training_mode(self.model_spec, 0, self.device):
            network = create_network(self.model_spec, weights[None].clone())
            for row_indices in torch.split(
                torch.arange(len(self.labels), device=self.device),
                get_chunk_size(self.model_spec, self.device),
            ):
                scale = torch.ones(1, len(row_indices), device=self.device)
                backward_state = self._backpropagate(network, row_indices[None], None, scale)
                gradient_views = network.split_parameters(gradient_sum[None])
                network.add_gradient_sum(gradient_views, backward_state, scale=scale, clip=None)
        return gradient_sum

    def compute_logits(self, weights: Tensor, features: Tensor) -> Tensor:
        """Return (rows, classes) logits for (size,) `weights` and (rows, features) `features`."""
        return predict_in_chunks(self.model_spec, weights, features).T

    def iterate_logits(
        self, weights: Tensor, row_indices: IntArray | None = None
    ) -> Iterator[FloatArray]:
        """Yield each model's (rows, classes) logits on the host.

        Args:
            weights: (models, size).
            row_indices: The (models, rows) table rows of each model; by default the whole table.
        """
        rows = None if row_indices is None else torch.from_numpy(row_indices).to(self.device)
        for logits in predict_by_stack(self.model_spec, weights, self.features, rows):
            yield from logits.cpu().numpy().mT

    def _backpropagate(
        self,
        network: Network,
        row_indices: Tensor,
        transform: InputTransformTrainer | None,
        scale: Tensor,
        step: Step | None = None,
    ) -> Any:
        """Run the forward and backward pass, update `transform`, and return the backward state."""
        features = step.features if step else gather_rows(self.features, row_indices)
        logits = network.forward(transform.transform_batch(features) if transform else features)
        if step:
            logit_gradients = step.compute_logit_gradients(logits)
        else:
            labels = gather_rows(self.labels, row_indices)
            logit_gradients = self.task.compute_label_gradients(logits, labels)
        backward_state = network.backward(logit_gradients)
        if transform:
            transform.update_weights(network.compute_input_gradients(backward_state), scale)
        return backward_state


def _list_audited_jobs(jobs: JobStack) -> list[tuple[int, LocalTrainingJob, np.random.Generator]]:
    """Return the index of each job with canaries, the job, and the generator that samples them."""
    indices = np.flatnonzero(() if jobs.canaries is None else jobs.canaries)
    return [
        (int(index), job, np.random.default_rng(job.batch_seed))
        for index, job in zip(indices, jobs[indices].to_jobs() if len(indices) else (), strict=True)
    ]
