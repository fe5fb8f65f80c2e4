"""Validates a cell's settings against its data, its splits and its model."""

from collections.abc import Iterator

from fedmia.config.cells import Cell
from fedmia.game.game import Game
from fedmia.models.mlp import ModelSpec
from fedmia.planning.federation_checks import count_personal_values, find_federation_errors
from fedmia.planning.split_statistics import SplitStatistics
from fedmia.planning.task_support import find_unsupported_settings

MAX_VALUES_OVER_CLIENTS = 500_000_000


def validate_cell(
    cell: Cell, game: Game, split_statistics: SplitStatistics, model_spec: ModelSpec
) -> Iterator[str]:
    """Yield an error message for each setting that conflicts with the game or the model."""
    federation = cell.scenario.federation
    if split_statistics.min_client_count < federation.round_size:
        for conflict in federation.strategy.find_conflicts(split_statistics.min_client_count):
            yield (
                f"federation.strategy: {conflict}, as the others are empty in some trials "
                f"(clients with members: {split_statistics.min_client_count})"
            )
    table = game.population.table
    yield from find_unsupported_settings(cell, table)
    yield from find_federation_errors(cell, split_statistics.min_client_count)
    for attack in cell.possible_attacks:
        if reason := attack.check_compatibility(
            table, model_spec, len(game.population.group_names)
        ):
            yield f"attacks: {attack.kind} {reason}"
    for defense in cell.defense.defenses:
        if reason := defense.check_compatibility(table, model_spec):
            yield f"defenses: {defense.kind} {reason}"
        if defense.requires_minmax_scaling and cell.scenario.data.scaling != "minmax":
            yield (
                f"data.scaling: {defense.kind} requires 'minmax', got "
                f"'{cell.scenario.data.scaling}'"
            )
        model = cell.scenario.model
        has_hidden_layer = (
            model.channels if model.kind == "cnn" else model.hidden and not model.factory
        )
        if defense.overrides_hook("dropout") and not has_hidden_layer:
            yield (
                f"defenses: {defense.kind} requires an mlp model with a hidden layer, or a cnn; "
                f"in a custom module, use nn.Dropout"
            )
        if defense.uses_reserve and not split_statistics.min_reserve_size:
            remedy = " or the client size" if game.settings.reserve else ", for example to 0.2"
            yield (
                f"game.reserve: {defense.kind} needs rows at each client that are neither trained "
                f"on nor attacked, got 0 at a client with game.reserve={game.settings.reserve:g}. "
                f"Increase game.reserve{remedy}."
            )
    audit = cell.scenario.audit
    injects_gradient_canaries = (
        audit
        and "gradient" in audit.kinds
        and (cell.defense.get_stage_defense("step") or cell.defense.get_stage_defense("aggregate"))
    )
    if audit and injects_gradient_canaries and audit.canaries > model_spec.trained_size:
        yield (
            f"audit.canaries: each gradient canary requires a distinct weight, got "
            f"{audit.canaries:,} canaries for {model_spec.trained_size:,} trained weights. "
            f"Decrease audit.canaries."
        )
    for description, value_count in _count_client_values(cell, game, model_spec):
        if value_count > MAX_VALUES_OVER_CLIENTS:
            yield (
                f"federation.clients: the clients' {description} hold {value_count:,} values, over "
                f"the limit of {MAX_VALUES_OVER_CLIENTS:,}. Decrease federation.clients."
            )


def _count_client_values(
    cell: Cell, game: Game, model_spec: ModelSpec
) -> Iterator[tuple[str, int]]:
    """Yield the description and size of each array that is in memory for all clients at once."""
    federation = cell.scenario.federation
    client_count = game.partition.clients
    if transform := cell.defense.front:
        yield "input transforms", client_count * transform.count_weights(model_spec.features)
    yield (
        "personal weights and control variates",
        client_count * count_personal_values(cell, model_spec),
    )
    client_attacks = [attack for attack in cell.possible_attacks if attack.is_client_specific]
    observes_updates = client_attacks and not federation.secure_aggregation
    if federation.strategy.needs_each_update or observes_updates:
        has_active_attack = any(attack.active for attack in client_attacks)
        update_count = client_count if has_active_attack else federation.round_size
        yield "updates", update_count * model_spec.size
    if any(attack.min_clients > 1 for attack in client_attacks):
        candidate_count = min(cell.scenario.candidates, len(game.population.table))
        yield "scores of the candidates", 3 * client_count * candidate_count
