"""The configuration entries of a training request, and the check that none is ignored."""

from collections.abc import Collection
from typing import Any, cast

from flwr.app import RecordDict

from fedmia.core.errors import TrainingError, format_list

InstructionKey = tuple[str, str]
"""The name of a record, and a key in it."""

_SUPPORTED_KEYS = {("config", "server-round"), ("config", "proximal-mu")}


def get_proximal_mu(request: RecordDict) -> float:
    """Return FedProx's μ from `request`, or 0 if it is absent."""
    config = request.config_records.get("config")
    return cast(float, config.get("proximal-mu", 0.0)) if config else 0.0


def list_instructions(request: RecordDict) -> list[InstructionKey]:
    """Return the keys of all entries of `request` other than the weights."""
    return [(name, key) for name, record in request.items() if name != "arrays" for key in record]


def require_supported_instructions(request: RecordDict) -> None:
    """Raise a `TrainingError` if `request` contains an entry that local training would ignore."""
    require_consumed(list_instructions(request), ())


def require_consumed(keys: list[InstructionKey], read_keys: Collection[InstructionKey]) -> None:
    """Raise a `TrainingError` for the `keys` that neither local training nor a mod has read."""
    ignored_keys = [key for key in keys if key not in _SUPPORTED_KEYS and key not in read_keys]
    if ignored_keys:
        names = format_list(f"{record}['{key}']" for record, key in ignored_keys)
        raise TrainingError(
            f"the clients are sent {names}, which they would ignore; they apply only `arrays` and "
            f"config['proximal-mu']. Use the [training] settings, or a mod that reads it"
        )


def track_reads(request: RecordDict) -> set[InstructionKey]:
    """Return a set that collects the keys which are read from `request` from now on."""
    read_keys: set[InstructionKey] = set()
    for name, record in request.items():
        if name != "arrays":
            # Flower's records store their entries in `_data` and have no access hook.
            vars(record)["_data"] = _TrackedDict(vars(record)["_data"], name, read_keys)
    return read_keys


class _TrackedDict(dict[str, Any]):
    def __init__(self, entries: dict[str, Any], name: str, read_keys: set[InstructionKey]) -> None:
        super().__init__(entries)
        self._name = name
        self._read_keys = read_keys

    def __getitem__(self, key: str) -> Any:
        self._read_keys.add((self._name, key))
        return super().__getitem__(key)

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return dict, (list(self.items()),)
