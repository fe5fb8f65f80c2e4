"""Calibrates a record's margin by a regression on its features (after Bertran et al. 2023)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.linalg import cholesky, lapack
from threadpoolctl import threadpool_limits

from fedmia.attacks.base import Attack, History
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.views import ModelView
from fedmia.tasks.base import ALL_TASKS, TaskName

_MAX_SUPPORT_SIZE = 1500
_RIDGE_PENALTY = 0.3
_CROSS_CLASS_KERNEL_FACTOR = 0.1


class Quantile(Attack):
    """(margin − μ)/σ, with μ and σ from a kernel regression on sampled rows."""

    kind: str = "quantile"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    uses_candidate_subset: ClassVar[bool] = True

    def observe(self, view: ModelView) -> FloatArray:
        return view.label_margins

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        key = (self.kind, len(history.row_indices))
        if key not in history.shared:
            history.shared[key] = _fit_kernel_smoother(history)
        smoother: _KernelSmoother = history.shared[key]
        residuals = statistics - smoother.predict_values(statistics)
        min_scale = (np.abs(residuals).mean() + 1e-12) / 2
        scales = np.maximum(smoother.predict_values(np.abs(residuals)), min_scale)
        return np.asarray(residuals / scales)


@dataclass(frozen=True)
class _KernelSmoother:
    """Kernel ridge regression as a linear map from the values of the support records."""

    support_indices: IntArray
    weights: FloatArray
    """(records, support records) weights. A record has weight 0 in its own prediction."""

    def predict_values(self, values: FloatArray) -> FloatArray:
        mean = values[self.support_indices].mean()
        centered_values = (values[self.support_indices] - mean).astype(np.float32)
        return np.asarray(np.einsum("ij,j", self.weights, centered_values) + mean)


def _fit_kernel_smoother(history: History) -> _KernelSmoother:
    features = history.table.descriptors[history.row_indices]
    labels = history.labels
    rng = create_rng(history.seed, StreamId.ATTACK)
    support_indices = rng.permutation(len(labels))[:_MAX_SUPPORT_SIZE]
    identity = np.eye(len(support_indices))
    with threadpool_limits(1):
        squared_norms = np.square(features).sum(axis=1)
        squared_distances = np.maximum(
            squared_norms[:, None]
            + squared_norms[support_indices]
            - 2 * features @ features[support_indices].T,
            0,
        )
        kernel = np.exp(-squared_distances / (squared_distances.mean() + 1e-12))
        is_same_class = labels[:, None] == labels[support_indices]
        kernel *= np.where(is_same_class, 1, _CROSS_CLASS_KERNEL_FACTOR)
        inverse = _invert_positive_definite(kernel[support_indices] + _RIDGE_PENALTY * identity)
        other_indices = np.delete(np.arange(len(labels)), support_indices)
        weights = np.empty_like(kernel)
        weights[other_indices] = kernel[other_indices] @ inverse.astype(np.float32)
    # The closed form of the leave-one-out predictions.
    weights[support_indices] = identity - inverse / np.diag(inverse)[:, None]
    return _KernelSmoother(support_indices, weights)


def _invert_positive_definite(matrix: FloatArray) -> FloatArray:
    """Invert `matrix` from its Cholesky factor, with a third of the operations of `linalg.inv`."""
    upper_triangle = lapack.dpotri(cholesky(matrix))[0]
    return np.asarray(upper_triangle + np.triu(upper_triangle, 1).T)
