"""`fedmia plan`: summarizes a study and estimates its duration without running it."""

import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedmia.config.search_space import count_federations, list_rungs
from fedmia.core.arrays import IntArray
from fedmia.core.errors import TrainingError, format_list
from fedmia.evaluation.scoring import CellScorer
from fedmia.evaluation.summary import get_cell_columns
from fedmia.execution.batches import create_groups
from fedmia.execution.tuning import require_held_out_records
from fedmia.execution.worker import BatchWorker
from fedmia.federation.spec import FederationSpec
from fedmia.game.split import COMPARISONS, MembershipSplit
from fedmia.metrics.inference import (
    MIN_TRIALS_FOR_A_VERDICT,
    SIGNIFICANCE_LEVEL,
    compute_betting_p_value,
)
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.plan import CellPlan, collect_warnings
from fedmia.simulation.trial_batch import BatchResult
from fedmia.storage.plan_summary import StudyPlanSummary

_MAX_TIMED_CELLS = 6
_STARTUP_AND_REPORT_SECONDS = 7
_COST_NEUTRAL_PREFIXES = ("defense", "seed", "game.kind", "game.bias", "game.shift")
"""Swept settings with these prefixes are assumed not to change the time per trial."""

# A probe has four rounds. The setup counts toward round 1 and the final attacks toward round 4.
_PROBE_ROUND_COUNT = 4
_SHORT_ROUND = 2
_LONG_ROUND = 3
_EXTRA_STEPS = 30
"""The number of local steps that `_LONG_ROUND` has beyond the single step of every round."""


def summarize_plan(
    plan: Sequence[CellPlan], worker_count: int, device: torch.device
) -> StudyPlanSummary:
    """Describe each cell of `plan`, and estimate the study's duration from short probe runs.

    Args:
        plan: The plans, indexed by cell number.
        worker_count: The number of processes that the study would train in, if on CPUs.
        device: The device to time the probes on.

    Raises:
        InputError: If a tuning candidate is invalid.
        TrainingError: If a probe fails.
    """
    require_held_out_records(plan)
    for cell in (cell_plan.cell for cell_plan in plan):
        for candidate in cell.tuning_candidates:
            cell.with_tuned_settings(candidate)
    populations = {id(cell_plan.game.population): cell_plan.game.population for cell_plan in plan}
    return StudyPlanSummary(
        cells=pd.DataFrame([_describe_cell(cell_plan) for cell_plan in plan]),
        groups=[
            dict(zip(population.group_names, population.group_sizes.tolist(), strict=True))
            for population in populations.values()
        ],
        seconds=_estimate_study_seconds(plan, worker_count if device.type == "cpu" else 1, device),
        warnings=[*dict.fromkeys(_list_power_warnings(plan)), *collect_warnings(plan)],
    )


def _describe_cell(cell_plan: CellPlan) -> dict[str, object]:
    strongest_defense = min(
        cell_plan.guarantees, key=lambda defense: cell_plan.get_weakest_guarantee(defense).epsilon
    )
    noise_multipliers = [
        guarantee.mechanism.noise_multiplier
        for guarantee in cell_plan.guarantees[strongest_defense].values()
    ]
    bounded_observers = {
        f"bounds_{comparison}": format_list(
            dict.fromkeys(
                instance.attack.observer
                for instance in cell_plan.attack_instances
                if "tight" in select_guarantee(cell_plan, instance, comparison).applicable_bounds
                and comparison in cell_plan.split_statistics.comparisons[instance.scope]
            )
        )
        for comparison in COMPARISONS
    }
    return {
        **get_cell_columns(cell_plan),
        "federations": cell_plan.training_run_count + _count_tuning_federations(cell_plan),
        "clients": cell_plan.game.partition.clients,
        "fewest_members": cell_plan.split_statistics.client_sizes[0],
        "most_members": cell_plan.split_statistics.client_sizes[-1],
        "epsilon": cell_plan.get_weakest_guarantee(strongest_defense).epsilon,
        "least_noise": min(noise_multipliers),
        "most_noise": max(noise_multipliers),
        **bounded_observers,
    }


def _count_tuning_federations(cell_plan: CellPlan) -> int:
    return count_federations(list_rungs(len(cell_plan.cell.tuning_candidates)))


def _list_power_warnings(plan: Sequence[CellPlan]) -> Iterator[str]:
    """Yield a warning for each cell with too few trials or warm-up trials."""
    row_count = sum(cell_plan.summary_row_count for cell_plan in plan)
    for cell_plan in plan:
        scenario = cell_plan.cell.scenario
        if scenario.trials < MIN_TRIALS_FOR_A_VERDICT:
            yield f"Fewer than {MIN_TRIALS_FOR_A_VERDICT} trials give no verdict on any bound."
        requested_warmup = max(attack.warmup for attack in cell_plan.cell.attacks)
        if requested_warmup > (scenario.warmup or 1):
            yield (
                f"The attacks request {requested_warmup} warm-up trials, and are weaker with "
                f"warmup={scenario.warmup}."
            )
        for instance in cell_plan.attack_instances:
            guarantee = select_guarantee(cell_plan, instance, "outsiders")
            observer = instance.attack.observer
            bound = cell_plan.get_weakest_guarantee(guarantee.defense, observer).advantage
            if "tight" in guarantee.applicable_bounds and bound < 0.99:
                min_trial_count = next(
                    trial_count
                    for trial_count in count(1)
                    if compute_betting_p_value(np.ones(trial_count), bound)
                    <= SIGNIFICANCE_LEVEL / row_count
                )
                if min_trial_count > scenario.trials:
                    yield (
                        f"In {cell_plan.cell.name}, even a perfect attack on outsiders needs "
                        f"{min_trial_count} trials to be shown above the mechanism bound."
                    )


def _estimate_study_seconds(
    plan: Sequence[CellPlan], worker_count: int, device: torch.device
) -> float:
    """Time up to `_MAX_TIMED_CELLS` distinct cells, and use their median for the other cells."""
    costs: dict[object, tuple[float, float]] = {}
    shared_states: dict[object, dict[Hashable, Any]] = defaultdict(dict)
    total_seconds = 0.0
    for cell_plan in plan:
        cell = cell_plan.cell
        swept_settings = [
            (name, value)
            for name, value in cell.swept_settings.items()
            if not name.startswith(_COST_NEUTRAL_PREFIXES)
        ]
        key = (cell.defense.name, *swept_settings)
        if key not in costs and len(costs) < _MAX_TIMED_CELLS:
            costs[key] = _estimate_trial_seconds(cell_plan, device, shared_states[cell_plan.game])
        training_seconds, scoring_seconds = costs.get(key) or np.median([*costs.values()], axis=0)
        audit = cell.scenario.audit
        audit_run_count = audit.runs * len(audit.kinds) if audit else 0
        run_count = len(cell.trials) + audit_run_count + _count_tuning_federations(cell_plan)
        total_seconds += training_seconds * run_count
        total_seconds += scoring_seconds * len(cell.trials)
    return _STARTUP_AND_REPORT_SECONDS + total_seconds / worker_count


def _estimate_trial_seconds(
    cell_plan: CellPlan, device: torch.device, shared_state: dict[Hashable, Any]
) -> tuple[float, float]:
    """Time one shortened batch, and extrapolate to the cell's round and step counts.

    Returns:
        The training seconds and the scoring seconds per trial.
    """
    module_count = len(sys.modules)
    result, seconds = _run_probe(cell_plan, device)
    # Lazy imports and the loading of GPU kernels occur once per study, not once per batch.
    if len(sys.modules) > module_count or device.type != "cpu":
        result, seconds = _run_probe(cell_plan, device)
    round_count = cell_plan.cell.scenario.federation.rounds
    guarantees = cell_plan.guarantees[cell_plan.cell.defense.local_training].values()
    step_count = float(np.mean([guarantee.mechanism.steps_per_round for guarantee in guarantees]))
    round_seconds = seconds[_SHORT_ROUND]
    step_seconds = max(0, seconds[_LONG_ROUND] - round_seconds) / _EXTRA_STEPS
    fixed_seconds = max(0, seconds[1] + seconds[_PROBE_ROUND_COUNT] - 2 * round_seconds)
    batch_seconds = fixed_seconds + round_count * (round_seconds + (step_count - 1) * step_seconds)
    scorer = CellScorer(cell_plan, shared_state)
    scoring_seconds = []
    for statistics in result.trial_statistics:
        start_time = time.perf_counter()
        scorer.score_trial(statistics)
        scoring_seconds.append(time.perf_counter() - start_time)
    # The learned attacks refit at growing intervals, so the median represents a long study.
    return batch_seconds / len(result.trial_statistics), float(np.median(scoring_seconds))


def _run_probe(cell_plan: CellPlan, device: torch.device) -> tuple[BatchResult, dict[int, float]]:
    """Run the cell's first batch as a probe. Return its result and its seconds by round number."""
    cell = cell_plan.cell
    group = create_groups([cell_plan], on_gpu=device.type == "cuda")[0]
    settings = cell.scenario.federation.model_copy(update={"rounds": _PROBE_ROUND_COUNT})
    probe_cell = replace(cell, scenario=cell.scenario.model_copy(update={"federation": settings}))
    timer = _RoundTimer()
    probe_plan = _ProbePlan(**_get_field_values(replace(cell_plan, cell=probe_cell)), timer=timer)
    [result] = BatchWorker({cell.number: probe_plan})(group, device)
    timer.start_round(1)
    if result.failure:
        raise TrainingError(f"{cell.name} fails in the run that times it: {result.failure}")
    return result, timer.seconds


class _RoundTimer:
    """Sums the elapsed time by round number, over the passive run and any active attacks' runs."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self._round_number = 1
        self._start_time = time.perf_counter()

    def start_round(self, round_number: int) -> None:
        current_time = time.perf_counter()
        self.seconds[self._round_number] += current_time - self._start_time
        self._round_number = round_number
        self._start_time = current_time


@dataclass(frozen=True, kw_only=True)
class _ProbeFederation(FederationSpec):
    """A federation that reports each round's start to `timer`."""

    timer: _RoundTimer

    def sample_participants(self, round_number: int) -> IntArray:
        self.timer.start_round(round_number)
        return super().sample_participants(round_number)


@dataclass(frozen=True, kw_only=True)
class _ProbePlan(CellPlan):
    """A plan that creates `_ProbeFederation`s. Its guarantees do not hold for what it trains."""

    timer: _RoundTimer

    def create_federation(self, trial: int, split: MembershipSplit) -> FederationSpec:
        federation = super().create_federation(trial, split)
        step_counts = dict.fromkeys(federation.rounds, 1) | {_LONG_ROUND: 1 + _EXTRA_STEPS}
        federation = replace(federation, probe_step_counts=step_counts)
        if (central := federation.central) and central.participation:
            limits = replace(central.participation, max_rounds=_PROBE_ROUND_COUNT)
            federation = replace(federation, central=replace(central, participation=limits))
        return _ProbeFederation(**_get_field_values(federation), timer=self.timer)


def _get_field_values(instance: CellPlan | FederationSpec) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
