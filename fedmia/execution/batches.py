"""Divides a study into batches of trials, and joins the batches of similar cells into groups.

Neither depends on the worker count, so the results do not either.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import batched, zip_longest

from fedmia.defenses.gaussian import GaussianDefense
from fedmia.planning.plan import CellPlan
from fedmia.simulation.trial_batch import BatchGroup, TrialBatch
from fedmia.training.capacity import CPU_STACK_BYTES, count_stack_models

# Large enough to amortize the per-call overhead, and small enough to give every core a batch.
_MAX_CPU_TRIALS = 8
_MAX_CPU_GROUP_TRIALS = 24
# Several processes share a GPU, and the host scores one batch while they train the next.
_MAX_GPU_TRIALS = 64
_MAX_GPU_GROUP_TRIALS = 256
_MAX_GPU_WEIGHTS = 50_000_000
_MAX_SCORES = 20_000_000


def create_groups(
    plan: Sequence[CellPlan], *, on_gpu: bool = False, max_clients: int | None = None
) -> list[BatchGroup]:
    """Return the groups of all cells. Each cell's batches are in order, with its audit runs last.

    Args:
        plan: The plans of all cells.
        on_gpu: Whether the groups train on GPUs.
        max_clients: The maximum number of clients in a group's federations, if clients are nodes.
    """
    groups: list[list[TrialBatch]] = []
    open_groups: dict[Hashable, list[TrialBatch]] = {}
    for cell_plan in plan:
        cell = cell_plan.cell
        batch_size, group_size = _compute_size_limits(cell_plan, on_gpu, max_clients)
        batches = [
            TrialBatch(cell.number, cell.trials[start : start + batch_size])
            for start in range(0, len(cell.trials), batch_size)
        ]
        key = _get_stack_key(cell_plan) if len(batches) == 1 else cell.number
        group = open_groups.get(key)
        # The cells with one key have equal trial counts.
        if group and len(group) < group_size // len(cell.trials):
            group += batches
        else:
            groups += [[batch] for batch in batches]
            open_groups[key] = groups[-1]
        audit_runs = range(cell.scenario.audit.runs if cell.scenario.audit else 0)
        groups += [[TrialBatch(cell.number, range(run, run + 1), True)] for run in audit_runs]
    return list(groups)


def interleave_games(groups: Sequence[BatchGroup], plan: Sequence[CellPlan]) -> list[BatchGroup]:
    """Alternate between the groups of two games at a time, which different processes score."""
    groups_by_game = defaultdict(list)
    for group in groups:
        groups_by_game[plan[group[0].cell_number].game].append(group)
    pairs = batched(groups_by_game.values(), 2)
    return [group for pair in pairs for step in zip_longest(*pair) for group in step if group]


def separate_cache_keys(cache_keys: Sequence[str], groups: Sequence[BatchGroup]) -> list[str]:
    """Return each cell's key, with a suffix where cells train equal trials in different stacks.

    Rounding depends on the stack, so such cells would otherwise get whichever result came first.
    """
    stacks_by_cell: list[list[Hashable]] = [[] for _ in cache_keys]
    for group in groups:
        stack = tuple((cache_keys[batch.cell_number], batch.trials) for batch in group)
        for batch in group:
            if not batch.is_audit:
                stacks_by_cell[batch.cell_number].append(stack)
    layouts_by_key: dict[str, list[list[Hashable]]] = defaultdict(list)
    separate_keys = []
    for key, stacks in zip(cache_keys, stacks_by_cell, strict=True):
        layouts = layouts_by_key[key]
        if stacks not in layouts:
            layouts.append(stacks)
        separate_keys.append(f"{key}-{index}" if (index := layouts.index(stacks)) else key)
    return separate_keys


def _compute_size_limits(
    cell_plan: CellPlan, on_gpu: bool, max_clients: int | None
) -> tuple[int, int]:
    """Return the maximum number of trials in a batch and in a group."""
    scenario = cell_plan.cell.scenario
    if max_clients is not None:
        capacity = max_clients // cell_plan.game.partition.clients
        limits = capacity, capacity
    elif on_gpu:
        capacity = _MAX_GPU_WEIGHTS // cell_plan.model_spec.size
        limits = _MAX_GPU_TRIALS, _MAX_GPU_GROUP_TRIALS
    else:
        max_client_size = cell_plan.split_statistics.client_sizes[-1]
        minibatch_size = min(scenario.training.batch_size, max_client_size)
        model_count = count_stack_models(cell_plan.model_spec, minibatch_size, CPU_STACK_BYTES)
        capacity = model_count // scenario.federation.round_size
        limits = _MAX_CPU_TRIALS, _MAX_CPU_GROUP_TRIALS
    scores_per_trial = len(cell_plan.game.population.table) * max(1, len(cell_plan.scored_attacks))
    capacity = max(1, min(capacity, math.ceil(_MAX_SCORES / scores_per_trial)))
    return max(1, min(capacity, limits[0])), min(capacity, limits[1])


def _get_stack_key(cell_plan: CellPlan) -> Hashable:
    """Return a key that is equal for cells that can train as one stack.

    Those differ at most in the seed, the game, the clip and noise of DP, and the learning rate.
    """
    cell = cell_plan.cell
    scenario = cell.scenario
    if (
        cell_plan.has_user_classes
        or scenario.trains_with_user_code
        or scenario.federation.runs_user_code
        or any(attack.active for attack in cell.attacks)
    ):
        return cell.number
    # A hook or an input transform reads the learning rate from the trainer's settings.
    has_fixed_rate = bool(cell.defense.hooks or cell.defense.front)
    defenses = [
        (defense.stack_key, cell_plan.get_weakest_guarantee(defense).mechanism.noise_multiplier > 0)
        if isinstance(defense, GaussianDefense) and defense.stage
        else defense
        for defense in cell.defense.defenses
    ]
    return (
        id(cell_plan.game.population.table),
        scenario.model.model_dump_json(),
        scenario.federation,
        scenario.training.model_dump_json(exclude=None if has_fixed_rate else {"learning_rate"}),
        tuple(defenses),
        (*cell_plan.scored_attacks, *cell_plan.inversions),
        cell.trials,
        scenario.history,
    )
