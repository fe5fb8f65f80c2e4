"""The client whose personal model predicts each row when utility is measured."""

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.game.split import Role

_SERVING_STREAM_INDEX = 2


def assign_serving_clients(game: Game, trial: int) -> IntArray:
    """Return the (rows,) client that each row would have had as a member.

    A row in a pool keeps its client. Another row gets the client of a random member of its group,
    and under label skew also of its class, or else its target client. No attack may use the
    result, because only target clients are independent of membership.
    """
    evaluation_set = game.get_evaluation_set(trial, EvaluationScope())
    split = evaluation_set.split
    strata = split.groups.astype(np.int64)
    if game.partition.kind == "dirichlet":
        _, label_indices = np.unique(game.population.table.labels, return_inverse=True)
        strata = strata * (label_indices.max() + 1) + label_indices
    member_indices = np.flatnonzero(split.roles == int(Role.MEMBER))
    member_indices = member_indices[np.argsort(strata[member_indices], kind="stable")]
    starts = np.searchsorted(strata[member_indices], strata)
    ends = np.searchsorted(strata[member_indices], strata, side="right")
    row_indices = np.flatnonzero((split.clients < 0) & (starts < ends))
    rng = create_rng(game.seed, StreamId.PERSONALIZATION, trial, _SERVING_STREAM_INDEX)
    client_ids = evaluation_set.target_client_ids
    sampled_members = member_indices[rng.integers(starts[row_indices], ends[row_indices])]
    client_ids[row_indices] = split.clients[sampled_members]
    return client_ids
