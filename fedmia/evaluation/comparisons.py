"""Creates the `comparisons` table: paired differences between cells with the same splits."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

import numpy as np

from fedmia.evaluation.arms import Arm, ArmSet, Row
from fedmia.evaluation.strongest_attack import Threat
from fedmia.metrics.estimates import estimate_means

COMPARISON_COLUMNS = (
    *("baseline_cell", "observer", "against", "metric", "trials"),
    *("difference", "difference_low", "difference_high"),
)
_MAX_ALL_PAIRS_CELLS = 32


def create_comparison_rows(arm_set: ArmSet, baseline_cells: Collection[object]) -> Iterator[Row]:
    """Yield each cell's value minus its baseline's, for the advantage and every utility metric.

    Every cell is compared with every earlier one. In a large set, whose pairs would be too many,
    only `baseline_cells` and the first cell are baselines.
    """
    arms = arm_set.arms
    if len(arms) <= _MAX_ALL_PAIRS_CELLS:
        pairs = list(combinations(arms, 2))
    else:
        baselines = [arm for arm in arms if arm is arms[0] or arm.cell in baseline_cells]
        pairs = [(baseline, arm) for baseline in baselines for arm in arms if arm is not baseline]
    for threat in arm_set.threats:
        yield from _compare_pairs(
            [pair for pair in pairs if all(threat in arm.attacks for arm in pair)], threat
        )


def _compare_pairs(pairs: Sequence[tuple[Arm, Arm]], threat: Threat) -> Iterator[Row]:
    if not pairs:
        return
    metric_names = ["advantage", *(metric.column for metric in pairs[0][0].utilities)]
    values = {
        arm.cell: np.stack([arm.attacks[threat].advantages, *arm.utilities.values()])
        for arm in {arm.cell: arm for pair in pairs for arm in pair}.values()
    }
    estimates = estimate_means(
        np.stack([values[arm.cell] - values[baseline.cell] for baseline, arm in pairs])
    )
    columns = {"trials": estimates.trial_counts, **estimates.to_columns("difference")}
    results = np.stack([*columns.values()], axis=-1, dtype=object).tolist()
    for (baseline, arm), pair_results in zip(pairs, results, strict=True):
        for name, result in zip(metric_names, pair_results, strict=True):
            yield {
                **arm.columns,
                "baseline_cell": baseline.cell,
                **threat._asdict(),
                "metric": name,
                **dict(zip(columns, result, strict=True)),
            }
