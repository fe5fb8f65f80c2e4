"""Matches the parameters of `federation.train` to the values that fedmia supplies."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from fedmia.core.errors import InputError, format_list

# The first name of each value is the usual one.
_PARAMETER_NAMES = {
    "module": ("net", "model", "module", "network"),
    "loader": (
        *("trainloader", "train_loader", "loader"),
        *("dataloader", "data_loader", "train_dataloader"),
    ),
    "epochs": ("epochs", "local_epochs", "num_epochs", "n_epochs"),
    "learning_rate": ("lr", "learning_rate"),
    "device": ("device",),
    "proximal_mu": ("proximal_mu",),
    "round_number": ("server_round", "round_number"),
}
_VALUE_BY_NAME = {name: value for value, names in _PARAMETER_NAMES.items() for name in names}
_REQUIRED_VALUES = ("module", "loader")


def match_parameters(function: Callable[..., Any]) -> dict[str, str]:
    """Return, by parameter name, the value to pass: a key of `_PARAMETER_NAMES`.

    The first two parameters are the module and the loader, unless their names say otherwise. Any
    other parameter with an unknown name keeps its default.

    Raises:
        InputError: If `function` cannot be called with those values.
    """
    is_deferred = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
    if is_deferred or inspect.isclass(function):
        raise InputError(
            "federation.train: must be a function that trains when it is called, not a class, a "
            "generator or a coroutine"
        )
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        raise InputError(f"federation.train: {error}") from None
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    ]
    values = {
        item.name: _VALUE_BY_NAME[item.name] for item in parameters if item.name in _VALUE_BY_NAME
    }
    for parameter, value in zip(parameters, _REQUIRED_VALUES, strict=False):
        if value not in values.values():
            values.setdefault(parameter.name, value)
    if not set(_REQUIRED_VALUES) <= set(values.values()):
        raise InputError(
            f"federation.train: the function must take a module and a data loader, as in "
            f"train(net, trainloader, epochs, lr, device), got "
            f"({format_list(signature.parameters)})"
        )
    missing_names = [
        f"'{parameter.name}'"
        for parameter in parameters
        if parameter.name not in values and parameter.default is Parameter.empty
    ]
    if missing_names:
        supplied_names = format_list(names[0] for names in _PARAMETER_NAMES.values())
        raise InputError(
            f"federation.train: fedmia has no value for {format_list(missing_names)}; it supplies "
            f"{supplied_names}. Rename the parameter, or give it a default."
        )
    return values
