"""Coarsening of the most informative features."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.defenses.base import Defense
from fedmia.training.hooks import SubstituteDataset

if TYPE_CHECKING:
    from fedmia.training.preparation import DatasetPreparationContext


class FeatureRangeReduction(Defense):
    """A reconstruction of MIASec (Wang et al. 2019). Each client ranks the features by their mutual
    information with the label, and trains with each value of the top features replaced by the mean
    of its quantile bin."""

    kind: str = "feature_range_reduction"
    share: float = Field(0.2, ge=0, le=1)
    """The fraction of the features that is changed, rounded up."""
    bins: int = Field(4, ge=2, le=1000)
    """The number of bins, which hold equal numbers of members. Ties are broken at random, so the
    range of a binary feature narrows too."""

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        datasets = []
        for job, rng in zip(context.jobs, context.rngs, strict=True):
            dataset = context.get_examples(job.rows)
            features = dataset.features.cpu().numpy().copy()
            labels = context.trainer.labels[job.rows].cpu().numpy()
            information = compute_mutual_information(features, labels, self.bins)
            selected_count = math.ceil(round(self.share * features.shape[1], 9))
            columns = np.argsort(-information, kind="stable")[:selected_count]
            features[:, columns] = self._average_bins(features[:, columns], rng)
            datasets.append(dataset._replace(features=dataset.features.new_tensor(features)))
        return datasets

    def _average_bins(self, features: FloatArray, rng: np.random.Generator) -> FloatArray:
        order = np.lexsort((rng.random(features.shape), features), axis=0)
        averages = np.empty_like(features)
        for row_indices in np.array_split(order, min(self.bins, len(features))):
            means = np.take_along_axis(features, row_indices, axis=0).mean(axis=0)
            np.put_along_axis(averages, row_indices, means, axis=0)
        return averages


def compute_mutual_information(
    features: FloatArray, labels: IntArray, bin_count: int
) -> FloatArray:
    """Estimate each feature's mutual information with the label, in nats.

    Args:
        features: (rows, features). Each is split into quantile bins that keep ties together.
        labels: (rows,) class indices.
        bin_count: The number of bins.
    """
    from scipy.special import entr
    from scipy.stats import rankdata

    row_count, feature_count = features.shape
    bin_indices = ((rankdata(features, axis=0) - 0.5) * bin_count / row_count).astype(np.int64)
    joint = np.zeros((feature_count, bin_count, labels.max() + 1))
    np.add.at(joint, (np.arange(feature_count), bin_indices, labels[:, None]), 1 / row_count)
    bin_entropies = entr(joint.sum(axis=2)).sum(axis=1)
    label_entropies = entr(joint.sum(axis=1)).sum(axis=1)
    return np.asarray(bin_entropies + label_entropies - entr(joint).sum(axis=(1, 2)))
