"""Describes a cell's mechanisms, before calibration sets their clip and noise."""

from collections.abc import Iterator, Sequence

from fedmia.config.cells import Cell
from fedmia.core.errors import InputError
from fedmia.defenses import Defense
from fedmia.defenses.gaussian import DpDefense, MechanismSetup
from fedmia.federation.shared_layout import create_layout
from fedmia.game.game import Game
from fedmia.models.mlp import ModelSpec
from fedmia.planning.subject_limits import SubjectLimits
from fedmia.planning.validation import MAX_VALUES_OVER_CLIENTS
from fedmia.privacy.components import BandedCorrelation
from fedmia.privacy.mechanism import MAX_STEPS, Mechanism, get_unit

ANY_CLIENT_SIZE = 0
"""The key of a mechanism that does not depend on the client's member count."""

_MAX_AUDIT_OBSERVATIONS = 20_000_000


def create_base_mechanisms(
    cell: Cell,
    game: Game,
    client_sizes: Sequence[int],
    model_spec: ModelSpec,
    subject_limits: SubjectLimits | None,
) -> dict[Defense, dict[int, Mechanism]]:
    """Return the mechanisms without clipping or noise, by defense and then by client size.

    Args:
        cell: The cell. Its local training has an entry even without record-level DP.
        game: The cell's game.
        client_sizes: The member counts in all trials.
        model_spec: The cell's model.
        subject_limits: If set, its public counts replace `client_sizes`.

    Raises:
        InputError: If a mechanism exceeds a size limit.
    """
    if subject_limits:
        splits = map(game.sample_split, cell.trials)
        counts = (subject_limits.compute_public_counts(split).tolist() for split in splits)
        client_sizes = sorted(set().union(*counts) - {0})
    federation = cell.scenario.federation
    batch_size = cell.scenario.training.batch_size

    def create_mechanism(defense: Defense, size: int) -> Mechanism:
        match defense.stage:
            case None | "step":
                default = federation.create_base_mechanism(size, batch_size)
            case "update" | "aggregate":
                default = federation.create_release_mechanism(sampled=defense.stage == "aggregate")
            case stage:
                default = Mechanism(stage=stage, sampling_rate=1.0, steps_per_round=1)
        if not (defense.stage and isinstance(defense, DpDefense)):
            return default
        setup = MechanismSetup(
            federation=federation,
            batch_size=batch_size,
            member_count=size,
            weight_count=create_layout(model_spec, federation.local_layers).shared_size,
            table_row_count=len(game.population.table),
            rows_per_subject=subject_limits.rows_per_subject if subject_limits else None,
        )
        return defense.create_base_mechanism(default, setup)

    defenses = [defense for defense in cell.defense.defenses if defense.stage not in (None, "step")]
    base_mechanisms = {}
    for defense in (*defenses, cell.defense.local_training):
        is_record_level = get_unit(defense.stage or "step") == "record"
        sizes = client_sizes if is_record_level else [ANY_CLIENT_SIZE]
        by_size = {size: create_mechanism(defense, size) for size in sizes}
        longest_mechanism = max(by_size.values(), key=lambda mechanism: mechanism.steps)
        for error in _find_size_errors(cell, defense, longest_mechanism, model_spec):
            raise InputError(error)
        base_mechanisms[defense] = by_size
    return base_mechanisms


def _find_size_errors(
    cell: Cell, defense: Defense, mechanism: Mechanism, model_spec: ModelSpec
) -> Iterator[str]:
    if mechanism.steps > MAX_STEPS and mechanism.stage != "output":
        excess = f"{mechanism.steps:,} steps per client are over the limit of {MAX_STEPS:,}"
        if mechanism.stage == "dataset":
            yield f"defenses: {excess}. Decrease the steps of {defense.kind}."
        else:
            yield f"federation: {excess}. Decrease federation.rounds, local_steps or local_epochs."
    if isinstance(mechanism.correlation, BandedCorrelation):
        value_count = mechanism.correlation.bands * model_spec.size
        if value_count > MAX_VALUES_OVER_CLIENTS:
            yield (
                f"defenses: the {mechanism.correlation.bands:,} bands of {defense.kind} hold "
                f"{value_count:,} values, over the limit of {MAX_VALUES_OVER_CLIENTS:,}. Decrease "
                f'bands, or set correlation = "blt".'
            )
    audit = cell.scenario.audit
    if audit and "gradient" in audit.kinds and not mechanism.has_identical_rounds:
        value_count = audit.canaries * mechanism.rounds
        if value_count > _MAX_AUDIT_OBSERVATIONS:
            yield (
                f"audit.canaries: the audit of {defense.kind} stores canaries × rounds = "
                f"{value_count:,} values, over the limit of {_MAX_AUDIT_OBSERVATIONS:,}. Decrease "
                f"audit.canaries."
            )
