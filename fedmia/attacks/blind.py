"""The blind baseline (after Das et al. 2024): membership inferred without the model."""

from typing import ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from fedmia.attacks.base import Attack, History
from fedmia.core.arrays import FloatArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.views import ModelView
from fedmia.game.split import Role
from fedmia.metrics.trial import ThresholdRule
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import ALL_TASKS, TaskName

_MAX_FITTED_ROWS = 5000
_BIN_COUNT = 255


class Blind(Attack):
    """Boosted trees on features and label, fitted to the membership in previous trials."""

    kind: str = "blind"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
    threshold: ClassVar[ThresholdRule] = "above_zero"
    uses_model: ClassVar[bool] = False
    uses_history: ClassVar[bool] = True
    observers: ClassVar[tuple[Observer, ...]] = ("model",)

    def observe(self, view: ModelView) -> FloatArray:
        return np.empty(0)

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        # Fitting costs more than a trial, so refit only when the trial count has doubled.
        key = (self.kind, history.trials.maxlen, history.trial_count.bit_length())
        if key not in history.shared:
            history.shared[key] = _fit_scores(history)
        scores: FloatArray = history.shared[key]
        return scores


def _fit_scores(history: History) -> FloatArray:
    """Regress each row's normalized member weight minus non-member weight, from −1 to 1.

    The subjects are split into two folds, and each fold is scored by trees fitted on the other.
    With fixed groups, the trees would otherwise memorize the outsiders and separate groups that
    have the same distribution.
    """
    table = history.table
    member_weights = np.zeros(len(table))
    non_member_weights = np.zeros(len(table))
    for trial in history.trials:
        if comparisons := trial.draw.comparisons:
            comparison = "outsiders" if "outsiders" in comparisons else "held_out"
            member_weights += trial.draw.get_role_weights(Role.MEMBER)
            non_member_weights += comparisons[comparison]
    weights = member_weights + non_member_weights
    targets = (member_weights - non_member_weights) / np.where(weights, weights, 1)
    inputs = np.column_stack([table.descriptors, table.targets.astype(np.float32)])
    permutation = create_rng(history.seed, StreamId.ATTACK).permutation(len(table))
    subject_ids = np.arange(len(table)) if history.subjects is None else history.subjects
    first_fold_mask = (np.argsort(permutation) % 2 == 0)[subject_ids]
    scores = np.zeros(len(table))
    for test_mask in (first_fold_mask, ~first_fold_mask):
        train_mask = ~test_mask & (weights > 0)
        train_indices = permutation[train_mask[permutation]][:_MAX_FITTED_ROWS]
        if len(train_indices) and test_mask.any():
            scores[test_mask] = _predict_with_boosted_trees(
                inputs[train_indices],
                targets[train_indices],
                weights[train_indices],
                inputs[test_mask],
            )
    return scores


def _predict_with_boosted_trees(
    train_inputs: FloatArray, targets: FloatArray, weights: FloatArray, test_inputs: FloatArray
) -> FloatArray:
    from sklearn.ensemble import HistGradientBoostingRegressor  # The import takes about 1 s.

    # Without prior binning, scikit-learn sorts a weighted column once per bin.
    binned_inputs = quantize_columns(train_inputs, _BIN_COUNT)
    sorted_inputs = np.sort(binned_inputs, axis=0)
    level_counts = 1 + np.count_nonzero(sorted_inputs[1:] != sorted_inputs[:-1], axis=0)
    regressor = HistGradientBoostingRegressor(
        learning_rate=0.3,
        max_iter=40,
        # Every level has its own bin, and unused bins would only slow each split.
        max_bins=max(2, int(level_counts.max())),
        min_samples_leaf=min(20, 1 + len(train_inputs) // 50),
        early_stopping=False,
        random_state=0,
    )
    with threadpool_limits(1):  # Training uses the other cores.
        regressor.fit(binned_inputs, targets, sample_weight=weights / weights.mean())
        return np.asarray(regressor.predict(test_inputs))


def quantize_columns(inputs: FloatArray, level_count: int) -> FloatArray:
    """Map each value to the nearest in rank of at most `level_count` quantiles of its column."""
    bin_size = -(-len(inputs) // level_count)
    quantized_inputs = np.empty_like(inputs, order="F")
    for column, quantized_column in zip(inputs.T, quantized_inputs.T, strict=True):
        sorted_column = np.sort(column)
        levels, first_ranks, counts = np.unique(
            sorted_column, return_index=True, return_counts=True
        )
        ranks = first_ranks + (counts - 1) // 2
        center_ranks = np.minimum(ranks // bin_size * bin_size + bin_size // 2, len(inputs) - 1)
        quantized_column[:] = sorted_column[center_ranks][np.searchsorted(levels, column)]
    return quantized_inputs
