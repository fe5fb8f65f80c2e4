"""One trial's prediction service: the output defenses, and what they fit to the trial's data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import PrivacyError, TrainingError
from fedmia.core.randomness import StreamId, create_rng
from fedmia.defenses import Defense
from fedmia.defenses.base import PredictionContext
from fedmia.defenses.service_context import Predictor, ServiceContext
from fedmia.federation.flower.transports import create_local_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.spec import FederationSpec
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.split import MembershipSplit, Role
from fedmia.planning.plan import CellPlan
from fedmia.training.step import require_tensor
from fedmia.training.trainer import Trainer

# The queries use the low indices of the service's stream.
_FIT_STREAM_INDEX = 2**31


class PredictionService:
    """Applies a cell's output defenses to the final model's predictions in one trial.

    Args:
        cell_plan: The cell.
        trainer: The table on the device.
        trial: The trial number.
        get_table_logits: Returns the (rows, classes) undefended logits of the whole table.

    Attributes:
        defenses: The defenses that override `serve`, in call order.
    """

    def __init__(
        self,
        cell_plan: CellPlan,
        trainer: Trainer,
        trial: int,
        get_table_logits: Callable[[], FloatArray],
    ) -> None:
        self._cell_plan = cell_plan
        self._trainer = trainer
        self._trial = trial
        self._get_table_logits = get_table_logits
        self.defenses = [
            defense for defense in cell_plan.cell.defense.defenses if defense.changes_outputs()
        ]

    def serve(self, features: Tensor, logits: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the answers to (rows, features) queries, whose undefended `logits` may change."""
        for defense, service_state in zip(self.defenses, self._service_states, strict=True):
            mechanism = None
            if defense.stage == "output":
                mechanism = self._cell_plan.get_weakest_guarantee(defense).mechanism
            # Only `uses_reserve` tells the bounds that the outputs depend on these logits.
            context = PredictionContext(
                rng,
                self._get_training_logits if defense.uses_reserve else _deny_logit_access,
                features,
                service_state,
                mechanism,
            )
            labels = logits.argmax(dim=1, keepdim=True)
            outputs = defense.serve(logits.contiguous(), context)
            require_tensor(outputs, logits.shape, f"{defense.hook_name}.serve")
            if (
                defense.is_user_defined
                and defense.keeps_label
                and (outputs.gather(1, labels) < outputs).any()
            ):
                raise TrainingError(
                    f"{defense.hook_name}.serve changes a predicted label; set keeps_label to False"
                )
            logits = outputs
        return logits

    @cached_property
    def _split(self) -> MembershipSplit:
        return self._cell_plan.game.get_evaluation_set(self._trial, EvaluationScope()).split

    @cached_property
    def _service_states(self) -> list[object]:
        rng = create_rng(
            self._cell_plan.game.seed, StreamId.SERVICE, self._trial, _FIT_STREAM_INDEX
        )
        return [
            defense.fit_service(self._create_context(defense, rng))
            if defense.fits_service()
            else None
            for defense in self.defenses
        ]

    def _create_context(self, defense: Defense, rng: np.random.Generator) -> ServiceContext:
        trainer = self._trainer
        members = self._split.get_members_by_client()
        reserves: list[IntArray] = [np.arange(0)] * len(members)
        if defense.uses_reserve:
            reserves = self._split.get_rows_by_client(Role.RESERVE)
        return ServiceContext(
            rng=rng,
            features=trainer.features,
            feature_spans=trainer.features.new_tensor(trainer.feature_scale.spans),
            labels=trainer.labels,
            logits=torch.tensor(self._get_table_logits(), device=trainer.device),
            members=members,
            reserves=reserves,
            train_models=partial(self._train_models, rng=rng),
        )

    def _get_training_logits(self) -> tuple[Tensor, Tensor]:
        device = self._trainer.device
        logits = torch.from_numpy(self._get_table_logits()).to(device)
        roles = torch.tensor(self._split.roles, device=device)
        return logits[roles == Role.MEMBER], logits[roles == Role.RESERVE]

    def _train_models(
        self, memberships: Sequence[Sequence[IntArray]], rng: np.random.Generator
    ) -> list[Predictor]:
        cell = self._cell_plan.cell
        if (
            cell.defense.privacy_units
            or cell.defense.front
            or cell.scenario.federation.is_personalized
        ):
            raise TrainingError(
                "ServiceContext.train_models does not support DP in training, an input transform "
                "or personalized models"
            )
        trainer = self._trainer
        base = self._cell_plan.create_federation(self._trial, self._split)
        # A trainer that serves several cells has only the first one's learning rate.
        if cell.scenario.training.learning_rate != trainer.settings.learning_rate:
            base = replace(base, learning_rate=cell.scenario.training.learning_rate)
        federations = [self._replace_members(base, members, rng) for members in memberships]
        weights = run_rounds(trainer, create_local_transport(trainer, federations))
        return [partial(trainer.compute_logits, model_weights) for model_weights in weights]

    def _replace_members(
        self, federation: FederationSpec, members: Sequence[IntArray], rng: np.random.Generator
    ) -> FederationSpec:
        batch_size = self._trainer.settings.batch_size
        mechanisms = {
            size: federation.settings.create_base_mechanism(size, batch_size)
            for size in map(len, members)
            if size
        }
        seed = int(rng.integers(2**32))
        return replace(federation, seed=seed, members=list(members), mechanisms=mechanisms)


def _deny_logit_access() -> tuple[Tensor, Tensor]:
    raise PrivacyError(
        "get_training_logits reads the members, so its defense must set uses_reserve"
    )
