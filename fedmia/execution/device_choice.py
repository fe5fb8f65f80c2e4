"""Selects the device for `device = "auto"`, from a cost model of the study.

The model uses fixed rates and no timing, so that the choice is reproducible.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedmia.execution.batches import create_groups
from fedmia.planning.plan import CellPlan

# One core of a server processor.
_CPU_SECONDS_PER_MULTIPLICATION = 4e-11
_CPU_SECONDS_PER_WEIGHT = 1e-9
_CPU_SECONDS_PER_NOISE_SAMPLE = 4e-9
# A data center GPU, in float32.
_GPU_SECONDS_PER_MULTIPLICATION = 4e-13
_GPU_SECONDS_PER_WEIGHT = 2e-11
_GPU_STARTUP_SECONDS = 3.0
# The host's time for a tensor operation, whatever its size.
_CPU_SECONDS_PER_OPERATION = 4e-6
_GPU_SECONDS_PER_OPERATION = 2e-5
_SECONDS_PER_SCORE = 5e-8

_OPERATIONS_PER_STEP = 60
_OPERATIONS_PER_ATTACK_ROUND = 60
_OPERATIONS_PER_TRIAL = 200
# The forward pass and the two products of the backward pass.
_PASSES_PER_STEP = 3


class _Work(NamedTuple):
    """The totals of a cell that determine its duration on either device."""

    multiplications: float
    weight_updates: float
    noise_samples: float
    scores: float
    stacked_operations: float
    """Tensor operations that serve all trials of a group, for one group."""
    trial_operations: float
    """Tensor operations that serve one trial or one client."""


def should_use_gpu(
    plan: Sequence[CellPlan],
    cached_device: str | None,
    core_count: int,
    gpu_count: int,
    processes_per_gpu: int = 1,
    *,
    is_stacked: bool = True,
) -> bool:
    """Estimate whether `gpu_count` GPUs finish the study before `core_count` cores do.

    Args:
        plan: The plans of all cells.
        cached_device: The device type of the study's cached trials, which takes precedence, because
            another device draws other random numbers.
        core_count: The number of processes that would train on CPUs.
        gpu_count: The number of GPUs.
        processes_per_gpu: The number of processes that would share each GPU.
        is_stacked: Whether the engine trains many clients per tensor operation.
    """
    if cached_device:
        return cached_device == "cuda"
    work = _Work(*np.sum([_count_work(cell_plan, is_stacked) for cell_plan in plan], axis=0))
    cpu_groups, gpu_groups = (create_groups(plan, on_gpu=on_gpu) for on_gpu in (False, True))
    cpu_seconds = (
        work.multiplications * _CPU_SECONDS_PER_MULTIPLICATION
        + work.weight_updates * _CPU_SECONDS_PER_WEIGHT
        + work.noise_samples * _CPU_SECONDS_PER_NOISE_SAMPLE
        + _count_operations(work, len(cpu_groups) / len(plan)) * _CPU_SECONDS_PER_OPERATION
        + work.scores * _SECONDS_PER_SCORE
    ) / min(core_count, len(cpu_groups))
    kernel_seconds = (
        work.multiplications * _GPU_SECONDS_PER_MULTIPLICATION
        + work.weight_updates * _GPU_SECONDS_PER_WEIGHT
    ) / min(gpu_count, core_count, len(gpu_groups))
    host_seconds = (
        _count_operations(work, len(gpu_groups) / len(plan)) * _GPU_SECONDS_PER_OPERATION
        + work.scores * _SECONDS_PER_SCORE
    ) / min(gpu_count * processes_per_gpu, core_count, len(gpu_groups))
    gpu_seconds = kernel_seconds + host_seconds
    return bool(_GPU_STARTUP_SECONDS + gpu_seconds < cpu_seconds)


def _count_operations(work: _Work, groups_per_cell: float) -> float:
    return work.stacked_operations * groups_per_cell + work.trial_operations


def _count_work(cell_plan: CellPlan, is_stacked: bool) -> _Work:
    cell = cell_plan.cell
    federation = cell.scenario.federation
    model_spec = cell_plan.model_spec
    guarantees = cell_plan.guarantees[cell.defense.local_training]
    mechanisms = [guarantee.mechanism for guarantee in guarantees.values()]
    step_count = float(np.mean([mechanism.steps for mechanism in mechanisms]))
    batch_size = float(np.minimum([*guarantees], cell.scenario.training.batch_size).mean())
    model_steps = cell_plan.training_run_count * federation.round_size * step_count
    trial_count = len(cell.trials)
    row_count = len(cell_plan.game.population.table)
    attack_rounds = trial_count * federation.rounds * len(cell_plan.round_attacks)
    attacked_rows = attack_rounds * min(row_count, cell.scenario.candidates)
    passes = _PASSES_PER_STEP * (model_steps * batch_size + attacked_rows) + trial_count * row_count
    # A hook or an input transform adds about as many operations as the model has.
    step_operations = _OPERATIONS_PER_STEP * (
        1 + len(cell.defense.hooks) + bool(cell.defense.front)
    )
    trial_operations = (
        attack_rounds * _OPERATIONS_PER_ATTACK_ROUND + trial_count * _OPERATIONS_PER_TRIAL
    )
    if not (is_stacked and model_spec.is_stacked and not (federation.mods or federation.train)):
        trial_operations += int(model_steps * step_operations)
    has_noise = any(mechanism.noise_multiplier for mechanism in mechanisms)
    return _Work(
        multiplications=passes * model_spec.multiplication_count,
        weight_updates=model_steps * model_spec.size,
        noise_samples=model_steps * model_spec.size * has_noise,
        scores=trial_count * row_count * len(cell_plan.scored_attacks),
        stacked_operations=step_count
        * step_operations
        * cell_plan.training_run_count
        / trial_count,
        trial_operations=trial_operations,
    )
