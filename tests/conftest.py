import signal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

import fedmia.federation  # noqa: F401 (switches Flower's telemetry off before any test imports it)
from tests.support import write_hospitals

# A shell that runs the tests in the background would have every child ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tensors are tiny, and threads would only wait for each other.
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def hospitals(tmp_path):
    return write_hospitals(tmp_path / "patients.csv")


@pytest.fixture
def scenario_dict(hospitals):
    """A small scenario, as a dictionary."""
    return {
        "trials": 6,
        "combine": False,
        "data": {"path": str(hospitals), "label": "diagnosis"},
        "subpopulations": {"column": "hospital"},
        "federation": {"clients": 2, "rounds": 2, "local_steps": 5},
        "model": {"hidden": [8]},
    }


@pytest.fixture
def noise(scenario_dict, tmp_path):
    """A scenario whose labels can only be memorised."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((400, 30))).assign(label=rng.integers(0, 5, 400))
    frame.to_csv(tmp_path / "noise.csv", index=False)
    data = {"path": tmp_path / "noise.csv", "label": "label"}
    return {
        **scenario_dict,
        "data": data,
        "subpopulations": {"kind": "random"},
        "model": {"hidden": [128]},
    }
