"""Plans several lists of cells, such as tuning candidates, without repeating shared work."""

from collections.abc import Sequence

from fedmia.config.cells import Cell
from fedmia.core.errors import ErrorCollector
from fedmia.planning.calibration import GuaranteeCache
from fedmia.planning.model_inputs import ArrayCache, InputEncoder
from fedmia.planning.plan import (
    CellPlan,
    PopulationCache,
    create_games,
    load_populations,
    plan_cells,
)


class Planner:
    """Reads each table once, and calibrates each mechanism once.

    Args:
        worker_count: The maximum number of processes that sample splits and calibrate.
        guarantee_cache: Retains the guarantees.
        input_cache: Retains a pretrained model's outputs on each table.
    """

    def __init__(
        self,
        worker_count: int,
        guarantee_cache: GuaranteeCache | None,
        input_cache: ArrayCache | None = None,
    ) -> None:
        self._encoder = InputEncoder(worker_count, input_cache)
        self._worker_count = worker_count
        self._guarantee_cache = guarantee_cache
        self._populations: PopulationCache = {}

    def plan_cells(self, cells: Sequence[Cell]) -> list[CellPlan]:
        """Return the plan of each of `cells`, whose numbers must be their indices.

        Raises:
            InputError: With every error in the cells and their data.
        """
        errors = ErrorCollector()
        populations = load_populations(cells, errors, self._populations, self._encoder)
        games = create_games(cells, populations, errors, self._worker_count)
        return plan_cells(cells, games, errors, self._worker_count, self._guarantee_cache)
