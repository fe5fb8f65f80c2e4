"""Writes a cell's per-record scores and exposure to Parquet files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.evaluation.parquet_stream import ParquetStream
from fedmia.evaluation.scoring import RiskAccumulator
from fedmia.game.evaluation_set import EvaluationScope, EvaluationSet
from fedmia.game.split import Role
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import TrialStatistics
from fedmia.storage.permissions import create_private_file
from fedmia.storage.results import get_exposure_path, get_scores_path

_ROLE_NAMES = [role.name.lower() for role in Role]
_KEY_ENCODINGS = {"row": "DELTA_BINARY_PACKED", "trial": "PLAIN"}
_NON_NULL_COLUMNS = ("row", "trial", "role", "group")


class RecordWriter:
    """Writes a cell's scores trial by trial, so that they need not stay in memory."""

    def __init__(self, output_directory: Path, cell_plan: CellPlan) -> None:
        self._game = cell_plan.game
        self._population = cell_plan.game.population
        self._scopes = dict.fromkeys(
            [EvaluationScope(), *(instance.scope for instance in cell_plan.attack_instances)]
        )
        scores_path = get_scores_path(output_directory, cell_plan.cell.number)
        self._scores_stream = ParquetStream(scores_path, _KEY_ENCODINGS)
        self._exposure_path = get_exposure_path(output_directory, cell_plan.cell.number)

    def write_scores(
        self, statistics: TrialStatistics, scores: Mapping[AttackInstance, FloatArray]
    ) -> None:
        """Append one row per scored record of a trial. Warm-up trials are skipped."""
        if statistics.trial < 0:
            return
        evaluation_sets = {
            scope: self._game.get_evaluation_set(statistics.trial, scope) for scope in self._scopes
        }
        split = evaluation_sets[EvaluationScope()].split
        population = self._population
        is_written = split.weights > 0
        for scope, evaluation_set in evaluation_sets.items():
            if scope != EvaluationScope():
                is_written[evaluation_set.row_indices] |= evaluation_set.split.weights > 0
        row_indices = np.flatnonzero(is_written)
        client_ids = split.clients.take(row_indices)
        columns = {
            "row": pa.array(population.table.row_numbers.take(row_indices)),
            "trial": pa.array(np.full(len(row_indices), statistics.trial, dtype=np.int32)),
            "role": _create_categorical_array(split.roles.take(row_indices), _ROLE_NAMES),
            "group": _create_categorical_array(
                split.groups.take(row_indices), population.group_names
            ),
            "client": _create_nullable_array(client_ids, client_ids >= 0),
        }
        aligners = {}
        for scope, evaluation_set in evaluation_sets.items():
            aligners[scope] = _RowAligner(evaluation_set, row_indices)
            weights = aligners[scope].create_column(evaluation_set.split.weights)
            columns[_get_weight_column_name(scope)] = weights
        if files := population.table.files:
            columns["file"] = _create_categorical_array(files.codes[row_indices], files.names)
        for instance, values in scores.items():
            name = ".".join(filter(None, instance.key_columns.values()))
            columns[name] = aligners[instance.scope].create_column(values)
        schema = pa.schema(
            pa.field(name, column.type, nullable=name not in _NON_NULL_COLUMNS)
            for name, column in columns.items()
        )
        self._scores_stream.append(pa.Table.from_arrays(list(columns.values()), schema=schema))

    def write_exposure(self, risks: Mapping[AttackInstance, RiskAccumulator]) -> None:
        """Write the exposure file, with one row per attack in `risks` and record in its scope."""
        table = self._population.table
        attack_tables = []
        for instance, risk in risks.items():
            constant_codes = np.zeros(len(risk.row_indices), dtype=np.int8)
            columns = {
                name: _create_categorical_array(constant_codes, [value])
                for name, value in instance.key_columns.items()
            }
            if files := table.files:
                columns["file"] = _create_categorical_array(
                    files.codes[risk.row_indices], files.names
                )
            columns["row"] = table.row_numbers[risk.row_indices]
            attack_tables.append(pa.table({**columns, **risk.exposure.to_columns()}))
        pq.write_table(pa.concat_tables(attack_tables), create_private_file(self._exposure_path))

    def close(self, *, keep_file: bool) -> None:
        """Finish the scores file if `keep_file` is set, and otherwise delete it."""
        self._scores_stream.close(keep_file=keep_file)


def _get_weight_column_name(scope: EvaluationScope) -> str:
    return "weight" + ".participant" * scope.participant + ".candidates" * bool(scope.candidates)


class _RowAligner:
    """Reindexes values from `evaluation_set` to the table rows `row_indices`."""

    def __init__(self, evaluation_set: EvaluationSet, row_indices: IntArray) -> None:
        set_row_indices = evaluation_set.row_indices
        self._is_scored = evaluation_set.split.weights > 0
        self._indices: IntArray | None = None
        if not np.array_equal(set_row_indices, row_indices):
            row_count = max(row_indices.max(initial=0), set_row_indices[-1]) + 1
            index_by_row = np.zeros(row_count, dtype=np.intp)
            index_by_row[set_row_indices] = np.arange(len(set_row_indices))
            self._indices = index_by_row[row_indices]
            is_in_set = set_row_indices[self._indices] == row_indices
            self._is_scored = is_in_set & self._is_scored[self._indices]

    def create_column(self, values: FloatArray) -> pa.Array:
        """Return a reindexed copy of `values`, with nulls for the rows that are not scored."""
        aligned_values = values.copy() if self._indices is None else values[self._indices]
        return _create_nullable_array(aligned_values, self._is_scored)


def _create_nullable_array(values: FloatArray | IntArray, is_valid: BoolArray) -> pa.Array:
    """Wrap the contiguous `values`. `pa.array(values, mask=...)` reads the mask bit by bit."""
    buffers = [pa.py_buffer(np.packbits(is_valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _create_categorical_array(codes: IntArray, names: Sequence[str]) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(pa.array(codes), pa.array(names, pa.string()))
