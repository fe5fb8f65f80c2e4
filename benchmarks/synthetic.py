"""Seeded synthetic data, in shapes that the workloads do not cover."""

from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn


def _generate_records(
    row_count: int, feature_count: int, class_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=row_count)
    sites = rng.integers(12, size=row_count)
    probabilities = (
        0.3 * rng.random((class_count, feature_count))[labels]
        + 0.1 * rng.random((12, feature_count))[sites]
    )
    return (
        (rng.random((row_count, feature_count)) < probabilities).astype(np.float32),
        labels,
        sites,
    )


def create_frame(row_count: int, feature_count: int = 446, class_count: int = 30) -> pd.DataFrame:
    """Return a table of binary columns, with a `label` column and a `site` column of 12 values."""
    values, labels, sites = _generate_records(row_count, feature_count, class_count)
    return pd.DataFrame(values).add_prefix("x").assign(label=labels, site=sites)


def write_images(row_count: int, directory: Path) -> Path:
    """Write binary images of shape (3, 20, 20) to an NPZ file, and return its path."""
    values, labels, sites = _generate_records(row_count, 3 * 20 * 20, 10)
    path = directory / f"images-{row_count}.npz"
    np.savez(path, x=values.reshape(row_count, 3, 20, 20), label=labels, site=sites)
    return path


def create_module(feature_count: int, class_count: int) -> nn.Module:
    """Return an MLP with one hidden layer, for use as `model.factory`."""
    return nn.Sequential(nn.Linear(feature_count, 64), nn.ReLU(), nn.Linear(64, class_count))
