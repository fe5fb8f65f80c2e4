"""Reads NumPy's `.npz`: arrays of columns, feature matrices or images, with one entry per row."""

import hashlib
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedmia.core.arrays import FloatArray
from fedmia.core.errors import InputError, format_list
from fedmia.data.raw_table import RawTable, check_value_count, normalize_name
from fedmia.data.readers.frames import create_typed_table

MAX_UNPACKED_BYTES = 2 * 10**9
_CHANNEL_COUNTS = (1, 2, 3, 4)


def read_arrays(path: Path, drop: tuple[str, ...]) -> RawTable:
    """Read the `.npz` file at `path`. Arrays named in `drop` may have any shape or dtype."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path.name}: unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes"
                )
        with np.load(path, allow_pickle=False) as npz_file:
            dropped_names = [
                name for name in npz_file if normalize_name(name) in map(normalize_name, drop)
            ]
            arrays = {name: npz_file[name] for name in npz_file if name not in dropped_names}
            dropped_columns: dict[str, pa.Array] = {}
            for name in dropped_names:
                with suppress(ValueError):  # An array may be dropped because it is unreadable.
                    array = npz_file[name]
                    if array.ndim and array.size == len(array):
                        dropped_columns |= arrays_to_raw_table({name: array}, path.name).columns
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{path.name}: not an .npz of numbers and text: {error}") from None
    raw_table = arrays_to_raw_table(arrays, path.name)
    # A dropped array stays in the table, because it may be a repeated identifier.
    row_count = len(raw_table.row_numbers)
    columns = dict.fromkeys(dropped_names, pa.nulls(row_count, pa.float64()))
    columns |= {
        name: column for name, column in dropped_columns.items() if len(column) == row_count
    }
    return replace(raw_table, columns={**columns, **raw_table.columns})


def arrays_to_raw_table(arrays: dict[str, Any], origin: str) -> RawTable:
    """Convert NumPy arrays to a `RawTable`.

    Args:
        arrays: By name, columns of shape (rows,), matrices of shape (rows, columns), and at most
            one array of images with 3 or 4 axes.
        origin: The name of the source in error messages.

    Raises:
        InputError: The row counts differ, or a shape or dtype is unsupported.
    """
    shapes = format_list(f"{name} {array.shape}" for name, array in arrays.items())
    first_axes = {array.shape[:1] for array in arrays.values()}
    if len(first_axes) != 1 or () in first_axes:
        raise InputError(
            f"{origin}: every array needs one entry per row, or must be in data.drop; got {shapes}"
        )
    check_value_count(sum(array.size for array in arrays.values()), origin)
    images = [array for array in arrays.values() if array.ndim > 2]
    if len(images) > 1:
        raise InputError(f"{origin}: only one array may hold images: {shapes}")
    columns: dict[str, Any] = {}
    for name, array in arrays.items():
        if array.ndim == 2 and array.shape[1] > 1:
            columns |= {f"{name}[{index}]": column for index, column in enumerate(array.T)}
        elif array.ndim <= 2:
            columns[name] = array.ravel()
    raw_table = create_typed_table(
        [*columns],
        [_convert_array(name, values, origin) for name, values in columns.items()],
        origin,
    )
    if not images:
        return raw_table
    pixels = _to_channels_first(images[0], origin)
    digest = hashlib.sha256(raw_table.sha256.encode())
    digest.update(pixels.data)
    return replace(raw_table, images=pixels, sha256=digest.hexdigest())


def _convert_array(name: str, values: Any, origin: str) -> pa.Array:
    if values.dtype.kind not in "biufmMSU":
        raise InputError(
            f"{origin}: '{name}' has dtype {values.dtype}; expected numbers, dates or text"
        )
    if values.dtype.kind in "mM":
        return pa.array(values.astype(f"{values.dtype.kind}8[us]"))
    # Arrow supports neither long doubles nor a non-native byte order.
    if values.dtype.kind == "f" and values.dtype.itemsize > 8:
        return pa.array(values.astype(np.float64))
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))


def _to_channels_first(images: Any, origin: str) -> FloatArray:
    if images.ndim == 3:
        images = images[:, None]
    elif (
        images.ndim == 4
        and images.shape[1] not in _CHANNEL_COUNTS
        and images.shape[3] in _CHANNEL_COUNTS
    ):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.dtype.kind not in "biuf":
        raise InputError(
            f"{origin}: images must be numeric with axes (rows, height, width) and optional "
            f"channels, got dtype {images.dtype} and shape {images.shape}"
        )
    invalid_indices = np.flatnonzero(~np.isfinite(images).all(axis=(1, 2, 3)))
    if invalid_indices.size:
        raise InputError(f"{origin}: image {invalid_indices[0]} has a value that is not finite")
    return np.ascontiguousarray(images, dtype=np.float32)
