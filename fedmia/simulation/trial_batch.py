"""The unit of work that a worker receives, and its result. It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedmia.core.arrays import FloatArray
from fedmia.metrics.audit import CanaryGuessCounts
from fedmia.privacy.mechanism import Stage
from fedmia.simulation.checkpoints import Checkpoints
from fedmia.simulation.utility import Utility
from fedmia.storage.trial_cache import TrialArtifacts, TrialCache, load_batches, save_batches


@dataclass(frozen=True)
class TrialBatch:
    """Consecutive trials of one cell, or one audit run."""

    cell_number: int
    trials: range
    is_audit: bool = False
    cache: TrialCache | None = None
    attack_keys: tuple[str, ...] = ()
    """The cache keys of the round attacks' statistics. Empty without a cache."""


type BatchGroup = Sequence[TrialBatch]
"""Batches that train as one stack. Their cells differ only in numbers."""


@dataclass(frozen=True)
class TrialStatistics:
    """The measurements of one trial that scoring needs."""

    trial: int
    attack_statistics: list[FloatArray]
    """One array per entry of `CellPlan.scored_attacks`."""
    utility: Mapping[str, Utility]
    """The final model's utility under "all", "group" and "client"."""
    checkpoints: Checkpoints | None
    """None unless the trial is in `MEASURED_TRIALS`."""
    training_seconds: float
    """The federation's share of its stack's training time, without the attacks."""
    inversions: Sequence[FloatArray] = ()
    """`Reconstruction.to_array` for each entry of `CellPlan.inversions`."""


@dataclass(frozen=True)
class AuditRun:
    """The result of one audit run for one canary kind and one mechanism."""

    canary_kind: str
    stage: Stage | None
    """The stage of the audited mechanism, or `None` if the cell has no mechanism."""
    guess_counts: CanaryGuessCounts


@dataclass(frozen=True)
class BatchResult:
    """The statistics or audit runs of one batch, or the error that failed its cell."""

    trial_statistics: Sequence[TrialStatistics] = ()
    audit_runs: Sequence[AuditRun] = ()
    new_artifacts: Mapping[int, TrialArtifacts] = field(default_factory=dict)
    """The trained trials that are not yet in the cache."""
    failure: str | None = None
    """The error message, if the cell failed."""


def read_cache(group: BatchGroup) -> list[dict[int, TrialArtifacts]]:
    """Return, for each batch, the artifacts of its cached trials by trial number."""
    cached = load_batches([(batch.cache, batch.trials) for batch in group if batch.cache])
    return cached or [{} for _ in group]


def write_cache(group: BatchGroup, results: Sequence[BatchResult]) -> list[BatchResult]:
    """Save the `new_artifacts` of each batch's result, and return the results without them."""
    pairs = zip(group, results, strict=True)
    save_batches([(batch.cache, result.new_artifacts) for batch, result in pairs if batch.cache])
    return [replace(result, new_artifacts={}) for result in results]
