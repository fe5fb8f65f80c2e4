"""The rows and the public client sizes of subject-level DP."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmia.config.cells import Cell
from fedmia.core.arrays import IntArray
from fedmia.core.errors import InputError
from fedmia.defenses.local_dp import LocalDp
from fedmia.game.population import Population
from fedmia.game.split import MembershipSplit, Role


@dataclass(frozen=True, eq=False)
class SubjectLimits:
    """Bounds each subject's rows, and replaces the clients' row counts by public values.

    A client's row count would reveal a subject with many rows through the sampling rate, the step
    count, the gradient's divisor and the aggregation weight.

    Attributes:
        row_ranks: The (rows,) index of each row among the rows of its subject.
        rows_per_subject: The maximum number of rows of one subject that training uses.
    """

    row_ranks: IntArray
    rows_per_subject: int

    @classmethod
    def from_cell(cls, cell: Cell, population: Population) -> Self | None:
        """Return the limits of the cell's defense, or None unless its unit is the subject.

        Raises:
            InputError: If the data does not say which rows belong to one subject.
        """
        defense = cell.defense.local_training
        data = cell.scenario.data
        if not (isinstance(defense, LocalDp) and defense.unit == "subject"):
            return None
        if population.subjects is None and not (data.subject or data.independent_rows):
            raise InputError(
                'defenses: local_dp with unit = "subject" requires data.subject. Set it, or use '
                'unit = "record" if each subject has one row.'
            )
        row_ranks = np.zeros(len(population.table), dtype=np.int64)
        if population.subjects is not None:
            order = np.argsort(population.subjects, kind="stable")
            sorted_ids = population.subjects[order]
            row_ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
        max_row_count = int(row_ranks.max()) + 1
        return cls(row_ranks, min(max_row_count, defense.max_rows_per_subject or max_row_count))

    def limit_rows(self, row_indices: IntArray) -> IntArray:
        """Return the entries of `row_indices` that training uses."""
        return row_indices[self.row_ranks[row_indices] < self.rows_per_subject]

    def compute_public_counts(self, split: MembershipSplit) -> IntArray:
        """Return each client's number of subjects, times the table's used rows per subject."""
        is_first_row = self.row_ranks == 0
        mean_row_count = np.sum(self.row_ranks < self.rows_per_subject) / is_first_row.sum()
        subject_counts = split.count_by_client(is_first_row & (split.roles == int(Role.MEMBER)))
        return np.asarray(np.round(subject_counts * mean_row_count), dtype=np.int64)
