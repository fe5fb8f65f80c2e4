"""The whole table's feature ranges, which are public and independent of membership."""

from functools import cached_property

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.data.table import Table

# Above the float32 rounding error of scaling a feature and scaling it back.
_BINARY_TOLERANCE = 1e-5


class FeatureScale:
    """The map between encoded features and [0, 1], as (features,) arrays that are computed on use.

    A pickled copy has the arrays and not the table, so a client's node gets no other rows.
    """

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("minima", "spans", "is_binary")}

    @cached_property
    def spans(self) -> FloatArray:
        """`Table.feature_spans`."""
        return self._table.feature_spans

    @cached_property
    def minima(self) -> FloatArray:
        """The encoded value that corresponds to 0 under min-max scaling."""
        table = self._table
        minima = np.zeros_like(self.spans)
        if table.scaling != "minmax":
            minima += table.features.min(axis=None if table.image_shape else 0)
        return minima

    @cached_property
    def is_binary(self) -> BoolArray:
        """Whether a feature takes only the two ends of its range."""
        return find_binary_features((self._table.features - self.minima) / self.spans)


def find_binary_features(unit_features: FloatArray) -> BoolArray:
    """Return whether each column of (rows, features) values in [0, 1] contains only 0 and 1."""
    return np.asarray((np.minimum(unit_features, 1 - unit_features) < _BINARY_TOLERANCE).all(0))
