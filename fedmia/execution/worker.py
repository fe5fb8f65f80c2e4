"""Trains and attacks one group of batches in a worker."""

from collections.abc import Mapping, Sequence
from itertools import islice

import torch

from fedmia.core.errors import ClientError, TrainingError
from fedmia.core.user_code import describe_exception, format_location
from fedmia.federation.flower.transports import create_local_transport
from fedmia.planning.plan import CellPlan
from fedmia.simulation.audit import deserialize_audit_runs, run_audit_trial, serialize_audit_runs
from fedmia.simulation.batch_statistics import compute_statistics
from fedmia.simulation.batch_training import CellTrial, TransportFactory, train_trials
from fedmia.simulation.trial_batch import (
    BatchGroup,
    BatchResult,
    TrialBatch,
    read_cache,
    write_cache,
)
from fedmia.storage.trial_cache import TrialArtifacts
from fedmia.training.device import use_reproducible_kernels, use_single_core

type CachedTrials = Sequence[Mapping[int, TrialArtifacts]]
"""For each batch of a group, the artifacts of its cached trials."""


class BatchWorker:
    """Runs groups of batches in one process.

    Args:
        plan: The plans, indexed by cell number.
        create_remote_transport: Connects to clients in other processes. By default the clients
            train in this process.
    """

    def __init__(
        self,
        plan: Sequence[CellPlan] | Mapping[int, CellPlan],
        create_remote_transport: TransportFactory | None = None,
    ) -> None:
        self._plan = plan
        self._create_remote_transport = create_remote_transport
        self._failures: dict[int, str] = {}

    def __call__(self, group: BatchGroup, device: torch.device) -> list[BatchResult]:
        """Run `group` through its caches, which requires access to the output directory."""
        return write_cache(group, self.run_group(group, device, read_cache(group)))

    def run_group(
        self, group: BatchGroup, device: torch.device, cached_trials: CachedTrials
    ) -> list[BatchResult]:
        """Train the trials of `group` that are not in `cached_trials`, and attack all of them.

        An error becomes `BatchResult.failure`, so that other cells continue. Later batches of the
        failed cell return that failure without training.

        Raises:
            ClientError: If a remote client fails.
        """
        batch = group[0]
        failure = self._failures.get(batch.cell_number)
        if failure is None:
            scenario = self._plan[batch.cell_number].cell.scenario
            has_user_kernels = scenario.trains_with_user_code or (
                self._plan[batch.cell_number].has_user_classes or scenario.model.is_fine_tuned
            )
            try:
                with use_single_core(), use_reproducible_kernels(device, strict=has_user_kernels):
                    return self._simulate_group(group, device, cached_trials)
            except TrainingError as error:
                if self._create_remote_transport and isinstance(error, ClientError):
                    raise
                failure = f"{error}{format_location(error)}"
            except Exception as error:
                trial_range = f"trials {batch.trials[0]} to {batch.trials[-1]}"
                failure = f"{trial_range} raised {describe_exception(error)}"
        if len(group) > 1:  # Only the cell that caused the error may fail.
            return [
                self.run_group([batch], device, [cached])[0]
                for batch, cached in zip(group, cached_trials, strict=True)
            ]
        self._failures[batch.cell_number] = failure
        return [BatchResult(failure=failure)]

    def _simulate_group(
        self, group: BatchGroup, device: torch.device, cached_trials: CachedTrials
    ) -> list[BatchResult]:
        if group[0].is_audit:
            return [self._run_audit(group[0], device, cached_trials[0])]
        trainer = self._plan[group[0].cell_number].create_trainer(device)
        missing_trials = [
            [trial for trial in batch.trials if trial not in cached]
            for batch, cached in zip(group, cached_trials, strict=True)
        ]
        cell_trials = [
            CellTrial(self._plan[batch.cell_number], trial, self._get_attack_keys(batch))
            for batch, trials in zip(group, missing_trials, strict=True)
            for trial in trials
        ]
        create_transport = self._create_remote_transport or create_local_transport
        trained = iter(train_trials(trainer, cell_trials, create_transport) if cell_trials else ())
        results = []
        for batch, cached, trials in zip(group, cached_trials, missing_trials, strict=True):
            new_artifacts = dict(zip(trials, islice(trained, len(trials)), strict=True))
            artifacts = {**cached, **new_artifacts}
            statistics = compute_statistics(
                self._plan[batch.cell_number],
                trainer,
                {trial: artifacts[trial] for trial in batch.trials},
                self._get_attack_keys(batch),
            )
            results.append(BatchResult(statistics, new_artifacts=new_artifacts))
        return results

    def _run_audit(
        self, batch: TrialBatch, device: torch.device, cached: Mapping[int, TrialArtifacts]
    ) -> BatchResult:
        [trial] = batch.trials
        if trial in cached:
            return BatchResult(audit_runs=deserialize_audit_runs(cached[trial]))
        runs = list(run_audit_trial(self._plan[batch.cell_number], trial, device))
        return BatchResult(audit_runs=runs, new_artifacts={trial: serialize_audit_runs(runs)})

    def _get_attack_keys(self, batch: TrialBatch) -> Sequence[str]:
        attack_count = len(self._plan[batch.cell_number].round_attacks)
        return batch.attack_keys or [f"attack_{index}" for index in range(attack_count)]
