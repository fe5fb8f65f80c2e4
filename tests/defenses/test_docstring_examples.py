"""The examples in the docstrings of `Defense`, which the API reference shows."""

import inspect
import math
import re
import textwrap

import pytest

from fedmia.defenses import Defense
from tests.support import run_study


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(Defense, "kinds", dict(Defense.kinds))


def run_example(documented_object):
    [source] = re.findall(r"```python\n(.*?)```", inspect.getdoc(documented_object), re.DOTALL)
    namespace = {"__name__": "example"}
    exec(textwrap.dedent(source), namespace)
    return namespace


def test_batch_hook_example_runs_alone_and_with_record_level_dp(scenario_dict):
    defenses = run_example(Defense)["defenses"]
    record_dp = {"kind": "local_dp", "noise_multiplier": 4, "with": ["feature_masking"]}
    summary = run_study(scenario_dict, trials=1, defenses=[*defenses, record_dp]).summary
    assert summary["cell"].nunique() == 4
    assert summary["epsilon"].iloc[-1] < math.inf


def test_mechanism_example_has_finite_epsilon(scenario_dict):
    run_example(Defense.protect)
    summary = run_study(scenario_dict, trials=1, defenses=["noisy_update"]).summary
    assert (summary["epsilon"] < math.inf).all()
