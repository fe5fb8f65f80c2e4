"""Data sets that a user adds with `register_dataset`."""

import numpy as np
import pandas as pd
import pytest

import fedmia
from fedmia.data.datasets import BUILTIN_DATASET_NAMES, DATASETS, DatasetSpec, register_dataset
from fedmia.data.records import load_records
from fedmia.data.settings import DataSettings
from tests.support import run_study

FRAME = pd.DataFrame({"age": 20 + np.arange(120) % 50, "ward": [1, 2, 3] * 40, "ill": [0, 1] * 60})


@pytest.fixture(autouse=True)
def restore_registry():
    yield
    for name in DATASETS.keys() - BUILTIN_DATASET_NAMES:
        del DATASETS[name]


def register_and_load(frame=FRAME, **fields):
    defaults = {"name": "clinic", "read": lambda: frame, "label": "ill"}
    register_dataset(DatasetSpec(**defaults | fields))
    return load_records(DataSettings(name="clinic"))


def test_registered_dataset_matches_its_file_in_worker_processes(scenario_dict, hospitals):
    register_dataset(
        DatasetSpec(
            name="clinic",
            read=lambda: pd.read_csv(hospitals),
            label="diagnosis",
            groups=["hospital"],
        )
    )
    results = run_study(scenario_dict, workers=2, data={"name": "clinic"}, subpopulations={})
    pd.testing.assert_frame_equal(results.summary, run_study(scenario_dict).summary)
    assert DataSettings(name="clinic").description == "clinic"


def test_builtin_name_is_rejected():
    with pytest.raises(fedmia.InputError, match="'heart' is a built-in data set"):
        register_and_load(name="heart")
    assert DATASETS["heart"].label == "disease"


def test_reregistration_replaces_the_spec_and_changes_the_cache_hash():
    original = register_and_load()
    assert register_and_load().sha256 == original.sha256
    variants = [
        register_and_load(label="ward"),
        register_and_load(categorical=["Ward"]),
        register_and_load(missing_by_column={"AGE": [20]}),
        register_and_load(FRAME[:60]),
    ]
    assert len({records.sha256 for records in (original, *variants)}) == 5
    assert variants[0].label.names == variants[1].features["ward"].names == ("1", "2", "3")
    assert np.isnan(variants[2].features["age"]).sum() == 3


def test_registered_dataset_is_validated_like_a_file():
    with pytest.raises(fedmia.InputError, match="column 'age' has -9999"):
        register_and_load(FRAME.replace({"age": {20: -9999}}))
    with pytest.raises(fedmia.InputError, match="like a continuous measurement"):
        register_and_load(label="age")
    records = register_and_load(FRAME.assign(patient_id=np.arange(120) // 6))
    assert records.repeated_identifier.name == "patient_id"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"read": FRAME}, "expected a function"),
        ({"read": FRAME.to_numpy}, "must return a pandas DataFrame, got ndarray"),
        ({"read": lambda: FRAME[["weight"]]}, r"KeyError.*test_registration.py, line \d+"),
        ({"categorical": ["wart"]}, "DatasetSpec.categorical: clinic has no column 'wart'"),
        ({"groups": "ward"}, "DatasetSpec.groups: expected a list"),
        ({"missing_by_column": {"age": "99"}}, "DatasetSpec.missing_by_column: expected a list"),
    ],
)
def test_invalid_spec_is_rejected(fields, message):
    with pytest.raises(fedmia.InputError, match=message):
        register_and_load(**fields)
