"""The GPU code path: on the meta device everywhere, and on CUDA where it is available."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode

import fedmia
from fedmia.core import process_pool
from fedmia.defenses.digestive import Digestive
from fedmia.execution.batches import create_groups
from fedmia.execution.worker import BatchWorker
from fedmia.planning.plan import plan_study
from fedmia.simulation import batch_training
from fedmia.simulation.trial_batch import TrialBatch
from fedmia.training.trainer import Trainer
from tests.attacks.test_round_attacks import PASSIVE_ROUND_ATTACKS
from tests.defenses.test_training_defenses import FAST_DEFENSE_SETTINGS, TRAINING_DEFENSE_KINDS
from tests.support import (
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
)

DEFENSES = [
    {"kind": "local_dp", "epsilon": 2},
    {
        "kind": "local_dp",
        "unit": "client",
        "epsilon": 8,
        "with": [{"kind": "central_dp", "epsilon": 8}],
    },
    {"kind": "digestive", "surrogate_steps": 2},
]


class HostReadCounter(TorchFunctionMode):
    """Counts device-to-host reads of meta tensors, and answers them with ones.

    Unlike torch's meta kernels, it also rejects every call that mixes devices, as CUDA does.
    """

    def __init__(self):
        super().__init__()
        self.read_counts = Counter()
        self.operation_count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        keywords = keywords or {}
        leaves = torch.utils._pytree.tree_leaves((arguments, keywords))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.operation_count += any(tensor.is_meta for tensor in tensors)
        if tensors and tensors[0].is_meta and name in ("tolist", "cpu", "item", "__bool__"):
            self.read_counts[name] += 1
            return function(torch.ones_like(tensors[0], device="cpu"))
        if name not in ("to", "copy_"):
            assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, name
        return function(*arguments, **keywords)


@pytest.mark.parametrize("strategy", ["fedprox", "fedmedian"])
@pytest.mark.parametrize("defense", DEFENSES, ids=lambda defense: defense["kind"])
def test_trial_batch_stays_on_device_without_host_reads_per_step(scenario_dict, defense, strategy):
    read_counts = []
    defense = {
        key: value for key, value in defense.items() if key != "with" or strategy == "fedprox"
    }
    for step_count in (1, 4):
        scenario_dict["federation"] = {
            "clients": 3,
            "rounds": 1,
            "local_steps": step_count,
            "strategy": strategy,
        }
        scenario = fedmia.Scenario.from_dict(
            {**scenario_dict, "attacks": ["loss", *PASSIVE_ROUND_ATTACKS], "defenses": [defense]}
        )
        with HostReadCounter() as counter:
            [result] = BatchWorker(plan_study(scenario, 1))(
                [TrialBatch(0, range(1))], torch.device("meta")
            )
        assert result.failure is None
        read_counts.append(counter.read_counts)
    assert read_counts[0] == read_counts[1] != {}


@pytest.mark.parametrize("kind", [*TRAINING_DEFENSE_KINDS, "local_dp"])
def test_training_defenses_and_cnn_stay_on_device_without_host_reads_per_step(kind):
    settings = {
        **FAST_DEFENSE_SETTINGS,
        "local_dp": {"epsilon": 8},
        "selena": {"models": 2, "left_out": 1, "epochs": 1},
    }
    read_counts = []
    model = {"kind": "cnn"} if kind in ("local_dp", "augmentation") else {}
    for step_count in (1, 3):
        scenario = fedmia.Scenario(
            data={"name": "digits"},
            subpopulations={"kind": "random"},
            game={"members": 40, "reserve": 0.1},
            federation={"clients": 2, "rounds": 1, "local_steps": step_count},
            model=model,
            defenses=[{"kind": kind, **settings.get(kind, {})}],
        )
        plan = plan_study(scenario, 1)
        with HostReadCounter() as counter:
            [result] = BatchWorker(plan)([TrialBatch(0, range(1))], torch.device("meta"))
        assert result.failure is None
        read_counts.append(counter.read_counts)
    assert read_counts[0] == read_counts[1] != {}


def test_stack_is_split_on_out_of_memory(monkeypatch):
    trainer = make_trainer(make_random_table(), front=Digestive(width=4))
    federations = [make_federation([20] * 7, clip=np.inf, noise=0, rounds=2)]
    expected = train_federations(trainer, federations)
    train = Trainer.train

    def train_with_memory_limit(self, weights, jobs, *client_states):
        train(self, weights, jobs, *client_states)
        if len(jobs) > 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "train", train_with_memory_limit)
    torch.testing.assert_close(train_federations(trainer, federations), expected, atol=1e-4, rtol=0)


def test_trial_batch_is_split_down_to_one_trial_on_out_of_memory(scenario_dict, monkeypatch):
    expected = run_study(scenario_dict).summary
    train = batch_training._train_stack
    max_trial_count = 2

    def train_with_memory_limit(trainer, trials, connect):
        if len(trials) > max_trial_count:
            raise torch.OutOfMemoryError("out of memory")
        return train(trainer, trials, connect)

    monkeypatch.setattr(batch_training, "_train_stack", train_with_memory_limit)
    np.testing.assert_allclose(run_study(scenario_dict).summary["auc"], expected["auc"], atol=1e-4)
    max_trial_count = 0
    with pytest.raises(fedmia.StudyError, match="out of memory"):
        run_study(scenario_dict)


def test_trials_are_divided_among_gpu_processes(scenario_dict):
    plan = plan_study(fedmia.Scenario.from_dict({**scenario_dict, "trials": 199}), 1)
    groups = create_groups(plan, on_gpu=True)
    assert [len(batch.trials) for [batch] in groups] == [64, 64, 64, 8]


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fedadam", "clients_per_round": 2},
        {"strategy": "fedprox", "local": (1, 1), "central": (1, 1)},
    ],
)
def test_operation_count_of_a_round_does_not_depend_on_federations_or_clients(options, monkeypatch):
    monkeypatch.setattr("fedmia.training.device._get_stack_bytes", lambda device: 2**32)
    trainer = make_trainer(make_random_table(), device=torch.device("meta"))
    operation_counts = set()
    for federation_count, client_count in ((2, 3), (9, 20)):
        federations = [
            make_federation([5] * client_count, trial=trial, rounds=2, local_steps=3, **options)
            for trial in range(federation_count)
        ]
        with HostReadCounter() as counter:
            train_federations(trainer, federations)
        operation_counts.add(counter.operation_count)
    [operation_count] = operation_counts
    assert operation_count > 100


def get_worker_and_process_ids(_):
    return process_pool.get_worker_index(), os.getpid()


def test_workers_have_distinct_indices_for_gpu_selection():
    pairs = set(process_pool.map_in_order(get_worker_and_process_ids, range(5000), workers=2))
    assert sorted(number for number, _ in pairs) == [0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "defense", ["none", {"kind": "central_dp", "noise_multiplier": 0, "clip": 0.1}]
)
def test_deterministic_gpu_results_match_cpu(scenario_dict, defense):
    scenario_dict |= {"attacks": ["loss", *PASSIVE_ROUND_ATTACKS], "defenses": [defense]}
    scenario_dict |= {
        "training": {"optimizer": "sgd", "batch_size": 1000},
        "federation": {"rounds": 3},
    }
    cpu_results, gpu_results = (
        fedmia.run(fedmia.Scenario.from_dict(scenario_dict), device=device)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu_results.summary["auc"], cpu_results.summary["auc"], atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("defense", DEFENSES, ids=lambda defense: defense["kind"])
def test_stochastic_gpu_intervals_overlap_cpu_intervals(scenario_dict, defense):
    scenario = fedmia.Scenario.from_dict({**scenario_dict, "trials": 200, "defenses": [defense]})
    cpu_results, gpu_results = (
        fedmia.run(scenario, device=device).summary for device in ("cpu", "cuda")
    )
    assert (gpu_results["advantage_low"] <= cpu_results["advantage_high"]).all()
    assert (cpu_results["advantage_low"] <= gpu_results["advantage_high"]).all()


GPU_STUDIES = {
    "record_dp": {"defenses": [DEFENSES[0]], "attacks": ["boundary", *PASSIVE_ROUND_ATTACKS]},
    "client_dp": {"defenses": [DEFENSES[1]]},
    "digestive": {"defenses": [DEFENSES[2]]},
    "hooks": {"defenses": ["mixup", "dropout", "mmd", "adversarial"], "game": {"reserve": 0.2}},
    "cnn": {"defenses": ["none", DEFENSES[0]], "model": {"kind": "cnn"}},
    "module": {"model": {"factory": "tests.user_models:batch_norm"}, "data": {"name": "rand"}},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_STUDIES)
def test_gpu_results_repeat_exactly_also_after_a_resume(name, tmp_path):
    scenario = fedmia.Scenario(
        trials=5,
        subpopulations={"kind": "random"},
        federation={"clients": 6, "rounds": 4, "partition": "dirichlet"},
        **{"data": {"name": "digits"}, **GPU_STUDIES[name]},
    )
    expected = fedmia.run(scenario, tmp_path, device="cuda", workers=1)
    expected_scores = expected.scores(0)
    next(tmp_path.glob("cache/*/trial_2.npz")).unlink()
    resumed = fedmia.run(scenario, tmp_path, device="cuda", workers=4)
    repeated = fedmia.run(scenario, device="cuda")
    for results in (resumed, repeated):
        pd.testing.assert_frame_equal(results.trials, expected.trials, check_exact=True)
    pd.testing.assert_frame_equal(resumed.scores(0), expected_scores, check_exact=True)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["", "torch.ones(1, requires_grad=True).backward()"])
def test_workers_run_autograd_on_a_machine_with_a_gpu(device, setup):
    code = f"""
import torch, fedmia
{setup}
scenario = fedmia.Scenario(
    trials=3, data={{"name": "rand"}}, subpopulations={{"kind": "random"}},
    federation={{"rounds": 1}}, model={{"factory": "tests.user_models:mlp"}},
    defenses=["none", {{"kind": "local_dp", "epsilon": 2}}],
)
for _ in range(2):
    fedmia.run(scenario, device="{device}", workers=2)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
