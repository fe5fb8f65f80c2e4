"""Samples utility and attack scores at checkpoint rounds, for the tables over rounds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedmia.attacks import Attack
from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.core.stopwatch import Stopwatch
from fedmia.core.user_code import is_user_class
from fedmia.federation.spec import ClientKey
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.planning.attack_instances import AttackInstance
from fedmia.planning.plan import CellPlan
from fedmia.simulation.serving_clients import assign_serving_clients
from fedmia.simulation.utility import Utility, list_role_weights
from fedmia.storage.trial_cache import Arrays
from fedmia.tasks.utility import RecordsByRole, WeightedRecords
from fedmia.training.input_transform import TRANSFORM_STATE

if TYPE_CHECKING:  # Scoring reads checkpoints without importing torch.
    from torch import Tensor

    from fedmia.federation.transport import Transport
    from fedmia.simulation.round_attacks import RoundAttackRunner
    from fedmia.training.trainer import Trainer

MEASURED_TRIALS = range(-1, 10)
_ROWS_PER_ROLE = 400
_QUANTILE_ROWS = 100
_MAX_CHECKPOINTS = 10
_ROLE_COUNT = len(RecordsByRole._fields)
_UTILITY_KEY = "checkpoint_utility"
_SCORES_KEY = "checkpoint_scores"


@dataclass(frozen=True)
class Checkpoints:
    """One trial's measurements at the rounds of `get_checkpoint_rounds`.

    Scores have the shape (checkpoints, roles, sampled rows). The roles are those of
    `RecordsByRole`, and one without records has NaN.
    """

    utility: Utility
    """The (checkpoints,) values by column."""
    loss_scores: Sequence[FloatArray]
    """The global model's membership signal. Without an input transform, also its quantile."""
    round_attack_scores: Mapping[int, FloatArray]
    """By index in `CellPlan.round_attacks`, for the attacks that `has_checkpoint_scores`."""

    @classmethod
    def from_arrays(cls, arrays: Arrays, attack_keys: Sequence[str]) -> Self | None:
        """Read the result of `CheckpointRecorder.create_arrays`, or None if it was empty."""
        if _UTILITY_KEY not in arrays:
            return None
        utility = arrays[_UTILITY_KEY]
        round_attack_scores = {
            index: arrays[f"{_SCORES_KEY}_{key}"]
            for index, key in enumerate(attack_keys)
            if f"{_SCORES_KEY}_{key}" in arrays
        }
        columns = {name: utility[name] for name in utility.dtype.names}
        return cls(columns, list(arrays[_SCORES_KEY]), round_attack_scores)


def get_checkpoint_rounds(round_count: int) -> list[int]:
    """Return up to `_MAX_CHECKPOINTS` evenly spaced round numbers from 1 to `round_count`."""
    return sorted({round(value) for value in np.linspace(1, round_count, _MAX_CHECKPOINTS)})


def has_checkpoint_scores(attack: Attack) -> bool:
    """Whether the statistics of a round attack are its scores, and can be read after any round."""
    is_final = type(attack).decide is Attack.decide and attack.input_kind == "model"
    return is_final and not (attack.active or is_user_class(type(attack)))


class CheckpointRecorder:
    """An `after_round` callback. To limit its cost, it samples rows in `MEASURED_TRIALS` only.

    Args:
        trainer: The trainer of the federations.
        transport: The federations.
        cell_plans: The cell of each federation.
        runner: The passive round attacks, if there are any.
    """

    def __init__(
        self,
        trainer: Trainer,
        transport: Transport,
        cell_plans: Sequence[CellPlan],
        runner: RoundAttackRunner | None,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._trainer = trainer
        self._transport = transport
        self._runner = runner
        self._uses_client_state = bool(
            trainer.input_transform or transport.stack.settings.is_personalized
        )
        self._labels = cell_plans[0].game.population.table.targets
        self._round_attacks = cell_plans[0].round_attacks
        self._instances = [
            instance for instance in self._round_attacks if has_checkpoint_scores(instance.attack)
        ]
        self._checkpoint_rounds = get_checkpoint_rounds(transport.stack.settings.rounds)
        self._samples = {
            index: _RowSample(cell_plans[index], federation.trial, self._instances)
            for index, federation in enumerate(transport.stack.federations)
            if federation.trial in MEASURED_TRIALS
        }
        self._outputs: dict[int, list[FloatArray]] = defaultdict(list)
        self._served_outputs: dict[int, list[FloatArray]] = defaultdict(list)
        self._scores: dict[tuple[int, AttackInstance], list[FloatArray]] = defaultdict(list)

    def __call__(self, round_number: int, global_weights: Tensor) -> None:
        if round_number in self._checkpoint_rounds and self._samples:
            with self.stopwatch:
                self._record_outputs(global_weights)
                self._record_round_attacks()

    def create_arrays(self, federation_index: int, attack_keys: Sequence[str]) -> Arrays:
        """Return a federation's measurements for the trial cache; none if it is not measured."""
        if federation_index not in self._samples:
            return {}
        sample = self._samples[federation_index]
        outputs = np.stack(self._outputs[federation_index])
        labels = self._labels[sample.row_indices]
        served_outputs = np.asarray(self._served_outputs.get(federation_index, outputs))
        utility = self._measure_utility(served_outputs, labels, sample)
        fields = [(column, np.float64) for column in utility]
        arrays = {
            _UTILITY_KEY: np.array([*zip(*utility.values(), strict=True)], dtype=fields),
            _SCORES_KEY: self._compute_loss_scores(outputs, labels, sample),
        }
        for instance in self._instances:
            key = attack_keys[self._round_attacks.index(instance)]
            arrays[f"{_SCORES_KEY}_{key}"] = np.stack(self._scores[federation_index, instance])
        return arrays

    def _record_outputs(self, global_weights: Tensor) -> None:
        trainer = self._trainer
        weights = global_weights[list(self._samples)]
        if not self._uses_client_state:
            row_indices = np.stack([sample.row_indices for sample in self._samples.values()])
            all_outputs = trainer.iterate_logits(weights, row_indices)
            for index, outputs in zip(self._samples, all_outputs, strict=True):
                self._outputs[index].append(outputs)
            return
        for (index, sample), model_weights in zip(self._samples.items(), weights, strict=True):
            predict = self._create_client_predictor(index, model_weights)
            outputs = predict(sample.target_client_ids).cpu().numpy()
            self._outputs[index].append(outputs)
            if not np.array_equal(sample.serving_client_ids, sample.target_client_ids):
                outputs = predict(sample.serving_client_ids).cpu().numpy()
            self._served_outputs[index].append(outputs)

    def _record_round_attacks(self) -> None:
        if not (self._runner and self._instances):
            return
        for index, sample in self._samples.items():
            for instance, scores in self._runner.get_statistics(index, self._instances).items():
                self._scores[index, instance].append(sample.select_scores(scores, instance.scope))

    def _measure_utility(
        self, outputs: FloatArray, labels: NDArray[Any], sample: _RowSample
    ) -> Utility:
        """Measure all (checkpoints, rows, output_size) `outputs` at once, as strata."""
        checkpoint_count = len(outputs)
        records = []
        for role_index, has_role in enumerate(sample.has_role[EvaluationScope()]):
            rows = role_index * _ROWS_PER_ROLE + np.arange(_ROWS_PER_ROLE if has_role else 0)
            strata = np.arange(checkpoint_count).repeat(len(rows))
            role_outputs = np.concatenate(outputs[:, rows])
            role_labels = np.concatenate([labels[rows]] * checkpoint_count)
            weights = np.ones(len(strata))
            records.append(
                WeightedRecords(role_outputs, role_labels, weights, strata, checkpoint_count)
            )
        return self._trainer.task.measure_utility(RecordsByRole(*records))

    def _compute_loss_scores(
        self, outputs: FloatArray, labels: NDArray[Any], sample: _RowSample
    ) -> FloatArray:
        signals = self._trainer.task.compute_membership_signal(
            np.concatenate(outputs), np.concatenate([labels] * len(outputs))
        )
        role_signals, table_signals = np.hsplit(
            signals.reshape(len(outputs), -1), [-_QUANTILE_ROWS]
        )
        series: list[NDArray[Any]] = [role_signals]
        # The other rows' clients would reveal the groups through a quantile.
        if not self._uses_client_state:
            series.append(np.stack([*map(np.searchsorted, np.sort(table_signals), role_signals)]))
        scores = np.reshape(series, (len(series), len(outputs), _ROLE_COUNT, _ROWS_PER_ROLE))
        has_role = sample.has_role[EvaluationScope()][:, None]
        return np.where(has_role, scores, np.nan).astype(np.float32)

    def _create_client_predictor(
        self, federation_index: int, weights: Tensor
    ) -> Callable[[IntArray], Tensor]:
        """Return a function from each sampled row's client to the outputs that it computes."""
        from fedmia.simulation.personal_models import PersonalModels  # Imports torch.

        trainer = self._trainer
        features = trainer.features[self._samples[federation_index].row_indices]
        transform = trainer.input_transform
        if transform is None:
            models = PersonalModels.from_transport(
                trainer, self._transport, federation_index, weights
            )
            return partial(models.compute_logits, features)

        def predict(row_client_ids: IntArray) -> Tensor:
            client_ids, transform_indices = np.unique(row_client_ids, return_inverse=True)
            client_keys = [ClientKey(federation_index, client) for client in client_ids.tolist()]
            states = self._transport.read_client_states(TRANSFORM_STATE, client_keys)
            inputs = transform.transform_rows(states, transform_indices, features)
            return trainer.compute_logits(weights, inputs)

        return predict


class _RowSample:
    """`_ROWS_PER_ROLE` rows of each role and scope of one trial, sampled by their weights.

    Attributes:
        row_indices: The table rows of each role, then `_QUANTILE_ROWS` that ignore membership.
        has_role: By scope, the (roles,) mask of the non-empty roles. The others repeat row 0.
    """

    def __init__(
        self, cell_plan: CellPlan, trial: int, instances: Sequence[AttackInstance]
    ) -> None:
        game = cell_plan.game
        self._game = game
        self._trial = trial
        self.has_role: dict[EvaluationScope, BoolArray] = {}
        self._indices: dict[EvaluationScope, IntArray] = {}
        for scope in {EvaluationScope(), *(instance.scope for instance in instances)}:
            rng = create_rng(game.seed, StreamId.LEARNING_CURVES, trial)
            role_weights = list_role_weights(game.get_evaluation_set(trial, scope).split)
            self.has_role[scope] = np.array([weights.any() for weights in role_weights])
            self._indices[scope] = np.stack(
                [_sample_rows(weights, rng) for weights in role_weights]
            )
        table_rows = create_rng(game.seed, StreamId.LEARNING_CURVES, trial, 1).integers(
            len(game.population.table), size=_QUANTILE_ROWS
        )
        self.row_indices: IntArray = np.append(self._indices[EvaluationScope()], table_rows)

    @cached_property
    def target_client_ids(self) -> IntArray:
        """The client that an attack tests each of `row_indices` against."""
        evaluation_set = self._game.get_evaluation_set(self._trial, EvaluationScope())
        return evaluation_set.target_client_ids[self.row_indices]

    @cached_property
    def serving_client_ids(self) -> IntArray:
        """The client that predicts each of `row_indices` when utility is measured."""
        return assign_serving_clients(self._game, self._trial)[self.row_indices]

    def select_scores(self, scores: FloatArray, scope: EvaluationScope) -> FloatArray:
        """Return the (roles, sampled rows) entries of `scores`, which has the rows of `scope`."""
        has_role = self.has_role[scope][:, None]
        return np.asarray(np.where(has_role, scores[self._indices[scope]], np.nan), np.float32)


def _sample_rows(weights: FloatArray, rng: np.random.Generator) -> IntArray:
    """Sample one row from each of `_ROWS_PER_ROLE` intervals of equal cumulative weight."""
    cumulative_weights = weights.cumsum()
    levels = (np.arange(_ROWS_PER_ROLE) + 1 - rng.random(_ROWS_PER_ROLE)) / _ROWS_PER_ROLE
    return np.asarray(cumulative_weights.searchsorted(levels * cumulative_weights[-1]))
