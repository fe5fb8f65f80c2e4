"""The state that a defense's hooks read and modify during one round of local training."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.errors import TrainingError
from fedmia.training.backends.batches import Batch, gather_rows
from fedmia.training.backends.network import create_network
from fedmia.training.hooks import Hooks
from fedmia.training.job_stack import Jobs, JobStack, create_column
from fedmia.training.small_networks import apply_hidden_layers
from fedmia.training.streams import RandomStreams

if TYPE_CHECKING:
    from fedmia.training.trainer import Trainer


__all__ = ["Batch", "Step", "require_tensor"]


class Step:
    """The argument of the training hooks: one round of local training for a stack of clients.

    The first axis of every tensor, `models`, has one entry per client that is still training.
    Clients with fewer local steps come last and leave the stack when they finish, so slice a tensor
    from an earlier step with `[: len(step.weights)]`. `begin_round`, `end_round` and
    `change_update` get all models.

    Batches are Poisson samples, padded to a common length `records` that varies between steps. A
    client's batch may be empty. Take random numbers from `uniform`, `normal` or `rngs`, which are
    seeded per client and round; they do not depend on the stack or its padding.

    Under record-level DP, `features`, `targets` and `record_mask` exist only in `change_batch` and
    `change_losses`, where `weights`, `client_state`, `round_state` and `record_mask` are read-only.

    Attributes:
        features: The batch's (models, records, features) float32 encoded features; images are
            flattened. `change_batch` may modify or replace it. Not set in `begin_round`.
        targets: The batch's (models, classes, records) class probabilities, initially one-hot
            unless `prepare` supplied them. `change_batch` may modify or replace it, keeping the
            sum over classes at 1. Not set in `begin_round`.
        record_mask: (models, records) float32: 1 for a record, and 0 for the padding that follows
            a client's records. Padding does not contribute to the gradient. Not set in
            `begin_round`.
        number: The index of the local step in this round, from 0. It is -1 in `begin_round`.
        round_state: A dictionary for the hooks' state, empty at the start of each round. All
            defenses of a combination share it.
        settings: The `[training]` section: `optimizer`, `learning_rate` and `batch_size`.
        model_spec: The model's specification: `size` is the length of a weight vector,
            `trained_size` the length of its trainable prefix, `features` the input width, and
            `shapes` maps parameter names to shapes, in vector order.
        image_shape: (channels, height, width) for image data, otherwise None.
    """

    features: Tensor
    targets: Tensor
    record_mask: Tensor
    _tracked_weights: Tensor | None = None
    """The autograd leaf of this step's `compute_hidden_outputs` calls."""
    _hidden_gradient: Tensor | None = None
    """The gradient of the summed losses with respect to `_tracked_weights`."""

    def __init__(
        self,
        trainer: Trainer,
        jobs: Jobs,
        weights: Tensor,
        client_state: Tensor | None,
    ) -> None:
        # `record_step._SHARED_ATTRIBUTES` names the attributes that isolated hooks may read.
        self._trainer = trainer
        self._jobs = JobStack.from_jobs(jobs, weights.device)
        self._hooks = trainer.hooks
        self.settings = trainer.settings
        self.model_spec = trainer.model_spec
        self.image_shape = trainer.image_shape
        self._feature_spans = weights.new_tensor(trainer.feature_scale.spans)
        self._all_weights = weights
        self._weights = weights
        self._all_client_state = client_state
        self._client_state = client_state
        self.number = -1
        self.round_state: dict[str, Any] = {}

    @property
    def weights(self) -> Tensor:
        """The (models, size) flat weights, with any running statistics last.

        Modify it in place or assign to it; assignment copies in place. Clone it to keep a snapshot.
        """
        return self._weights

    @weights.setter
    def weights(self, value: Tensor) -> None:
        self._weights.copy_(value)

    @property
    def trained(self) -> Tensor:
        """A (models, trained_size) view of `weights`, without buffers such as running statistics.

        Modify it in place or assign to it; assignment copies in place.
        """
        return self._weights[:, : self.model_spec.trained_size]

    @trained.setter
    def trained(self, value: Tensor) -> None:
        self.trained.copy_(value)

    @property
    def client_state(self) -> Tensor | None:
        """The (models, state_size) vectors from `Defense.initial_memory`, or None without it.

        Changes persist across rounds. Modify it in place or assign to it; assignment copies in
        place.
        """
        return self._client_state

    @client_state.setter
    def client_state(self, value: Tensor) -> None:
        cast(Tensor, self._client_state).copy_(value)

    @property
    def is_last(self) -> Tensor:
        """A (models,) boolean tensor: whether this is the model's last step of the round."""
        return self._step_counts[: len(self.weights)] == self.number + 1

    @property
    def has_finishing_client(self) -> bool:
        """Whether any entry of `is_last` is true in this step, without a read from the device."""
        return bool(self._jobs.step_counts[len(self.weights) - 1] == self.number + 1)

    @property
    def member_counts(self) -> Tensor:
        """The (models, 1) float32 number of rows that each client trains on."""
        return self._member_counts[: len(self.weights)]

    @property
    def feature_spans(self) -> Tensor:
        """The (features,) range of each feature over the table; 1 under min-max scaling.

        Multiply a distance or a noise deviation by it to make it independent of `data.scaling`.
        """
        return self._feature_spans

    @cached_property
    def rngs(self) -> list[np.random.Generator]:
        """One NumPy generator per client, for distributions other than `uniform` and `normal`.

        The list does not shrink with the stack: use `step.rngs[: len(step.weights)]`.
        """
        return [np.random.default_rng([seed, 1]) for seed in self._jobs.noise_seeds.tolist()]

    def uniform(self, *shape: int, by_record: bool = False) -> Tensor:
        """Sample from the uniform distribution on [0, 1), independently for each model.

        Args:
            *shape: The shape for one model, with at least one dimension; with `by_record`, the
                shape for one record, which may be empty.
            by_record: Whether to sample for each record of the batch. Use it instead of passing
                the record count in `shape`, which record-level DP rejects.

        Returns:
            (models, *shape), or with `by_record` (models, records, *shape). Padding may be 0.
        """
        return self._sample_random("uniform", shape, by_record)

    def normal(self, *shape: int, by_record: bool = False) -> Tensor:
        """Sample from the standard normal distribution, independently for each model.

        Args:
            *shape: As for `uniform`. `step.normal(step.trained.shape[1])` matches `trained`.
            by_record: As for `uniform`. `step.normal(step.features.shape[2], by_record=True)`
                matches `features`.

        Returns:
            (models, *shape), or with `by_record` (models, records, *shape). Padding may be 0.
        """
        return self._sample_random("normal", shape, by_record)

    def mean(self, values: Tensor) -> Tensor:
        """Average over each model's batch, without the padding.

        A hook that calls it couples records, so it may not set `keeps_records_apart`.

        Args:
            values: (models, records).

        Returns:
            (models, 1), which is 0 for an empty batch.
        """
        sums = (values * self.record_mask).sum(1, keepdim=True)
        return sums / self.record_mask.sum(1, keepdim=True).clamp(min=1)

    @staticmethod
    def reorder_records(values: Tensor, order: Tensor) -> Tensor:
        """Gather each model's records in a separate order.

        Args:
            values: (models, records, ...). For the targets, pass `step.targets.mT`.
            order: (models, records) indices into the record axis.

        Returns:
            A new tensor whose entry `[m, r]` is `values[m, order[m, r]]`.
        """
        offsets = torch.arange(0, order.numel(), order.shape[1], device=order.device)
        return gather_rows(values.flatten(0, 1), order + offsets[:, None])

    def reserve(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        """Sample, with replacement, from each client's rows that are never trained on or attacked.

        The defense must set `uses_reserve = True`, and the scenario a positive `game.reserve`.

        Args:
            count: The number of rows per client; by default one per record of the batch.

        Returns:
            (models, count, features) features and (models, classes, count) one-hot targets.
        """
        row_indices, offsets, row_counts = self._reserves
        model_count = len(self.weights)
        uniform = self.uniform(by_record=True) if count is None else self.uniform(count)
        indices = offsets[:model_count] + (uniform * row_counts[:model_count]).long()
        return self._trainer.gather_table_examples(row_indices[indices])

    def predict(self, features: Tensor) -> Tensor:
        """Run each model at its current weights, without dropout, autograd or an input transform.

        Args:
            features: (models, rows, features), for any number of rows.

        Returns:
            (models, classes, rows) logits.
        """
        with torch.no_grad():
            return create_network(self.model_spec, self.weights).predict(features)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the task's loss, which for classification is the cross-entropy.

        Args:
            outputs: (models, classes, rows), as from `predict`.
            targets: (models, classes, rows), as from `reserve`.

        Returns:
            (models, rows) losses.
        """
        return self._trainer.task.compute_losses(outputs, targets)

    def compute_hidden_outputs(self, features: Tensor) -> list[Tensor]:
        """Run the hidden layers with autograd, for a penalty on them in `change_losses`.

        It requires the built-in MLP or CNN, and applies no dropout. Record-level DP rejects it,
        because its gradient is not clipped, and so does a defense with an input transform.

        Args:
            features: (models, rows, features), for any number of rows.

        Returns:
            Each hidden layer's (models, rows, units) outputs, after its ReLU and any pooling.
        """
        if not self.model_spec.is_stacked or self._trainer.input_transform:
            raise TrainingError(
                "step.compute_hidden_outputs requires the built-in mlp or cnn model, without an "
                "input transform"
            )
        if self._tracked_weights is None:
            self._tracked_weights = self.weights.detach().requires_grad_()
        return apply_hidden_layers(self.model_spec, self._tracked_weights, features)

    def sample_dropout_mask(self, unit_count: int) -> Tensor:
        """Sample (models, records, unit_count) dropout factors: 0, or 1 / (1 − `Defense.dropout`).

        The trainer calls it for each hidden layer; a hook need not.
        """
        keep_probability = 1 - self._trainer.dropout
        return (self.uniform(unit_count, by_record=True) < keep_probability) / keep_probability

    def begin_step(self, batch: Batch) -> None:
        """Load `batch` and run the `change_batch` hooks. For the trainer, not for hooks."""
        self.number += 1
        self.record_mask = batch.record_mask
        self._resize_stack(len(batch.rows))
        self.features, self.targets = self._trainer.gather_examples(batch.rows)
        for hook in self._hooks:
            if hook.overrides_hook("change_batch"):
                self._apply_change_batch(hook)

    def compute_logit_gradients(self, logits: Tensor) -> Tensor:
        """Run the `change_losses` hooks and differentiate. For the trainer, not for hooks.

        Args:
            logits: (models, classes, records).

        Returns:
            The gradient of the summed losses with respect to `logits`.
        """
        loss_hooks = [hook for hook in self._hooks if hook.overrides_hook("change_losses")]
        if not loss_hooks:
            return self._trainer.task.compute_output_gradients(logits, self.targets)
        self._tracked_weights = None
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            losses = self.compute_losses(logits, self.targets)
            for hook in loss_hooks:
                losses = self._apply_change_losses(hook, logits, losses)
            loss_sum = (losses * self.record_mask).sum()
            if self._tracked_weights is None:
                return torch.autograd.grad(loss_sum, logits)[0]
            logit_gradients, self._hidden_gradient = torch.autograd.grad(
                loss_sum, [logits, self._tracked_weights], materialize_grads=True
            )
            return logit_gradients

    def run_hooks(self, method_name: str, *arguments: Tensor) -> None:
        """Call the in-place hook `method_name` of every defense. For the trainer, not for hooks.

        Raises:
            TrainingError: If a hook returns a value other than None or its in-place operand.
        """
        if method_name == "change_gradient" and self._hidden_gradient is not None:
            [gradient] = arguments
            gradient.addcdiv_(self._hidden_gradient, self._expected_batch_sizes[: len(gradient)])
            self._hidden_gradient = None
        for hook in self._hooks:
            self._call_in_place(hook, method_name, *arguments)

    def end_round(self, sent: Tensor) -> None:
        """Run the `end_round` and `change_update` hooks. For the trainer, not for hooks.

        Args:
            sent: The (models, size) weights at the start of the round.
        """
        self._resize_stack(len(self._jobs))
        self.run_hooks("end_round")
        self.run_hooks("change_update", sent[:, : self.model_spec.trained_size])

    def _apply_change_batch(self, hook: Hooks) -> None:
        self._call_in_place(hook, "change_batch")

    def _apply_change_losses(self, hook: Hooks, logits: Tensor, losses: Tensor) -> Tensor:
        changed_losses = hook.change_losses(self, logits, losses)
        require_tensor(changed_losses, losses.shape, f"{hook.hook_name}.change_losses")
        return changed_losses

    def _call_in_place(self, hook: Hooks, method_name: str, *arguments: Tensor) -> None:
        result = getattr(hook, method_name)(self, *arguments)
        if result is None:
            return
        # An in-place operation returns its operand.
        operands_by_hook: dict[str, Sequence[object]] = {
            "change_batch": [vars(self).get("features"), vars(self).get("targets")],
            "change_gradient": list(arguments),
        }
        operands = operands_by_hook.get(method_name, [self.weights])
        if not any(_shares_storage(result, operand) for operand in operands):
            raise TrainingError(
                f"{hook.hook_name}.{method_name} returned a value, which would be ignored; change "
                f"the tensors in place, as in step.trained.copy_(value), and return None"
            )

    def _resize_stack(self, model_count: int) -> None:
        self._weights = self._all_weights[:model_count]
        self._client_state = (
            None if self._all_client_state is None else self._all_client_state[:model_count]
        )

    def _sample_random(self, distribution: str, shape: tuple[int, ...], by_record: bool) -> Tensor:
        out, counts = self._allocate_samples(shape, by_record)
        fill = self._streams.fill_normal if distribution == "normal" else self._streams.fill_uniform
        fill(out, counts)
        return out

    def _allocate_samples(
        self, shape: tuple[int, ...], by_record: bool
    ) -> tuple[Tensor, list[int]]:
        """Return a zero tensor, and for each model the length of axis 1 to fill."""
        if not by_record:
            return self.weights.new_zeros(len(self.weights), *shape), [shape[0]] * len(self.weights)
        counts = self.record_mask.sum(dim=1).long().tolist() if self._streams.is_per_model else []
        return self.weights.new_zeros(*self.record_mask.shape, *shape), counts

    @cached_property
    def _streams(self) -> RandomStreams:
        return RandomStreams([int(rng.integers(2**32)) for rng in self.rngs], self.weights.device)

    @cached_property
    def _step_counts(self) -> Tensor:
        return create_column(self._jobs.step_counts, self.weights.device)[:, 0]

    @cached_property
    def _member_counts(self) -> Tensor:
        return create_column(self._jobs.member_counts, self.weights.device)

    @cached_property
    def _expected_batch_sizes(self) -> Tensor:
        return create_column(self._jobs.expected_batch_sizes, self.weights.device)

    @cached_property
    def _reserves(self) -> tuple[Tensor, Tensor, Tensor]:
        """The concatenated reserve row indices, and each client's offset and count in them."""
        reserves = self._jobs.reserves
        columns = np.stack([reserves.offsets, reserves.counts])[..., None]
        offsets, row_counts = torch.from_numpy(columns).to(reserves.pool.device)
        return reserves.pool, offsets, row_counts


def require_tensor(value: object, shape: Sequence[int], function_name: str) -> None:
    """Raise a `TrainingError` unless a hook's return value is a tensor of `shape`."""
    actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    if actual != tuple(shape):
        raise TrainingError(
            f"{function_name} must return a tensor of shape {tuple(shape)}, got {actual}"
        )


def _shares_storage(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return first is second or (
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    )
