"""A cache key changes with everything that user code can reach, or is never reused."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import fedmia
from fedmia.core.fingerprint import Fingerprint
from fedmia.storage.trial_cache import TrialArtifacts, TrialCache
from tests.support import run_study

SOURCES = {
    "global": "limit = VALUE\ndef hook(): return limit",
    "nested_global": "limit = VALUE\ndef hook(): return [(lambda: limit)() for _ in 'a']",
    "helper": "limit = VALUE\ndef helper(): return limit\ndef hook(): return helper()",
    "closure": "hook = (lambda limit: lambda: limit)(VALUE)",
    "keyword_default": "def hook(*, limits=[VALUE]): return limits",
    "class_attribute": "class Base: limit = VALUE\nclass hook(Base): pass",
    "static_method": "limit = VALUE\nclass hook:\n  @staticmethod\n  def get(): return limit",
    "property": "limit = VALUE\nclass hook:\n  @property\n  def get(self): return limit",
    "instance": "class A: pass\na = A()\na.limit = {'k': {VALUE}}\ndef hook(): return a",
    "array": "import numpy as np\na = np.zeros(9999)\na[5000] = VALUE\ndef hook(): return a",
    "tensor": "import torch\na = torch.tensor(VALUE).bfloat16()\ndef hook(): return a",
    "defaultdict": "import collections\nhook = collections.defaultdict(lambda: VALUE)",
    "namespace": "import argparse\nhook = argparse.Namespace(limit=VALUE)",
    "tensor_hook": "import torch\nhook = torch.ones(1, requires_grad=True)\n"
    "hook.register_hook(lambda gradient: VALUE * gradient)",
    "parametrized": "import torch\nfrom torch import nn\ntorch.manual_seed(VALUE)\n"
    "hook = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))",
    "layer_hook": "import torch\nfrom torch import nn\ntorch.manual_seed(VALUE)\n"
    "hook = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)), nn.GRU(2, 2))",
    "partial": "import functools\nhook = functools.partial(max, VALUE)",
    "cached": "import functools\nlimit = VALUE\nhook = functools.cache(lambda: limit)",
    "decorated": "import torch\nlimit = VALUE\n@torch.no_grad()\ndef hook(): return limit",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A: x: int\n"
    "a = A(VALUE)\ndef hook(): return a",
}


def create_fingerprint(source):
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return Fingerprint(namespace["hook"])


@pytest.mark.parametrize("name", SOURCES)
def test_the_digest_depends_on_each_reachable_value(name):
    first, repeated, changed = (
        create_fingerprint(SOURCES[name].replace("VALUE", value)) for value in "112"
    )
    assert first.unverifiable == []
    assert first.digest == repeated.digest != changed.digest


@pytest.mark.parametrize(
    "source",
    [
        "def hook(): return open('limit.txt')",
        "import os\ndef hook(): return os.environ['LIMIT']",
        "from os import environ\ndef hook(): return environ['LIMIT']",
        "import numpy as np\ndef hook(): return np.loadtxt('limits.txt')",
        "from numpy import load as get\ndef hook(): return get('limits.npy')",
        "def hook():\n  import time\n  return time.time()",
        "import pathlib\nflag = pathlib.Path('flag')\ndef hook(): return flag.exists()",
        "def hook(): return globals()['limit']",
        "values = (value for value in 'ab')\ndef hook(): return next(values)",
    ],
)
def test_external_input_is_unverifiable(source):
    assert create_fingerprint(source).unverifiable


def test_another_process_gets_the_same_digest_until_an_imported_helper_changes(tmp_path):
    (tmp_path / "direct.py").write_text("from indirect import LIMIT\nNAMES = {'a', 'b', 'c'}")
    script = """
        from fedmia.core.fingerprint import Fingerprint
        def hook():
            import direct
            return direct.LIMIT
        print(Fingerprint(hook).digest)
    """
    digests = []
    for limit in (1, 1, 22):
        (tmp_path / "indirect.py").write_text(f"LIMIT = {limit}")
        command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        digests.append(subprocess.check_output(command, env=environment))
    assert digests[0] == digests[1] != digests[2]


def test_a_study_is_cached_by_a_closure_and_never_by_a_file(scenario_dict, tmp_path, monkeypatch):
    monkeypatch.setattr(fedmia.Defense, "kinds", dict(fedmia.Defense.kinds))
    monkeypatch.setattr("fedmia.report.page.write_report", lambda *_: None)
    limit = 1.0

    class Bounded(fedmia.Defense):
        kind: str = "bounded"

        def change_update(self, step, sent):
            step.trained.clamp_(sent - limit, sent + limit)

    class FromFile(fedmia.Defense):
        kind: str = "from_file"

        def change_update(self, step, sent):
            step.trained.mul_(float((tmp_path / "factor").read_text()))

    def get_cache_keys():
        results = run_study(
            scenario_dict, tmp_path / "out", trials=1, defenses=["bounded", "from_file"]
        )
        assert "trained again on every run" in results.notes[-1]
        return [cell["cache"] for cell in results.run["cells"]]

    (tmp_path / "factor").write_text("1")
    first = get_cache_keys()
    second = get_cache_keys()
    limit = 1e-5
    assert first[0] == second[0] != get_cache_keys()[0]
    assert first[1] != second[1]


def test_no_corruption_of_a_cache_entry_returns_other_values(tmp_path):
    cache = TrialCache(tmp_path / "key", "trial", frozenset())
    cache.save(0, TrialArtifacts({"a": np.ones(2), "b": np.zeros(1)}, {"c": np.ones(1)}))
    cache.save(1, TrialArtifacts({"a": np.zeros(2), "b": np.zeros(1)}, {"c": np.ones(1)}))
    for path in (cache.directory / "trial_0.npz", cache.directory / "trial_0.rest.npz"):
        content = path.read_bytes()
        for offset in range(len(content)):
            corrupt = bytearray(content)
            corrupt[offset] ^= 0xFF
            path.write_bytes(corrupt)
            for artifacts in cache.load([0]).values():
                values = {
                    name: array.tolist()
                    for name, array in (artifacts.weights | artifacts.auxiliary_arrays).items()
                }
                assert values == {"a": [1, 1], "b": [0], "c": [1]}
        path.write_bytes(content)
    assert list(cache.load([0])) == [0]
    (cache.directory / "trial_1.npz").replace(cache.directory / "trial_0.npz")
    assert cache.load([0]) == {}
