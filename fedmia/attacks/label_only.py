"""Attacks that query the model for predicted labels only (Choquette-Choo et al. 2021)."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.query_views import LabelView
from fedmia.core.arrays import FloatArray

_BISECTION_COUNT = 10
# The length of the searched segment, in distances between two class centroids.
_SEGMENT_SCALE = 2.0


class _LabelOnlyAttack(Attack):
    access: ClassVar[Access] = "labels"
    uses_candidate_subset: ClassVar[bool] = True


class NoiseRobustness(_LabelOnlyAttack):
    """The fraction of noisy copies of the record that are classified correctly."""

    kind: str = "noise_robustness"
    queries: int = Field(48, ge=1, le=100_000)
    """The number of noisy copies per record."""
    noise: float = Field(0.6, gt=0)
    """The largest standard deviation of the noise, relative to a feature's range. The copies
    use geometrically spaced values from an eighth of it to all of it."""

    def observe(self, view: LabelView) -> FloatArray:
        correct_counts = view.labels * 0
        for deviation in np.geomspace(self.noise, self.noise / 8, self.queries):
            noise = view.features.new_tensor(view.rng.normal(0, deviation, view.features.shape[1]))
            inputs = view.features + noise * view.context.feature_spans
            correct_counts += view.classify(inputs) == view.labels
        return (correct_counts / self.queries).cpu().numpy()


class Boundary(_LabelOnlyAttack):
    """The distance to the decision boundary, by bisection towards the nearest other classes.

    The search follows the line between the centroids of the predicted classes, so the distance is
    an upper bound. It is relative to the features' ranges, and 0 for a misclassified record.
    """

    kind: str = "boundary"
    directions: int = Field(4, ge=1, le=1000)
    """The number of other classes to search towards, with 10 queries per class."""

    def observe(self, view: LabelView) -> FloatArray:
        spans = view.context.feature_spans
        features = view.features / spans
        labels = view.labels
        predictions = view.classify(view.features)
        # Other records' own clients must not enter a record's score.
        cluster_ids = view.classify_auxiliary(view.features)
        class_sizes = cluster_ids.bincount(minlength=view.class_count)
        # A product, because `index_add_` sums in no fixed order on a GPU.
        indicators = features.new_zeros(view.class_count, len(features))
        feature_sums = indicators.scatter_(0, cluster_ids[None], 1) @ features
        centroids = feature_sums / class_sizes.clamp(min=1)[:, None]
        # Squared distances up to a per-record constant. Empty classes rank last.
        centroid_distances = (
            centroids.square().sum(dim=1) - 2 * features @ centroids.T + 1e9 * (class_sizes == 0)
        )
        centroid_distances.scatter_(1, labels[:, None], np.inf)
        direction_count = min(self.directions, view.class_count - 1)
        nearest_classes = centroid_distances.topk(direction_count, largest=False).indices
        distances = features.new_full(labels.shape, np.inf)
        for target_classes in nearest_classes.T:
            segments = _SEGMENT_SCALE * (centroids[target_classes] - centroids[labels])
            input_segments = segments * spans
            lower_bounds = features.new_zeros(len(labels), 1)
            for iteration in range(1, _BISECTION_COUNT + 1):
                step = 0.5**iteration
                inputs = view.features.addcmul(lower_bounds + step, input_segments)
                is_correct = view.classify(inputs) == labels
                lower_bounds += step * is_correct[:, None]
            upper_bounds = lower_bounds[:, 0] + 0.5**_BISECTION_COUNT
            distances = distances.minimum(upper_bounds * segments.norm(dim=1))
        return distances.where(predictions == labels, 0).cpu().numpy()
