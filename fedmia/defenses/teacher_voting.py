"""PATE: training on labels from a noisy vote of teachers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from pydantic import Field

from fedmia.defenses.gaussian import DpDefense, MechanismSetup
from fedmia.privacy.mechanism import Mechanism, Stage
from fedmia.training.hooks import SubstituteDataset

if TYPE_CHECKING:
    from fedmia.training.preparation import DatasetPreparationContext


class TeacherVoting(DpDefense):
    """A reconstruction of PATE with Gaussian noise (Papernot et al. 2018). Each client trains
    private teachers on disjoint shards of its members. The shared model trains only on reserve
    rows, with the labels that win the teachers' noisy vote. `noise_multiplier` is in votes. The
    guarantee covers each member against every observer, and does not cover the reserve."""

    kind: str = "teacher_voting"
    uses_reserve: ClassVar[bool] = True
    teachers: int = Field(50, ge=1, le=10_000)
    """The number of shards per client. The teacher of an empty shard does not vote."""
    queries: int = Field(100, ge=1, le=10**6)
    """The number of noisy votes per client. A smaller reserve is voted on repeatedly."""
    epochs: int = Field(30, ge=1, le=10_000)
    """The number of epochs that each teacher is trained for."""

    @property
    def stage(self) -> Stage:
        return "dataset"

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        # Adding, removing or replacing a member can move one vote from one class to another.
        return replace(default, steps_per_round=self.queries, sensitivity=math.sqrt(2))

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        from torch.nn.functional import one_hot

        trainer = context.trainer
        mechanisms = cast(list[Mechanism], context.mechanisms)
        query_rows = []
        tasks = []
        for index, (job, rng) in enumerate(zip(context.jobs, context.rngs, strict=True)):
            query_rows.append(rng.permutation(np.asarray(job.reserve))[: mechanisms[index].steps])
            # With balanced shards, an added member could move another and change two teachers.
            teacher_ids = rng.integers(self.teachers, size=len(job.rows))
            shards = [job.rows[teacher_ids == teacher] for teacher in range(self.teachers)]
            tasks += [(index, shard, query_rows[index]) for shard in shards if len(shard)]
        votes = [trainer.features.new_zeros(len(rows), trainer.classes) for rows in query_rows]
        predictions = context.predict_with_teachers(tasks, self.epochs)
        for (index, *_), probabilities in zip(tasks, predictions, strict=True):
            votes[index] += one_hot(probabilities.argmax(dim=1), trainer.classes)
        datasets = []
        for rows, counts, mechanism, rng in zip(
            query_rows, votes, mechanisms, context.rngs, strict=True
        ):
            # This is the noise of the mean of a row's repeated votes.
            deviation = mechanism.noise_deviation / math.sqrt(mechanism.steps // len(rows))
            noise = counts.new_tensor(rng.normal(0, deviation, counts.shape))
            targets = one_hot((counts + noise).argmax(dim=1), trainer.classes).float()
            datasets.append(SubstituteDataset(trainer.features[rows], targets))
        return datasets
