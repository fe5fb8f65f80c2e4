"""Estimates the total variation distance between the record distributions of groups.

Any classifier's TPR − FPR between two distributions is at most their distance, so the result is an
estimate from below. It is not a bound on an attack, and no verdict depends on it.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.game.population import Population

_MIN_GROUP_ROWS = 10
_MAX_ROWS = 20_000
_MAX_PAIRED_GROUPS = 12
_MAX_FEATURES = 100
_MAX_QUANTILE_ROWS = 2000
_MAX_LEVELS = 12
_MAX_STEPS = 150
_MAX_CROSSED_CLASSES = 3
_RIDGE_PENALTIES = np.geomspace(1e-4, 10, 11)
_Z_95 = 1.959964


def estimate_group_distances(population: Population) -> list[dict[str, Any]]:
    """Cross-fit a classifier of the group on features and label, in two folds.

    Args:
        population: The table and its groups. A subject counts once, by its first row.

    Returns:
        One row per group against all others, whose `other_group` is empty, and one per pair if
        there are at most 12 groups. `distance_estimate` has the 95% interval `distance_low` to
        `distance_high`. Groups of fewer than 10 rows count only among the others.
    """
    # A fixed seed, because groups from a column do not depend on the scenario's seed.
    rng = np.random.default_rng(0)
    row_indices = _sample_rows(population, rng)
    groups = population.groups[row_indices]
    group_count = len(population.group_names)
    group_sizes = np.bincount(groups, minlength=group_count)
    eligible_groups = np.flatnonzero(
        np.minimum(group_sizes, len(groups) - group_sizes) >= _MIN_GROUP_ROWS
    ).tolist()
    if not eligible_groups:
        return []
    comparisons: list[tuple[int, int | None]] = []
    if group_count > 2:
        comparisons += [(group, None) for group in eligible_groups]
    if group_count <= _MAX_PAIRED_GROUPS:
        comparisons += combinations(eligible_groups, 2)
    table = population.table
    inputs = _expand_features(table.descriptors[row_indices], table.labels[row_indices], rng)
    # The rows are sorted by group, so alternate rows divide each group evenly.
    folds = [(inputs[start::2], groups[start::2]) for start in (0, 1)]
    fold_estimates = [
        _evaluate_fold(*train_fold, *test_fold, comparisons, group_count)
        for train_fold, test_fold in (folds, folds[::-1])
    ]
    # The folds are correlated, so their limits are averaged and the interval does not shrink.
    estimates = np.mean(fold_estimates, axis=0).clip(0, 1).tolist()
    names = population.group_names
    return [
        {
            "group": names[group],
            "other_group": "" if other_group is None else names[other_group],
            "distance_estimate": estimate,
            "distance_low": low,
            "distance_high": high,
        }
        for (group, other_group), (estimate, low, high) in zip(comparisons, estimates, strict=True)
    ]


def _sample_rows(population: Population, rng: np.random.Generator) -> IntArray:
    """Return at most `_MAX_ROWS` independent rows, sorted by group and shuffled within it."""
    row_indices = np.arange(len(population.groups))
    if population.subjects is not None:
        row_indices = np.unique(population.subjects, return_index=True)[1]
    row_indices = rng.permutation(row_indices)[:_MAX_ROWS]
    return row_indices[np.argsort(population.groups[row_indices], kind="stable")]


def _expand_features(
    features: FloatArray, labels: IntArray, rng: np.random.Generator
) -> FloatArray:
    """Return inputs in which groups differ in a marginal, the classes or a feature's effect."""
    features = _reduce_columns(_standardize(features), rng)
    classes = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_FEATURES]
    class_indicators = _standardize(labels[:, None] == classes)
    crossed_indicators = class_indicators.T[: min(len(classes) - 1, _MAX_CROSSED_CLASSES)]
    interactions = [features * indicator[:, None] for indicator in crossed_indicators]
    marginals = _encode_marginals(features)
    return _standardize(np.hstack([features, class_indicators, *interactions, *marginals]))


def _encode_marginals(features: FloatArray) -> Iterator[FloatArray]:
    """Yield nonlinear functions of each non-binary column, as (rows, functions) arrays.

    They are its magnitude, steps at its quantiles, and indicators of its frequent values, which
    can be a site's own codes or defaults.
    """
    sample = features[:: -(-len(features) // _MAX_QUANTILE_ROWS)]
    marginals = [np.unique(column, return_counts=True) for column in sample.T]
    indices = [index for index, (values, _) in enumerate(marginals) if len(values) > 2]
    # Few rows cannot fit many inputs.
    level_count = min(_MAX_LEVELS, min(_MAX_STEPS, len(features) // 20) // max(1, len(indices)))
    for index in indices:
        column = features[:, index, None]
        values, counts = marginals[index]
        most_frequent = np.argsort(-counts, kind="stable")[:level_count]
        frequent_values = values[most_frequent[counts[most_frequent] > max(5, len(sample) / 100)]]
        ranks = np.linspace(0, len(sample), level_count + 2)[1:-1]
        quantiles = np.unique(values[np.searchsorted(np.cumsum(counts), ranks)])
        yield np.hstack([np.abs(column), column > quantiles, column == frequent_values])


def _reduce_columns(features: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Project more than `_MAX_FEATURES` columns onto approximately their principal components."""
    if features.shape[1] <= _MAX_FEATURES:
        return features
    basis = rng.standard_normal((features.shape[1], _MAX_FEATURES), dtype=np.float32)
    basis = np.linalg.qr(features.T @ (features @ basis))[0]
    return _standardize(features @ basis)


def _standardize(columns: Any) -> FloatArray:
    """Return float32 columns with mean 0 and variance 1, and zeros for a constant column."""
    centered = columns - columns.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviations = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(centered))
    return np.asarray(centered / np.where(deviations > 1e-6, deviations, np.inf), dtype=np.float32)


def _evaluate_fold(
    train_inputs: FloatArray,
    train_groups: IntArray,
    test_inputs: FloatArray,
    test_groups: IntArray,
    comparisons: list[tuple[int, int | None]],
    group_count: int,
) -> list[tuple[float, float, float]]:
    """Return each comparison's TPR − FPR and interval, under a regularized linear discriminant."""
    train_inputs = train_inputs.astype(np.float64)
    boundaries = np.searchsorted(train_groups, np.arange(1, group_count))
    sums = np.array([rows.sum(axis=0) for rows in np.split(train_inputs, boundaries)])
    counts = np.bincount(train_groups, minlength=group_count)
    precision = _fit_precision(train_inputs, sums, counts)
    means = []
    for group, other_group in comparisons:
        others = np.arange(group_count) != group if other_group is None else [other_group]
        means.append([sums[group] / counts[group], sums[others].sum(axis=0) / counts[others].sum()])
    group_means, other_means = np.transpose(means, (1, 0, 2))
    directions = (group_means - other_means) @ precision
    thresholds = (directions * (group_means + other_means) / 2).sum(axis=1)
    predictions = directions.astype(np.float32) @ test_inputs.T > thresholds[:, None]
    return [
        _estimate_rate_difference(
            prediction[test_groups == group],
            prediction[test_groups != group if other_group is None else test_groups == other_group],
        )
        for prediction, (group, other_group) in zip(predictions, comparisons, strict=True)
    ]


def _fit_precision(inputs: FloatArray, sums: FloatArray, counts: IntArray) -> FloatArray:
    """Return the inverse covariance of `inputs`, regularized for the groups' (groups, inputs) sums.

    The penalty minimizes the generalized cross-validation error of regressing the group indicators.
    """
    row_count = len(inputs)
    mean = inputs.mean(axis=0)
    variances, axes = np.linalg.eigh(inputs.T @ inputs / row_count - np.outer(mean, mean))
    covariances = (sums - np.outer(counts, mean)) @ axes / row_count
    inverses = 1 / (variances.clip(min=0) + _RIDGE_PENALTIES[:, None])
    shrinkages = variances * inverses
    explained = (inverses * (2 - shrinkages)) @ np.square(covariances).sum(axis=0)
    residuals = 1 - np.square(counts / row_count).sum() - explained
    degrees_of_freedom = row_count - 1 - shrinkages.sum(axis=1)
    errors = np.where(degrees_of_freedom >= 1, residuals / degrees_of_freedom**2, np.inf)
    return np.asarray(axes * inverses[errors.argmin()] @ axes.T)


def _estimate_rate_difference(positives: Any, negatives: Any) -> tuple[float, float, float]:
    """Return the difference of two masks' means with Newcombe's 95% interval."""
    # Not statsmodels' `confint_proportions_2indep`, whose import takes longer than the estimate.
    counts = np.array([len(positives), len(negatives)])
    rates = np.array([positives.mean(), negatives.mean()])
    centers = (rates * counts + _Z_95**2 / 2) / (counts + _Z_95**2)
    half_widths = _Z_95 * np.sqrt(counts * rates * (1 - rates) + _Z_95**2 / 4) / (counts + _Z_95**2)
    below = rates - centers + half_widths
    above = centers + half_widths - rates
    difference = rates[0] - rates[1]
    return (
        difference,
        difference - np.hypot(below[0], above[1]),
        difference + np.hypot(above[0], below[1]),
    )
