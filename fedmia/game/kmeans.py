"""Groups from k-means: within each class (Humphries et al. 2023), or over the whole table."""

from itertools import permutations, product
from math import factorial

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError
from fedmia.data.table import Table

_KMEANS_START_COUNT = 10
_MAX_EXHAUSTIVE_PAIRINGS = 5000
_PAIRING_START_COUNT = 20


def assign_kmeans_groups(
    table: Table, group_count: int, *, opposed: bool, rng: np.random.Generator
) -> IntArray:
    """Cluster each class separately, and form each group from one cluster of every class.

    Returns:
        The (rows,) group indices, with groups numbered by decreasing size.

    Raises:
        InputError: If a class has fewer than `group_count` distinct rows.
    """
    cluster_ids = np.empty(len(table), dtype=np.int64)
    centroids = []
    for label, class_name in enumerate(table.classes):
        row_mask = table.labels == label
        cluster_ids[row_mask], class_centroids = _fit_kmeans(
            table.features[row_mask], group_count, f"class '{class_name}'", rng
        )
        centroids.append(class_centroids)
    pairing = pair_clusters(np.stack(centroids), opposed=opposed, rng=rng)
    groups = np.argsort(pairing, axis=1)[table.labels, cluster_ids]
    return _renumber_by_size(groups)


def assign_joint_kmeans_groups(
    table: Table, group_count: int, rng: np.random.Generator
) -> IntArray:
    """Return the (rows,) clusters of features and one-hot labels, numbered by decreasing size."""
    one_hot_labels = np.eye(len(table.classes), dtype=np.float32)[table.labels]
    features = np.hstack([table.features, one_hot_labels])
    cluster_ids, _ = _fit_kmeans(features, group_count, "the table", rng)
    return _renumber_by_size(cluster_ids)


def _renumber_by_size(groups: IntArray) -> IntArray:
    size_order = np.argsort(-np.bincount(groups), kind="stable")
    return np.argsort(size_order)[groups]


def _fit_kmeans(
    features: FloatArray, cluster_count: int, source: str, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    distinct_rows: set[bytes] = set()
    for row in features:
        distinct_rows.add(row.tobytes())
        if len(distinct_rows) >= cluster_count:
            break
    else:
        raise InputError(
            f"subpopulations.groups: {source} has {len(distinct_rows)} distinct rows, too few for "
            f"{cluster_count} k-means groups; decrease subpopulations.groups"
        )
    kmeans = KMeans(cluster_count, n_init=_KMEANS_START_COUNT, random_state=rng.integers(2**31))
    # Multithreaded summation order is nondeterministic, and could change a row's cluster.
    with threadpool_limits(1):
        kmeans.fit(features)
    return kmeans.labels_, kmeans.cluster_centers_


def pair_clusters(centroids: FloatArray, *, opposed: bool, rng: np.random.Generator) -> IntArray:
    """Assign one cluster of every class to each group.

    The optimum is exact for two classes or few pairings. Otherwise it comes from a local search
    with several random starts.

    Args:
        centroids: The (classes, clusters, features) cluster centers.
        opposed: Whether to maximize, rather than minimize, the total distance between the
            centroids of a group.
        rng: The generator of the local search's starts.

    Returns:
        The (classes, groups) cluster indices.
    """
    class_count, cluster_count, _ = centroids.shape
    flat_centroids = centroids.reshape(class_count * cluster_count, -1)
    pair_scores = (1 if opposed else -1) * cdist(flat_centroids, flat_centroids)
    offsets = cluster_count * np.arange(class_count)[:, None]

    def score_pairing(pairing: IntArray) -> float:
        indices = pairing + offsets
        return float(pair_scores[indices[:, None], indices[None, :]].sum())

    def improve_pairing(pairing: IntArray) -> IntArray:
        best_score = -np.inf
        while score_pairing(pairing) > best_score + 1e-9:
            best_score = score_pairing(pairing)
            for label in range(class_count):
                other_indices = np.delete(pairing + offsets, label, axis=0)
                class_scores = pair_scores[label * cluster_count : (label + 1) * cluster_count]
                group_scores = class_scores[:, other_indices].sum(axis=1)
                pairing[label] = linear_sum_assignment(group_scores.T, maximize=True)[1]
        return pairing

    identity = np.tile(np.arange(cluster_count), (class_count, 1))
    if class_count == 2:
        return improve_pairing(identity)
    if factorial(cluster_count) ** (class_count - 1) <= _MAX_EXHAUSTIVE_PAIRINGS:
        orders = product(permutations(range(cluster_count)), repeat=class_count - 1)
        return max((np.array([identity[0], *order]) for order in orders), key=score_pairing)
    initial_pairings = (rng.permuted(identity, axis=1) for _ in range(_PAIRING_START_COUNT))
    return max(map(improve_pairing, initial_pairings), key=score_pairing)
