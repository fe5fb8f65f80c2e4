"""Encodes records as a matrix. The encoding uses all rows, so it is independent of membership."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import InputError, format_list
from fedmia.data.parsing.columns import Categories
from fedmia.data.records import Column, Records
from fedmia.data.settings import Scaling
from fedmia.data.task_names import TaskName
from fedmia.data.text import write_hashed_words

MAX_FEATURES = 20_000
MAX_ENCODED_VALUES = 500_000_000
_MAX_UNSCALED_VALUE = 1e18


@dataclass(frozen=True)
class Table:
    """An encoded data set: the feature matrix, the labels and their provenance."""

    features: FloatArray
    """Shape (rows, features), float32: the model's inputs. In [0, 1] if `scaling` is "minmax",
    except for a pretrained model's embeddings or token IDs."""
    labels: IntArray
    """Shape (rows,): indices into `classes`. Training uses `targets`."""
    classes: tuple[str, ...]
    """For regression the label's quartiles, and for a language model a single class."""
    feature_names: tuple[str, ...]
    row_numbers: IntArray
    """Shape (rows,): each row's number in its source."""
    sha256: str
    notes: tuple[str, ...] = ()
    image_shape: tuple[int, ...] | None = None
    """(channels, height, width), if the features are pixels."""
    files: Categories | None = None
    """Each row's file, if there are several."""
    scaling: Scaling = "minmax"
    """The scenario's `data.scaling`."""
    source_ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """The minimum and maximum in the source, by index of each numeric feature or pixel."""
    task: TaskName = "classification"
    real_targets: FloatArray | None = None
    """Shape (rows,), float32: the standardized label for regression, and for a language model each
    text's loss before fine-tuning."""
    target_scale: float = 1.0
    """For regression, the label's standard deviation."""
    texts: tuple[str, ...] | None = None
    """The free-text column."""
    word_feature_count: int = 0
    """The number of trailing features that are hashed words. No scaling changes them."""
    encoder_digest: str = ""
    """A hash of the pretrained model and its input settings, if there is one."""
    word_features: FloatArray | None = None
    """The hashed words of `texts`, if `features` are token IDs."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> NDArray[Any]:
        """Shape (rows,): what a `Task` receives as labels. Class indices, or `real_targets`."""
        return self.labels if self.real_targets is None else self.real_targets

    @property
    def descriptors(self) -> FloatArray:
        """`features`, or hashed words instead of token IDs, for distances and blind classifiers."""
        return self.features if self.word_features is None else self.word_features

    @cached_property
    def feature_spans(self) -> FloatArray:
        """Shape (features,), float32: each feature's range relative to its range under "minmax".

        Multiply a distance or a noise deviation by it to make it independent of `scaling`.
        """
        if self.scaling == "minmax" and not self.encoder_digest:
            return np.ones(self.features.shape[1], dtype=np.float32)
        spans = np.ptp(self.features, axis=None if self.image_shape else 0)
        return np.full(self.features.shape[1], np.where(spans > 0, spans, 1), dtype=np.float32)


def encode_table(records: Records, *, imputation_group_ids: IntArray | None = None) -> Table:
    """Scale numbers to [0, 1] and one-hot encode categories. All pixels share one scale.

    Args:
        records: The typed columns.
        imputation_group_ids: Each row's group, shape (rows,). A missing value is imputed with its
            group's mean or mode. If None, it takes the column's mean, or is a separate category.

    Raises:
        InputError: Every feature is empty, or the matrix exceeds a size limit.
    """
    if records.images is not None:
        pixels = _scale_min_max(records.images.reshape(len(records.images), -1))
        pixel_indices = range(pixels.shape[1])
        ranges = dict.fromkeys(pixel_indices, _compute_range(records.images))
        return _create_table(records, pixels, tuple(map(str, pixel_indices)), ranges, [])
    row_count = len(records.row_numbers)
    columns = {
        name: _impute_column(column, imputation_group_ids)
        for name, column in records.features.items()
    }
    encoded_names = {name: _get_encoded_names(name, column) for name, column in columns.items()}
    word_names = [f"(word hash {index})" for index in range(records.word_feature_count)]
    feature_count = sum(map(len, encoded_names.values())) + len(word_names)
    if feature_count == 0:
        raise InputError("data: every feature column is empty")
    if feature_count > MAX_FEATURES:
        widest_names = sorted(encoded_names, key=lambda name: -len(encoded_names[name]))
        raise InputError(
            f"data: {feature_count:,} encoded features are over the limit of {MAX_FEATURES:,}; "
            f"the widest columns are {format_list(widest_names, limit=3)}"
        )
    if row_count * feature_count > MAX_ENCODED_VALUES:
        raise InputError(
            f"data: {row_count:,} rows of {feature_count:,} encoded features are over the limit of "
            f"{MAX_ENCODED_VALUES:,} values; drop columns with many categories"
            f"{', or lower data.text_features or data.max_rows' if word_names else ''}"
        )
    features = np.zeros((row_count, feature_count), dtype=np.float32)
    ranges = {}
    offset = 0
    for name, column in columns.items():
        width = len(encoded_names[name])
        if isinstance(column, Categories):
            # The modulo maps the missing code, -1, to the last indicator.
            features[np.arange(row_count), offset + column.codes % width] = 1
        elif width:
            features[:, offset] = _scale_min_max(column)
            ranges[offset] = _compute_range(column)
        offset += width
    if records.texts is not None:
        write_hashed_words(records.texts, features[:, offset:])
    feature_names = (*(name for names in encoded_names.values() for name in names), *word_names)
    notes = [
        f"Column '{name}' is empty and is excluded." for name in columns if not encoded_names[name]
    ]
    return _create_table(records, features, feature_names, ranges, notes)


def rescale_table(table: Table, scaling: Scaling) -> Table:
    """Return `table`, which must be the result of `encode_table`, under `scaling`.

    Raises:
        InputError: Under "none", the square of a value would overflow float32.
    """
    # A pretrained model has its own scale for its inputs and for its embeddings.
    if scaling == "minmax" or (table.encoder_digest and not table.source_ranges):
        return table
    features = table.features
    numeric_indices = list(table.source_ranges)
    scales = np.ones(features.shape[1])
    offsets = np.zeros(features.shape[1])
    if scaling == "none":
        minima, maxima = np.reshape([*table.source_ranges.values()], (-1, 2)).T
        if np.abs([minima, maxima]).max(initial=0) > _MAX_UNSCALED_VALUE:
            raise InputError(
                f"data.scaling: 'none' requires numbers within ±{_MAX_UNSCALED_VALUE:g}. Use "
                f"'minmax' or 'standard'."
            )
        scales[numeric_indices] = maxima - minima
        offsets[numeric_indices] = minima
    else:
        # All pixels share one scale. Indicators are only centered, or rare ones would dominate.
        axis = None if table.image_shape else 0
        deviations = features[:, numeric_indices].std(axis=axis, dtype=np.float64)
        scales[numeric_indices] = 1 / np.where(deviations > 0, deviations, 1)
        offsets = -features.mean(axis=axis, dtype=np.float64) * scales
        # Centered words would not be sparse.
        offsets = np.where(
            np.arange(len(scales)) < len(scales) - table.word_feature_count, offsets, 0
        )
    features = features * scales.astype(np.float32)
    features += offsets.astype(np.float32)
    return replace(table, features=features, scaling=scaling)


def _create_table(
    records: Records,
    features: FloatArray,
    feature_names: tuple[str, ...],
    source_ranges: Mapping[int, tuple[float, float]],
    notes: list[str],
) -> Table:
    real_targets = None
    target_scale = 1.0
    if records.targets is not None:
        unit_targets = _scale_min_max(records.targets)
        # One extreme label would otherwise compress all others towards 0.
        low, high = np.quantile(unit_targets, [0.01, 0.99])
        margin = (high - low) or 1
        limited_targets = unit_targets.clip(low - margin, high + margin)
        deviation = limited_targets.std()
        real_targets = ((unit_targets - limited_targets.mean()) / deviation).astype(np.float32)
        target_scale = float(deviation * np.ptp(records.targets))
    return Table(
        features=features,
        labels=records.label.codes,
        classes=records.label.names,
        feature_names=feature_names,
        row_numbers=records.row_numbers,
        sha256=records.sha256,
        notes=(*records.notes, *notes),
        image_shape=None if records.images is None else records.images.shape[1:],
        files=records.files,
        source_ranges=source_ranges,
        task=records.task,
        real_targets=real_targets,
        target_scale=target_scale,
        texts=records.texts,
        word_feature_count=records.word_feature_count,
    )


def _get_encoded_names(name: str, column: Column) -> list[str]:
    if not isinstance(column, Categories):
        return [] if np.isnan(column).all() else [name]
    missing_category = ["(missing)"] if (column.codes < 0).any() else []
    return [f"{name}={category}" for category in (*column.names, *missing_category)]


def _impute_column(column: Column, group_ids: IntArray | None) -> Column:
    if not isinstance(column, Categories):
        return _impute_means(column, group_ids)
    is_observed = column.codes >= 0
    if group_ids is None or is_observed.all() or not is_observed.any():
        return column
    counts = np.zeros((group_ids.max() + 1, len(column.names)), dtype=np.int32)
    np.add.at(counts, (group_ids[is_observed], column.codes[is_observed]), 1)
    modes = np.where(counts.any(axis=1), counts.argmax(axis=1), counts.sum(axis=0).argmax())
    return Categories(column.names, np.where(is_observed, column.codes, modes[group_ids]))


def _impute_means(values: FloatArray, group_ids: IntArray | None) -> FloatArray:
    is_observed = ~np.isnan(values)
    if is_observed.all() or not is_observed.any():
        return values
    means = np.full(1, np.nanmean(values))
    if group_ids is not None:
        counts = np.bincount(group_ids, is_observed)
        sums = np.bincount(group_ids, np.where(is_observed, values, 0))
        means = np.where(counts > 0, sums / np.maximum(counts, 1), means)[group_ids]
    # A rounding error could put a mean outside the range and make a constant column vary.
    return np.where(is_observed, values, np.clip(means, np.nanmin(values), np.nanmax(values)))


def _compute_range(values: FloatArray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _scale_min_max(values: FloatArray) -> FloatArray:
    scaled_values: FloatArray = (values - values.min()) / (np.ptp(values) or 1)
    return scaled_values
