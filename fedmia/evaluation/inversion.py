"""Compares the records that gradient inversion reconstructed with the clients' raw records."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedmia.attacks.inversion import Reconstruction
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.data.table import Table
from fedmia.game.split import MembershipSplit, Role
from fedmia.metrics.estimates import estimate_means
from fedmia.planning.plan import CellPlan
from fedmia.storage.permissions import create_private_file
from fedmia.storage.results import get_inversion_path

_SETTINGS = {"round", "max_records", "steps"}
_MEASURES = ("records", "error", "baseline_error", "control_error", "relative_error", "recovered")
_RECOVERY_FRACTION = 0.25
"""A record is recovered if its error is below this fraction of its distance to the mean record."""
_SAMPLE_TRIALS = 4
_SAMPLE_RECORDS = 8
_SAMPLE_PIXELS = 56
"""The approximate side of a sample image, after it is enlarged."""


def has_sample_images(cell_plan: CellPlan) -> bool:
    """Return whether the cell writes the file at `get_inversion_path`."""
    return bool(cell_plan.cell.inversions and cell_plan.game.population.table.image_shape)


class InversionEvaluator:
    """Accumulates the rows of `inversion.csv` and the sample images of one cell."""

    def __init__(self, cell_plan: CellPlan) -> None:
        self._cell_plan = cell_plan
        self._table = cell_plan.game.population.table
        self._measures: list[list[list[float]]] = [[] for _ in cell_plan.cell.inversions]
        self._samples: list[list[FloatArray]] = [[] for _ in cell_plan.cell.inversions]

    def add_trial(self, trial: int, arrays: Sequence[FloatArray]) -> None:
        """Measure a trial, given `Reconstruction.to_array` for each of the cell's inversions."""
        game = self._cell_plan.game
        features = self._table.features
        for array, measures, samples in zip(arrays, self._measures, self._samples, strict=True):
            client_ids, records = Reconstruction.from_array(array, features.shape[1])
            if not len(records):
                continue
            rng = create_rng(game.seed, StreamId.INVERSION, trial, 1)
            member_rows, control_rows = _select_rows(game.sample_split(trial), client_ids, rng)
            members = features[member_rows]
            record_indices, member_indices, errors = self._match_records(records, members)
            mean_errors = self._compute_squared_errors(self._mean_record[None], members)[0]
            # Copies of the mean record, matched in the same way, get the members nearest to it.
            baseline_error = math.sqrt(np.sort(mean_errors)[: len(errors)].mean())
            control_error = math.nan
            if len(control_rows) == len(member_rows):
                control_errors = self._match_records(records, features[control_rows])[2]
                control_error = math.sqrt(control_errors.mean())
            error = math.sqrt(errors.mean())
            relative_error = error / baseline_error if baseline_error else math.nan
            recovered = np.mean(errors < _RECOVERY_FRACTION**2 * mean_errors[member_indices])
            measures.append(
                [len(errors), error, baseline_error, control_error, relative_error, recovered]
            )
            if self._table.image_shape and len(samples) < _SAMPLE_TRIALS:
                order = errors.argsort()[:_SAMPLE_RECORDS]
                pairs = [members[member_indices[order]], records[record_indices[order]]]
                samples.append(np.stack(pairs))

    def create_rows(self) -> list[dict[str, Any]]:
        """Return one row per inversion, with the means over the trials and their 95% intervals."""
        rows = []
        for attack, measures in zip(self._cell_plan.cell.inversions, self._measures, strict=True):
            row = {**attack.model_dump(include=_SETTINGS), "trials": len(measures)}
            columns = np.reshape(measures, (-1, len(_MEASURES))).T
            for name, values in zip(_MEASURES, columns, strict=True):
                limits = (0, 1 if name == "recovered" else math.inf)
                estimates = estimate_means(values).to_columns(name, limits)
                names = [name] if name == "records" else estimates
                row |= {key: float(estimates[key]) for key in names}
            rows.append(row)
        return rows

    def write_samples(self, output_directory: Path) -> None:
        """For image data, write an owner-only PNG of raw records above their reconstructions."""
        if not has_sample_images(self._cell_plan):
            return
        from matplotlib.image import imsave

        sheet = _draw_samples(self._table, [pairs for items in self._samples for pairs in items])
        path = get_inversion_path(output_directory, self._cell_plan.cell.number)
        imsave(create_private_file(path), sheet)

    @cached_property
    def _mean_record(self) -> FloatArray:
        return np.asarray(self._table.features.mean(axis=0, dtype=np.float64))

    def _match_records(
        self, records: FloatArray, originals: FloatArray
    ) -> tuple[IntArray, IntArray, FloatArray]:
        """Return the indices and squared errors of the one-to-one pairs with the least total."""
        from scipy.optimize import linear_sum_assignment

        errors = self._compute_squared_errors(records, originals)
        record_indices, original_indices = linear_sum_assignment(errors)
        return record_indices, original_indices, errors[record_indices, original_indices]

    def _compute_squared_errors(self, records: FloatArray, originals: FloatArray) -> FloatArray:
        """Return each pair's mean squared difference, in units of the features' ranges."""
        from scipy.spatial.distance import cdist

        spans = self._table.feature_spans.astype(np.float64)
        return np.asarray(cdist(records / spans, originals / spans, "sqeuclidean")) / len(spans)


def _select_rows(
    split: MembershipSplit, client_ids: IntArray, rng: np.random.Generator
) -> tuple[IntArray, IntArray]:
    """Return the clients' members, and up to as many other rows that are similar to them."""
    is_in_pool = np.isin(split.clients, client_ids)
    is_target = is_in_pool & (split.roles == Role.MEMBER)
    is_held_out = split.roles == Role.HELD_OUT
    # The clients' own held-out rows come first, then the other clients' rows, then the outsiders.
    ranks = np.select([is_in_pool & is_held_out, is_held_out, split.clients >= 0], [0, 1, 2], 3)
    other_rows = rng.permutation(np.flatnonzero(~is_target))
    other_rows = other_rows[ranks[other_rows].argsort(kind="stable")]
    return np.flatnonzero(is_target), other_rows[: is_target.sum()]


def _draw_samples(table: Table, samples: Sequence[FloatArray]) -> FloatArray:
    """Tile (2, records, features) `samples` as one (height, width, 3) image in [0, 1]."""
    channel_count, height, width = table.image_shape or ()
    minimum = table.features.min()
    span = np.ptp(table.features) or 1
    tiles = np.ones((max(1, len(samples)), 2, _SAMPLE_RECORDS, 3, height, width))
    for trial_tiles, pairs in zip(tiles, samples, strict=False):
        images = (pairs.reshape(2, -1, channel_count, height, width) - minimum) / span
        is_color = channel_count == 3
        trial_tiles[:, : pairs.shape[1]] = images if is_color else images.mean(2, keepdims=True)
    factor = max(1, _SAMPLE_PIXELS // max(height, width))
    tiles = tiles.clip(0, 1).repeat(factor, axis=4).repeat(factor, axis=5)
    tiles = np.pad(tiles, [(0, 0)] * 4 + [(1, 1)] * 2, constant_values=1)
    strips = tiles.transpose(0, 1, 4, 2, 5, 3).reshape(len(tiles), 2 * tiles.shape[4], -1, 3)
    return np.concatenate(np.pad(strips, [(0, 0), (4, 4), (0, 0), (0, 0)], constant_values=1))
