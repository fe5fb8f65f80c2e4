"""Runs a cell's canary audit, on separate training runs that no attack observes."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import cast

import numpy as np
import torch

from fedmia.config.audit_settings import AuditSettings
from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.spec import FederationSpec
from fedmia.metrics.audit import CanaryGuessCounts
from fedmia.planning.plan import CellPlan
from fedmia.privacy.mechanism import ROUND_STAGES, Stage
from fedmia.simulation.gradient_canaries import score_gradient_canaries, score_quantile_canaries
from fedmia.simulation.trial_batch import AuditRun
from fedmia.storage.trial_cache import TrialArtifacts


def serialize_audit_runs(runs: list[AuditRun]) -> TrialArtifacts:
    """Convert `runs` to the arrays that the trial cache stores."""
    names = [(run.canary_kind, run.stage or "") for run in runs]
    counts = [astuple(run.guess_counts) for run in runs]
    return TrialArtifacts({}, {"names": np.array(names, dtype=str), "counts": np.array(counts)})


def deserialize_audit_runs(artifacts: TrialArtifacts) -> list[AuditRun]:
    """Invert `serialize_audit_runs`."""
    arrays = artifacts.auxiliary_arrays
    pairs = zip(arrays["names"].tolist(), arrays["counts"].tolist(), strict=True)
    return [
        AuditRun(canary_kind, stage or None, CanaryGuessCounts(*counts))
        for (canary_kind, stage), counts in pairs
    ]


def run_audit_trial(cell_plan: CellPlan, trial: int, device: torch.device) -> Iterator[AuditRun]:
    """Include each canary with probability 1/2, train, and count the correct inclusion guesses.

    Yields:
        One result per canary kind and mechanism of the cell.
    """
    settings = cast(AuditSettings, cell_plan.cell.scenario.audit)
    # Every study is calibrated for the split of the last warm-up trial, whatever its trial count.
    federation = cell_plan.create_federation(trial, cell_plan.game.sample_split(-1))
    # The audited guarantee is that of fedmia's mechanism, which does not include mods.
    federation = replace(
        federation,
        settings=federation.settings.model_copy(update={"mods": (), "secure_aggregation": False}),
    )
    stages = [
        defense.stage for defense in cell_plan.cell.defense.training_defenses if defense.stage
    ]
    for canary_kind in settings.kinds:
        rng = create_rng(federation.seed, StreamId.AUDIT, trial)
        in_mask = rng.random(settings.canaries) < 0.5
        scores_by_stage: dict[Stage | None, FloatArray]
        if canary_kind == "gradient":
            scores_by_stage = {
                stage: score_gradient_canaries(cell_plan, federation, stage, in_mask, rng, device)
                for stage in stages
                if stage in ROUND_STAGES
            }
        else:
            scores = _score_data_canaries(cell_plan, federation, canary_kind, in_mask, rng, device)
            scores_by_stage = dict.fromkeys(stages, scores) if stages else {None: scores}
        for stage, scores in scores_by_stage.items():
            guess_counts = CanaryGuessCounts.from_scores(scores, in_mask, settings.guesses)
            yield AuditRun(canary_kind, stage, guess_counts)
        if canary_kind == "gradient" and federation.central and federation.central.adaptive_clip:
            scores = score_quantile_canaries(federation, cell_plan.model_spec, in_mask, rng)
            guess_counts = CanaryGuessCounts.from_scores(scores, in_mask, settings.guesses)
            yield AuditRun("quantile", "aggregate", guess_counts)


def _score_data_canaries(
    cell_plan: CellPlan,
    federation: FederationSpec,
    canary_kind: str,
    in_mask: BoolArray,
    rng: np.random.Generator,
    device: torch.device,
) -> FloatArray:
    """Assign synthetic records to random clients, and score them on the final model."""
    table = cell_plan.game.population.table
    canary_count = len(in_mask)
    class_count = len(table.classes)
    source_indices = rng.integers(len(table), size=canary_count)
    label_offsets = rng.integers(1, class_count, canary_count)
    labels = (table.labels[source_indices] + label_offsets) % class_count
    features = table.features[source_indices]
    if canary_kind == "outlying":
        features = rng.integers(2, size=features.shape).astype(np.float32)
    extended_table = replace(
        table,
        features=np.vstack([table.features, features]),
        labels=np.append(table.labels, labels),
    )
    nonempty_clients = [client for client, members in enumerate(federation.members) if len(members)]
    client_ids = rng.choice(nonempty_clients, canary_count)
    canary_rows = {
        client: len(table) + np.flatnonzero(in_mask & (client_ids == client))
        for client in set(client_ids.tolist())
    }
    federation = replace(federation, canary_rows=canary_rows)
    trainer = cell_plan.create_trainer(device, extended_table)
    transport = create_in_process_transport(trainer, [federation])
    [weights] = run_rounds(trainer, transport)
    logits = trainer.compute_logits(weights, trainer.features[len(table) :])
    return trainer.task.compute_membership_signal(logits.cpu().numpy(), labels)
