"""Shares one evaluator among the attacks whose scores have been equal in every trial."""

import copy
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.metrics.trial import AttackEvaluator


class EvaluatorGroup[Key: Hashable](NamedTuple):
    """An evaluator, and the attacks that it evaluates."""

    evaluator: AttackEvaluator
    attacks: list[Key]


def split_by_scores[Key: Hashable](
    group: EvaluatorGroup[Key], scores_by_attack: Mapping[Key, FloatArray]
) -> list[EvaluatorGroup[Key]]:
    """Divide `group` into groups with equal scores, each with its own copy of the thresholds.

    Call it before the evaluator receives the trial of `scores_by_attack`.
    """
    groups = [EvaluatorGroup(group.evaluator, group.attacks[:1])]
    for attack in group.attacks[1:]:
        for _, attacks in groups:
            if np.array_equal(scores_by_attack[attack], scores_by_attack[attacks[0]]):
                attacks.append(attack)
                break
        else:
            groups.append(EvaluatorGroup(copy.deepcopy(group.evaluator), [attack]))
    return groups
