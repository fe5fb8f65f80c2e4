"""Connects a study's cells to the trial caches and the cell caches of an output directory."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedmia.evaluation.cell_evaluator import CellTables
from fedmia.evaluation.inversion import has_sample_images
from fedmia.game.population import Population
from fedmia.planning.cache_keys import compute_attack_key, compute_audit_key
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup
from fedmia.storage.blob_cache import BlobCache, compute_blob_key
from fedmia.storage.cell_cache import CellCache
from fedmia.storage.output_directory import OutputDirectory
from fedmia.storage.results import get_exposure_path, get_inversion_path, get_scores_path
from fedmia.storage.trial_cache import TrialCache

# The libraries that scoring uses. The training key covers the others.
_LIBRARIES = ("scipy", "scikit-learn", "pyarrow", "pandas")


class StudyCache:
    """The caches of all cells.

    Args:
        output: The open output directory.
        plan: The plans, indexed by cell number.
        training_keys: The name of each cell's directory of trials.

    Attributes:
        record_directory: The directory in which the cells' record files are staged.
        cell_caches: By cell number. A cell with a user's attack or defense has none, because that
            code may read anything; only its training is cached.
    """

    def __init__(
        self, output: OutputDirectory, plan: Sequence[CellPlan], training_keys: Sequence[str]
    ) -> None:
        self.record_directory = output.staging_directory.absolute()
        self._blobs = BlobCache(output.cache_directory.absolute() / "cells")
        self._trial_caches: list[TrialCache] = []
        self._audit_caches: list[TrialCache] = []
        self._attack_keys: list[tuple[str, ...]] = []
        self.cell_caches: dict[int, CellCache] = {}
        used_keys = set()
        for cell_plan, training_key in zip(plan, training_keys, strict=True):
            directory = output.cache_directory.absolute() / training_key
            attack_keys = tuple(map(compute_attack_key, cell_plan.round_attacks))
            audit_prefix = f"audit_{compute_audit_key(cell_plan)}"
            self._attack_keys.append(attack_keys)
            self._trial_caches.append(TrialCache(directory, "trial", frozenset(attack_keys)))
            self._audit_caches.append(TrialCache(directory, audit_prefix, frozenset()))
            if not cell_plan.has_user_classes:
                cell_cache = self._create_cell_cache(cell_plan)
                # Two cells of one study may be equal, and must not write to one entry.
                if cell_cache.key not in used_keys:
                    used_keys.add(cell_cache.key)
                    self.cell_caches[cell_plan.cell.number] = cell_cache

    def load_cells(self) -> dict[int, CellTables]:
        """Stage the record files of the cached cells, and return their tables by cell number."""
        return {
            number: CellTables.deserialize(content)
            for number, cell_cache in self.cell_caches.items()
            if (content := cell_cache.load())
        }

    def attach_caches(self, group: BatchGroup) -> BatchGroup:
        """Return a copy of `group` whose batches read and write their cells' trial caches."""
        return [
            replace(
                batch,
                cache=(self._audit_caches if batch.is_audit else self._trial_caches)[
                    batch.cell_number
                ],
                attack_keys=self._attack_keys[batch.cell_number],
            )
            for batch in group
        ]

    def discard_records(self, cell_numbers: Iterable[int]) -> None:
        """Delete the staged record files of unfinished cells, which a stopped process may leave."""
        for number in cell_numbers:
            get_scores_path(self.record_directory, number).unlink(missing_ok=True)
            get_exposure_path(self.record_directory, number).unlink(missing_ok=True)
            get_inversion_path(self.record_directory, number).unlink(missing_ok=True)

    def prune_cells(self) -> None:
        """Delete the entries of other studies' cells. Their trials remain cached."""
        self._blobs.prune({name for cell in self.cell_caches.values() for name in cell.file_names})

    def _create_cell_cache(self, cell_plan: CellPlan) -> CellCache:
        cell = cell_plan.cell
        trial_cache = self._trial_caches[cell.number]
        inputs = (
            trial_cache.directory.name,
            # These two affect only the tables that are computed from the cached ones.
            {**cell.scenario.to_json(), "prior": None, "recommendation": None},
            _hash_record_labels(cell_plan.game.population),
        )
        record_paths = {
            "scores": get_scores_path(self.record_directory, cell.number),
            "exposure": get_exposure_path(self.record_directory, cell.number),
        }
        if has_sample_images(cell_plan):
            record_paths["inversion"] = get_inversion_path(self.record_directory, cell.number)
        return CellCache(
            self._blobs,
            compute_blob_key(inputs, _LIBRARIES),
            record_paths,
            [trial_cache.get_weights_path(trial) for trial in cell.trials],
        )


def _hash_record_labels(population: Population) -> str:
    """Hash what the results show of the table apart from the training data."""
    table = population.table
    digest = hashlib.sha256(repr((table.classes, table.files and table.files.names)).encode())
    for array in (table.row_numbers, table.files and table.files.codes, population.subjects):
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
