"""Computes the statistics of every attack on a batch of trained trials."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat

import numpy as np
import torch

from fedmia.core.arrays import FloatArray
from fedmia.planning.plan import CellPlan
from fedmia.simulation.batch_training import ESTIMATE_PREFIX, SECONDS_KEY
from fedmia.simulation.checkpoints import Checkpoints
from fedmia.simulation.final_model import FinalModel
from fedmia.simulation.personal_models import load_personal_models
from fedmia.simulation.trial_batch import TrialStatistics
from fedmia.simulation.trial_models import TrialModels
from fedmia.storage.trial_cache import TrialArtifacts
from fedmia.training.input_transform import TRANSFORM_STATE
from fedmia.training.trainer import Trainer


def compute_statistics(
    cell_plan: CellPlan,
    trainer: Trainer,
    artifacts_by_trial: Mapping[int, TrialArtifacts],
    attack_keys: Sequence[str],
) -> list[TrialStatistics]:
    """Run the final-model attacks, and add the stored statistics of the round attacks.

    Args:
        cell_plan: The cell.
        trainer: The table on the device.
        artifacts_by_trial: The trained trials, in the order of the result.
        attack_keys: The key in `auxiliary_arrays` of each of `cell_plan.round_attacks`.
    """
    keys = dict(zip(cell_plan.round_attacks, attack_keys, strict=True))
    trial_statistics = []
    for model in _create_final_models(cell_plan, trainer, artifacts_by_trial):
        stored_arrays = artifacts_by_trial[model.trial].auxiliary_arrays
        arrays = [
            stored_arrays[keys[instance]]
            if instance in keys
            else model.compute_attack_statistics(instance)
            for instance in cell_plan.scored_attacks
        ]
        # Attacks that return the same array keep sharing it, here and in their histories.
        float32_arrays = {id(array): np.asarray(array, dtype=np.float32) for array in arrays}
        trial_statistics.append(
            TrialStatistics(
                trial=model.trial,
                attack_statistics=[float32_arrays[id(array)] for array in arrays],
                utility=model.measure_utility(),
                checkpoints=Checkpoints.from_arrays(stored_arrays, attack_keys),
                inversions=[stored_arrays[keys[instance]] for instance in cell_plan.inversions],
                training_seconds=float(stored_arrays[SECONDS_KEY]),
            )
        )
    return trial_statistics


def _create_final_models(
    cell_plan: CellPlan, trainer: Trainer, artifacts_by_trial: Mapping[int, TrialArtifacts]
) -> Iterator[FinalModel]:
    device = trainer.device
    names = list(cell_plan.model_spec.shapes)
    flat_arrays = [
        artifacts.weights[name].ravel()
        for artifacts in artifacts_by_trial.values()
        for name in names
    ]
    stack = torch.from_numpy(np.concatenate(flat_arrays)).view(len(artifacts_by_trial), -1)
    stack = stack.to(device)
    all_logits: Iterator[FloatArray | None] = repeat(None)
    if not (trainer.input_transform or cell_plan.cell.scenario.federation.is_personalized):
        all_logits = trainer.iterate_logits(stack)
    for (trial, artifacts), global_weights, logits in zip(
        artifacts_by_trial.items(), stack, all_logits, strict=False
    ):
        weights, personal_models = load_personal_models(
            cell_plan, trainer, trial, global_weights, artifacts.auxiliary_arrays
        )
        tensors = {
            key: torch.tensor(array, device=device)
            for key, array in artifacts.auxiliary_arrays.items()
            if key == TRANSFORM_STATE or key.startswith(ESTIMATE_PREFIX)
        }
        models = TrialModels(
            trainer=trainer,
            weights=weights,
            transform_weights=tensors.pop(TRANSFORM_STATE, None),
            estimated_weights={
                key.removeprefix(ESTIMATE_PREFIX): tensor for key, tensor in tensors.items()
            },
            personal_models=personal_models,
        )
        yield FinalModel(cell_plan, trial, models, logits)
