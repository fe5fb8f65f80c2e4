"""Exercises a user's strategy before a study, so that errors precede any training."""

import numpy as np
from flwr.app import RecordDict
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedmia.core import user_code
from fedmia.core.errors import InputError, TrainingError
from fedmia.federation.flower.adapter import FlowerAdapter
from fedmia.federation.flower.server import build_strategy
from fedmia.federation.spec import FederationSpec
from fedmia.federation.strategies import Custom
from fedmia.models.mlp import ModelSpec


def check_flower_code(federation: FederationSpec, model_spec: ModelSpec) -> None:
    """Run one round of the user's strategy on synthetic replies.

    Raises:
        InputError: If the strategy or a mod needs a protocol that fedmia's clients do not follow.
    """
    settings = federation.settings
    for reference in settings.mods:
        if ".secure_aggregation." in str(getattr(user_code.load(reference), "__module__", "")):
            raise InputError(
                f"federation.mods: {reference} requires Flower's SecAgg workflow on the server, "
                f"which fedmia does not run; set federation.secure_aggregation = true instead"
            )
    if isinstance(settings.strategy, Custom):
        _check_strategy_class(settings.strategy)
    # A mod may supply what the strategy expects, and mods run only during real training.
    if not isinstance(settings.strategy, Custom) or settings.mods:
        return
    adapter = FlowerAdapter(model_spec, settings)
    weights = federation.create_initial_weights(model_spec)
    rng = np.random.default_rng(0)
    try:
        server = adapter.create_server(federation, weights)
        replies: dict[int, RecordDict] = {}
        for client_id in server.open_round(1, federation.sample_participants(1).tolist()):
            update = 0.01 * rng.standard_normal(len(weights), dtype=np.float32)
            replies[client_id] = adapter.create_reply(
                weights + update, federation.get_reported_count(client_id)
            )
        server.close_round(1, replies)
    except TrainingError as error:
        raise InputError(f"federation.strategy: {error}") from None
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"federation.strategy: {settings.strategy.path} fails on a round whose replies contain "
            f"`arrays` and the metric `num-examples`: {user_code.describe_exception(error)}"
        ) from None


def _check_strategy_class(settings: Custom) -> None:
    prefix = f"federation.strategy: {settings.path}"
    try:
        strategy = build_strategy(settings)
    except Exception as error:  # The user's code may raise anything.
        cause = user_code.describe_exception(error)
        raise InputError(f"federation.strategy: cannot build {settings.path}: {cause}") from None
    if not isinstance(strategy, FlowerStrategy):
        raise InputError(f"{prefix} does not return a flwr.serverapp.strategy.Strategy")
    if type(strategy).start is not FlowerStrategy.start:
        raise InputError(
            f"{prefix} overrides start, but fedmia runs the rounds itself and calls only "
            f"configure_train and aggregate_train. Move the logic into those methods."
        )
