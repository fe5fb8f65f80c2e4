"""Autograd in forked workers, with a registered accelerator in place of a GPU."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch, fedmia
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from fedmia.training.forking import can_fork_autograd

_setup_privateuseone_for_python_backend()
torch.cuda.device_count = lambda: 1
scenario = fedmia.Scenario(
    trials=1, data={"name": "rand"}, subpopulations={"kind": "random"},
    federation={"rounds": 1, "local_steps": 1}, model={"factory": "tests.user_models:mlp"},
    defenses=["none", {"kind": "local_dp", "noise_multiplier": 0}],
)
expected = fedmia.run(scenario, device="cpu", workers=2).summary
assert can_fork_autograd()
torch.ones(1, requires_grad=True).backward()
assert not can_fork_autograd()
assert fedmia.run(scenario, device="cpu", workers=2).summary.equals(expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_module_trains_before_and_after_a_backward_pass_in_the_main_process():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
