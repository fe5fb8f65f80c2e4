"""Times LiRA and RMIA on 50,000 records against 64 references."""

import time
import tracemalloc

import numpy as np

from fedmia.attacks import Attack
from fedmia.attacks.base import History, PreviousTrial
from fedmia.data.table import Table
from fedmia.game.split import MembershipSplit

_RECORD_COUNT = 50_000
_REFERENCE_COUNT = 64


def time_references() -> None:
    """Print the duration and the peak memory of each attack's `decide`."""
    rng = np.random.default_rng(0)
    row_indices = np.arange(_RECORD_COUNT)
    table = Table(np.zeros((_RECORD_COUNT, 0)), row_indices % 2, ("0", "1"), (), row_indices, "")
    history = History(table, row_indices, 0, _REFERENCE_COUNT, {})
    *reference_margins, margins = rng.normal(size=(_REFERENCE_COUNT + 1, _RECORD_COUNT)).astype(
        np.float32
    )
    for statistics in reference_margins:
        roles = rng.integers(2, size=_RECORD_COUNT, dtype=np.int8)
        split = MembershipSplit(roles, row_indices, row_indices, np.zeros(0), 1)
        history.add(PreviousTrial(statistics, split))
    for kind in ("lira", "rmia"):
        tracemalloc.start()
        start = time.perf_counter()
        Attack.from_config(kind).decide(margins, history)
        seconds = time.perf_counter() - start
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        memory_ratio = peak_bytes / (4 * _RECORD_COUNT * _REFERENCE_COUNT)
        print(f"{kind:8} {seconds:.2f} s  peak {memory_ratio:.1f}× the score matrix")
