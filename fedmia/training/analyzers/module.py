"""Per-record gradient statistics for any module, from gradients materialized in chunks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.tasks import Task
from fedmia.tasks.classification import Classification
from fedmia.tasks.language_model import LanguageModel
from fedmia.tasks.regression import Regression
from fedmia.training.backends.module.runner import get_runner
from fedmia.training.backends.network import predict_in_chunks

_MAX_GRADIENT_VALUES_PER_CHUNK = 2**23
_MAX_ROWS_PER_CHUNK = 256


def create_model_task(model_spec: ModelSpec) -> Task:
    """Return the task whose loss `model_spec` trains on. Only regression has a single output."""
    output_size = model_spec.widths[-1] if isinstance(model_spec, MlpSpec) else model_spec.classes
    if isinstance(model_spec, PretrainedSpec) and model_spec.is_language_model:
        return LanguageModel(output_size)
    return Regression() if output_size == 1 else Classification(output_size)


class ModuleGradientAnalyzer:
    """Computes the statistics of `DenseGradientAnalyzer` for any module, in evaluation mode.

    A scaled gradient is the loss gradient divided by its scale from
    `Task.compute_unit_gradients`, such as 1 − p. It does not underflow for a confident model.
    """

    def __init__(self, model_spec: TorchModuleSpec | PretrainedSpec, weights: Tensor) -> None:
        self._model_spec = model_spec
        self._weights = weights
        self._task = create_model_task(model_spec)

    def compute_pairwise_statistics(
        self, updates: Tensor, features: Tensor, labels: Tensor
    ) -> Tensor:
        """Return (updates, records, 3) statistics for every pair of an update and a record."""
        trainable_updates = updates[:, : self._model_spec.trained_size]
        directions = torch.nn.functional.normalize(trainable_updates, dim=1, eps=1e-30)
        cosines = []
        norms = []
        for projections, scaled_norms, scales in self._project_gradients(
            directions, features, labels
        ):
            cosines.append(torch.where(scaled_norms > 0, projections / scaled_norms, 0))
            norms.append(scaled_norms * scales)
        losses = torch.stack(
            [self.compute_losses(self._weights - update, features, labels) for update in updates]
        )
        return torch.stack([losses, torch.cat(cosines, 1), torch.cat(norms).expand_as(losses)], 2)

    def compute_matched_statistics(
        self, updates: Tensor, owner_indices: IntArray, features: Tensor, labels: Tensor
    ) -> Tensor:
        """Return (records, 3) statistics, each for `updates[owner_indices[record]]`."""
        statistics = features.new_empty(len(labels), 3)
        for owner_index in np.unique(owner_indices).tolist():
            row_indices = torch.from_numpy(np.flatnonzero(owner_indices == owner_index)).to(
                labels.device
            )
            statistics[row_indices] = self.compute_pairwise_statistics(
                updates[owner_index, None], features[row_indices], labels[row_indices]
            )[0]
        return statistics

    def compute_losses(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the (records,) losses at (size,) `weights`."""
        logits = self._compute_logits(weights, features)
        return self._task.compute_label_losses(logits, labels[None])[0]

    def compute_layer_norms(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (records, parameters) scaled gradient norms, and (records, 1) feature norms.

        A module's activations are not recorded, so its features replace the layer inputs.
        """
        norms = [
            torch.stack([torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients], 1)
            for gradients, _ in self._compute_scaled_gradients(features, labels)
        ]
        return torch.cat(norms), torch.linalg.vector_norm(features, dim=1, keepdim=True)

    def _compute_scaled_gradients(
        self, features: Tensor, labels: Tensor
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield, per chunk of records, each parameter's scaled gradients, and the scales."""
        scales, logit_gradients = self._task.compute_unit_gradients(
            self._compute_logits(self._weights, features), labels[None]
        )
        runner = get_runner(self._model_spec, features.device, "eval")
        for chunk in self._list_chunks(len(labels)):
            runner.bind_weights(self._weights.clone())
            _, backward = runner.forward_records(features[chunk])
            yield backward(logit_gradients[0].T[chunk]), scales[0, chunk]

    def _list_chunks(self, row_count: int) -> list[slice]:
        row_capacity = _MAX_GRADIENT_VALUES_PER_CHUNK // self._model_spec.size
        chunk_size = max(1, min(_MAX_ROWS_PER_CHUNK, row_capacity))
        return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]

    def _project_gradients(
        self, directions: Tensor, features: Tensor, labels: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield, per chunk, the scaled gradients' projections on `directions`, norms and scales."""
        for gradients, scales in self._compute_scaled_gradients(features, labels):
            flat_gradients = torch.cat(gradients, dim=1)
            norms = torch.linalg.vector_norm(flat_gradients, dim=1)
            yield directions @ flat_gradients.T, norms, scales

    def _compute_logits(self, weights: Tensor, features: Tensor) -> Tensor:
        return predict_in_chunks(self._model_spec, weights, features)[None]
