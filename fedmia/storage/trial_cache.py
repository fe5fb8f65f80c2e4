"""Caches the artifacts of each trial, so that a later run does not train it again."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmia.storage.permissions import PRIVATE_DIRECTORY_MODE, replace_private_file

Arrays = dict[str, Any]
_CHECKSUM_KEY = "sha256"
_STACK_KEY = "together"


@dataclass(frozen=True)
class TrialArtifacts:
    """The stored output of one trial or one audit run."""

    weights: Arrays
    """The final model, by layer."""
    auxiliary_arrays: Arrays
    """All other arrays, such as attack statistics."""


@dataclass(frozen=True)
class TrialCache:
    """The cache of one cell's trials or audit runs."""

    directory: Path
    prefix: str
    required_keys: frozenset[str]
    """The keys that `auxiliary_arrays` must contain for a cache hit."""

    def get_weights_path(self, trial: int) -> Path:
        """Return the path of a trial's final model."""
        return self._get_paths(trial)[0]

    def get_trial_name(self, trial: int) -> str:
        """Return a name that is unique among the trials of all caches."""
        return f"{self.directory.name} {self.prefix} {trial}"

    def load(self, trials: Sequence[int]) -> dict[int, TrialArtifacts]:
        """Return the artifacts of those `trials` that are cached, by trial number."""
        cached = {}
        for trial in trials:
            artifacts = self._load_trial(trial)
            if artifacts and self.required_keys <= artifacts.auxiliary_arrays.keys():
                cached[trial] = artifacts
        return cached

    def save(self, trial: int, artifacts: TrialArtifacts) -> None:
        """Store one trial, merging its auxiliary arrays with the cached ones."""
        self.directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
        weights_path, auxiliary_path = self._get_paths(trial)
        if artifacts.weights:
            _write_archive(weights_path, artifacts.weights)
        # Another study may have cached the statistics of other attacks.
        cached = self._load_trial(trial)
        auxiliary_arrays = (cached.auxiliary_arrays if cached else {}) | artifacts.auxiliary_arrays
        checksum = self._compute_checksum(
            trial, TrialArtifacts(artifacts.weights, auxiliary_arrays)
        )
        _write_archive(auxiliary_path, {**auxiliary_arrays, _CHECKSUM_KEY: checksum})

    def _load_trial(self, trial: int) -> TrialArtifacts | None:
        """Return None if a file is missing, corrupt, truncated or from another trial."""
        weights_path, auxiliary_path = self._get_paths(trial)
        auxiliary_arrays = _read_archive(auxiliary_path)
        if not auxiliary_arrays:
            return None
        checksum = str(auxiliary_arrays.pop(_CHECKSUM_KEY, ""))
        artifacts = TrialArtifacts(_read_archive(weights_path), auxiliary_arrays)
        return artifacts if checksum == self._compute_checksum(trial, artifacts) else None

    def _compute_checksum(self, trial: int, artifacts: TrialArtifacts) -> str:
        arrays = [*artifacts.weights.items(), *artifacts.auxiliary_arrays.items()]
        digest = hashlib.sha256(self.get_trial_name(trial).encode())
        for name, value in arrays:
            array = np.asarray(value)
            digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def _get_paths(self, trial: int) -> tuple[Path, Path]:
        return (
            self.directory / f"{self.prefix}_{trial}.npz",
            self.directory / f"{self.prefix}_{trial}.rest.npz",
        )


def load_batches(
    batches: Sequence[tuple[TrialCache, Sequence[int]]],
) -> list[dict[int, TrialArtifacts]]:
    """Return the cached trials of each of `batches`, which train as one stack."""
    cached_batches = [cache.load(trials) for cache, trials in batches]
    missing_ids = {
        _compute_trial_id(cache, trial)
        for (cache, trials), cached in zip(batches, cached_batches, strict=True)
        for trial in trials
        if trial not in cached
    }
    # Rounding can depend on the other trials in a stack. If a run was killed while it saved a
    # stack, the entire stack is trained again so that the results are identical.
    return [
        {
            trial: artifacts
            for trial, artifacts in cached.items()
            if missing_ids.isdisjoint(artifacts.auxiliary_arrays[_STACK_KEY].tolist())
        }
        for cached in cached_batches
    ]


def save_batches(batches: Sequence[tuple[TrialCache, Mapping[int, TrialArtifacts]]]) -> None:
    """Store the trials of `batches`, which were trained as one stack."""
    trial_ids = [_compute_trial_id(cache, trial) for cache, trials in batches for trial in trials]
    stack_arrays = {_STACK_KEY: np.array(trial_ids, dtype=np.int64)}
    for cache, artifacts_by_trial in batches:
        for trial, artifacts in artifacts_by_trial.items():
            auxiliary_arrays = artifacts.auxiliary_arrays | stack_arrays
            cache.save(trial, TrialArtifacts(artifacts.weights, auxiliary_arrays))


def _compute_trial_id(cache: TrialCache, trial: int) -> int:
    return int.from_bytes(hashlib.sha256(cache.get_trial_name(trial).encode()).digest()[:7])


def _read_archive(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except Exception:  # The exception type depends on which byte is corrupt.
        return {}


def _write_archive(path: Path, arrays: Arrays) -> None:
    with replace_private_file(path) as file:
        np.savez(file, **arrays)
