"""Passes the server's view of a round to gradient inversion."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np
import torch

from fedmia.attacks.inversion import GradientInversion, Reconstruction
from fedmia.attacks.inversion.matching import FeaturePrior
from fedmia.attacks.inversion.server import InversionInput, UpdateInverter
from fedmia.core.arrays import FloatArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.spec import FederationSpec
from fedmia.federation.views import RoundViews
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.training.input_transform import compute_feature_moments
from fedmia.training.trainer import Trainer


class InversionRunner:
    """Inverts the updates of a batch of trials, except the warm-up trials.

    Args:
        attack_instances: Instances of `GradientInversion`.
        cell_plans: The cell of each federation.
        trainer: The trainer of the federations.
        federations: The seed and the trial of each federation.

    Attributes:
        arrays: Per federation, each instance's `Reconstruction.to_array`.
    """

    def __init__(
        self,
        attack_instances: Sequence[AttackInstance],
        cell_plans: Sequence[CellPlan],
        trainer: Trainer,
        federations: Sequence[FederationSpec],
    ) -> None:
        self._attack_instances = attack_instances
        self._cell_plans = cell_plans
        self._trainer = trainer
        self._federations = federations
        empty_array = Reconstruction(np.zeros(0, np.int64), np.zeros(0)).to_array()
        self.arrays: list[dict[AttackInstance, FloatArray]] = [
            dict.fromkeys(attack_instances, empty_array) for _ in federations
        ]

    def on_round_end(self, round_number: int, views: Sequence[RoundViews]) -> None:
        """Run the attacks whose `round` is `round_number`. `views` has one entry per federation."""
        trainer = self._trainer
        for instance in self._attack_instances:
            attack = cast(GradientInversion, instance.attack)
            inputs = {
                index: InversionInput(
                    views[index].server,
                    self._cell_plans[index].public_setup,
                    create_rng(federation.seed, StreamId.INVERSION, federation.trial),
                )
                for index, federation in enumerate(self._federations)
                if attack.round == round_number and federation.trial >= 0
            }
            if not inputs:
                continue
            inverter = UpdateInverter(
                attack,
                trainer.model_spec,
                trainer.classes,
                self._prior,
                has_input_transform=trainer.input_transform is not None,
            )
            reconstructions = inverter.invert_updates(list(inputs.values()))
            for index, reconstruction in zip(inputs, reconstructions, strict=True):
                self.arrays[index][instance] = reconstruction.to_array()

    @cached_property
    def _prior(self) -> FeaturePrior:
        features = self._cell_plans[0].game.population.table.features
        arrays = [*compute_feature_moments(features), features.min(axis=0), features.max(axis=0)]
        return FeaturePrior(*torch.from_numpy(np.stack(arrays)).to(self._trainer.device))
