"""Per-record gradient statistics for an MLP, without materializing per-record gradients."""

import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.tasks import Task
from fedmia.training.analyzers.convolution import ConvolutionGradientAnalyzer
from fedmia.training.analyzers.module import ModuleGradientAnalyzer, create_model_task
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.backends.batched.products import compute_product
from fedmia.training.backends.batches import gather_rows
from fedmia.training.device import get_stack_capacity
from fedmia.training.tiles import map_by_owner

_CPU_ROWS_PER_CHUNK = 512


class DenseGradientAnalyzer:
    """Compares records with model updates, at the weights θ of one round.

    For an update U, a record has three statistics on the last axis: its loss at θ − U, the cosine
    between U and its gradient at θ, and the norm of that gradient. In every method, `updates` is
    (updates, size), `features` is (records, features) and `labels` is (records,).
    """

    def __init__(self, model_spec: MlpSpec, weights: Tensor) -> None:
        self._model_spec = model_spec
        self._weights = weights
        self._task = create_model_task(model_spec)

    def compute_pairwise_statistics(
        self, updates: Tensor, features: Tensor, labels: Tensor
    ) -> Tensor:
        """Return (updates, records, 3) statistics for every pair of an update and a record."""
        chunk_size = _CPU_ROWS_PER_CHUNK if features.is_cpu else len(features)
        statistics = features.new_empty(len(updates), len(features), 3)
        chunks = [slice(start, start + chunk_size) for start in range(0, len(features), chunk_size)]
        chunk_gradients = [
            self._compute_gradients(features[None, chunk], labels[None, chunk]) for chunk in chunks
        ]
        capacity = self._get_capacity(min(chunk_size, len(features)))
        for stack, out in zip(
            torch.split(updates, capacity), torch.split(statistics, capacity), strict=True
        ):
            update_stack = _UpdateStack(self._model_spec, self._weights, stack)
            for chunk, gradients in zip(chunks, chunk_gradients, strict=True):
                out[:, chunk] = gradients.compute_statistics(update_stack)
        return statistics

    def compute_matched_statistics(
        self, updates: Tensor, owner_indices: IntArray, features: Tensor, labels: Tensor
    ) -> Tensor:
        """Return (records, 3) statistics, each for `updates[owner_indices[record]]`."""

        def analyze_tiles(tile_owners: Tensor, row_indices: Tensor) -> Tensor:
            tile_updates = gather_rows(updates, tile_owners)
            update_stack = _UpdateStack(self._model_spec, self._weights, tile_updates)
            tile_features = gather_rows(features, row_indices)
            gradients = self._compute_gradients(tile_features, labels[row_indices])
            return gradients.compute_statistics(update_stack)

        return map_by_owner(
            analyze_tiles,
            owner_indices,
            get_tile_capacity=self._get_capacity,
            device=features.device,
        )

    def compute_losses(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the (records,) losses at (size,) `weights`."""
        logits = DenseStack(self._model_spec, weights[None]).forward(features[None])
        return self._task.compute_label_losses(logits, labels[None])[0]

    def select_input_weights(self, stack: Tensor) -> Tensor:
        """Return the first layer's (models, units, features) matrices in (models, size) `stack`."""
        return self._model_spec.split_layers(stack)[0][0]

    def compute_layer_norms(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (records, layers) norms of each layer's gradient and of its inputs.

        The gradient is divided by its scale from `Task.compute_unit_gradients`.
        """
        network = DenseStack(self._model_spec, self._weights[None])
        _, logit_gradients = self._task.compute_unit_gradients(
            network.forward(features[None]), labels[None]
        )
        input_norms, output_norms = (
            torch.stack([torch.linalg.vector_norm(tensor[0], dim=1) for tensor in tensors], dim=1)
            for tensors in (network.inputs, network.backward(logit_gradients))
        )
        return (input_norms.square() + 1).sqrt() * output_norms, input_norms

    def _compute_gradients(self, features: Tensor, labels: Tensor) -> "_FactoredGradients":
        return _FactoredGradients(self._model_spec, self._task, self._weights, features, labels)

    def _get_capacity(self, row_count: int) -> int:
        return get_stack_capacity(self._model_spec, row_count, self._weights.device)


class _UpdateStack:
    def __init__(self, model_spec: MlpSpec, weights: Tensor, updates: Tensor) -> None:
        self.update_layers = model_spec.split_layers(updates)
        self.norms = torch.linalg.vector_norm(updates, dim=1, keepdim=True)
        self.updated_model_layers = model_spec.split_layers(weights - updates)


class _FactoredGradients:
    """The gradients of (tiles, records) records, as each layer's inputs and output gradients."""

    def __init__(
        self, model_spec: MlpSpec, task: Task, weights: Tensor, features: Tensor, labels: Tensor
    ) -> None:
        shape = labels.shape
        self._labels = labels
        self._task = task
        network = DenseStack(model_spec, weights[None])
        logits = network.forward(features.flatten(0, 1)[None], store_first_outputs=True)
        scales, logit_gradients = task.compute_unit_gradients(logits, labels.view(1, -1))
        output_gradients = network.backward(logit_gradients)
        # Divided by `scales`, like `output_gradients`.
        self._scaled_norms = network.compute_gradient_norms(output_gradients).view(shape)
        self._norms = self._scaled_norms * scales.view(shape)
        self._inputs = [inputs[0].view(*shape, -1) for inputs in network.inputs]
        self._output_gradients = [
            gradient[0].view(*shape, -1).contiguous() for gradient in output_gradients
        ]
        self._first_outputs = network.first_outputs.reshape(*shape, -1)

    def compute_statistics(self, updates: _UpdateStack) -> Tensor:
        """Return (updates, records, 3), for one update per tile or any number for a single tile."""
        update_count = len(updates.norms)
        output_deltas = [
            compute_product(inputs.expand(update_count, -1, -1), matrix.mT, bias)
            for inputs, (matrix, bias) in zip(self._inputs, updates.update_layers, strict=True)
        ]
        # The first layer, usually the widest, needs no second product for the updated model.
        outputs = self._first_outputs - output_deltas[0]
        for matrix, bias in updates.updated_model_layers[1:]:
            outputs = compute_product(outputs.relu_(), matrix.mT, bias)
        losses = self._task.compute_label_losses(
            outputs.mT.contiguous(), self._labels.expand(update_count, -1)
        )
        layer_products = [
            delta.mul_(gradient).sum(dim=2)
            for delta, gradient in zip(output_deltas, self._output_gradients, strict=True)
        ]
        inner_products = torch.stack(layer_products).sum(dim=0)
        norm_products = self._scaled_norms * updates.norms
        cosines = torch.where(norm_products > 0, inner_products / norm_products, 0)
        return torch.stack([losses, cosines, self._norms.expand(update_count, -1)], 2)


GradientAnalyzer = DenseGradientAnalyzer | ModuleGradientAnalyzer


def create_analyzer(model_spec: ModelSpec, weights: Tensor) -> GradientAnalyzer:
    """Create the fastest analyzer that supports `model_spec`, at (size,) `weights`."""
    if isinstance(model_spec, MlpSpec):
        return DenseGradientAnalyzer(model_spec, weights)
    if isinstance(model_spec, PretrainedSpec):
        from fedmia.training.analyzers.pretrained import PretrainedGradientAnalyzer  # Optional.

        return PretrainedGradientAnalyzer(model_spec, weights)
    if model_spec.is_stacked:
        return ConvolutionGradientAnalyzer(model_spec, weights)
    return ModuleGradientAnalyzer(model_spec, weights)
