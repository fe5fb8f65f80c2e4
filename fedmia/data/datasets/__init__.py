"""The registry of data sets that a scenario can select with `data.name`."""

import hashlib
from dataclasses import replace

from fedmia.core.errors import InputError
from fedmia.data.datasets import clinical, images, social, text
from fedmia.data.datasets.base import DataFile, DatasetSpec
from fedmia.data.raw_table import RawTable

__all__ = [
    "BUILTIN_DATASET_NAMES",
    "DATASETS",
    "DataFile",
    "DatasetSpec",
    "load_dataset",
    "register_dataset",
]

DATASETS: dict[str, DatasetSpec] = {
    spec.name: spec for module in (clinical, social, images, text) for spec in module.SPECS
}
BUILTIN_DATASET_NAMES = frozenset(DATASETS)


def register_dataset(spec: DatasetSpec) -> None:
    """Make `spec` available as `data.name` in this process.

    The data is validated as a file is, each time a study is planned.

    Args:
        spec: The data set. It replaces an earlier registration of the same name.

    Raises:
        InputError: `spec.name` is the name of a built-in data set.
    """
    if spec.name in BUILTIN_DATASET_NAMES:
        raise InputError(
            f"DatasetSpec.name: '{spec.name}' is a built-in data set; choose another name"
        )
    DATASETS[spec.name] = spec


def load_dataset(name: str) -> RawTable:
    """Read the built-in or registered data set `name`.

    Raises:
        InputError: Reading fails, or a registered `DatasetSpec` specifies an absent column.
    """
    spec = DATASETS[name]
    raw_table = spec.read_raw_table()
    if name in BUILTIN_DATASET_NAMES:
        return raw_table
    column_options = {
        "label": (spec.label,),
        "text": (spec.text,) if spec.text else (),
        "groups": spec.groups,
        "categorical": spec.categorical,
        "missing_by_column": spec.missing_by_column,
    }
    for field_name, column_names in column_options.items():
        for column_name in column_names:
            raw_table.resolve_column_name(column_name, f"DatasetSpec.{field_name}")
    # The trial cache is keyed by this hash, and these options are in no scenario key.
    digest = hashlib.sha256(repr((raw_table.sha256, column_options, spec.task)).encode())
    return replace(raw_table, sha256=digest.hexdigest())
