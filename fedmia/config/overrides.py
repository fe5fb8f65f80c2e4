"""Sets values at dotted keys, for `--set` and for sweeps."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedmia.core.errors import InputError
from fedmia.defenses import Defense

# Mutually exclusive settings, by section: overriding one removes the others.
_EXCLUSIVE_SETTINGS = {
    "game": {"members", "member_share"},
    "federation": {"local_steps", "local_epochs"},
    "defenses": {"epsilon", "noise_multiplier"},
    "model": {"hidden", "factory"},
    "data": {"name", "path", "frame"},
}
# The two weights exclude `shift`, but not each other.
_EXCLUSIVE_GAME_SETTINGS = {
    "game.shift": {"shift", "member_weights", "non_member_weights"},
    "game.member_weights": {"shift", "member_weights"},
    "game.non_member_weights": {"shift", "non_member_weights"},
}
_MAX_KEY_DEPTH = 32
# Under these keys, the string "name" is shorthand for `{ kind = "name" }`.
_KIND_SHORTHAND_PREFIXES = ("attacks.", "defenses.", "federation.strategy.")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings. A value that is not valid TOML is used as a string.

    Raises:
        InputError: An assignment has no `=`, or its value is nested too deeply.
    """
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: expected key=value")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text.strip()
        except RecursionError:
            raise InputError(f"--set {key}: the value is nested too deeply") from None
    return overrides


def apply_overrides(scenario: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the unvalidated `scenario` with values set at dotted keys.

    `defenses.1.clip` sets one `[[defenses]]` entry, and `defenses.clip` sets every defense that
    has that setting. Sweep and tuning keys that overlap an override are removed.

    Raises:
        InputError: A key is too deep, or does not address a table or a list entry.
    """
    for key, value in overrides.items():
        path = key.split(".")
        if len(path) > _MAX_KEY_DEPTH:
            raise InputError(
                f"{path[0]}: a key may have at most {_MAX_KEY_DEPTH} segments, got {len(path)}"
            )
        if path[0] in ("sweep", "tuning") and len(path) > 1:
            path = [path[0], ".".join(path[1:]).strip('"')]
        else:
            scenario = _remove_overlapping_keys(scenario, key)
        scenario = _assign_value(scenario, path, value, key)
    return scenario


def _remove_overlapping_keys(scenario: dict[str, Any], key: str) -> dict[str, Any]:
    """A sweep or a search over the setting `key` would overwrite its override."""
    for section in ("sweep", "tuning"):
        if isinstance(table := scenario.get(section), dict) and table:
            retained_items = {
                name: values for name, values in flatten_keys(table) if not keys_overlap(name, key)
            }
            # An empty `[tuning]` would select the default search space.
            is_disabled = section == "tuning" and not retained_items
            scenario = {**scenario, section: None if is_disabled else retained_items}
    return scenario


def keys_overlap(first: str, second: str) -> bool:
    """Whether setting one of two dotted keys can undo the other."""
    paths = [first.split("."), second.split(".")]
    if not all(len(path) > 1 and path[1].isdecimal() for path in paths):
        paths = [
            [segment for segment in path if not (segment.isdecimal() or segment == "with")]
            for path in paths
        ]
    exclusive_names = _get_exclusive_settings(first)
    return all(
        first_segment == second_segment or {first_segment, second_segment} <= exclusive_names
        for first_segment, second_segment in zip(*paths, strict=False)
    )


def _get_exclusive_settings(key: str) -> set[str]:
    """Return the settings that exclude `key`. Arguments of user code have none."""
    if key in _EXCLUSIVE_GAME_SETTINGS:
        return _EXCLUSIVE_GAME_SETTINGS[key]
    section, *segments = key.split(".")
    names = [segment for segment in segments if not (segment.isdecimal() or segment == "with")]
    exclusive_names = _EXCLUSIVE_SETTINGS.get(section, set())
    return exclusive_names if len(names) == 1 and names[0] in exclusive_names else set()


def flatten_keys(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and values. TOML parses an unquoted `game.kind` as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _assign_value(container: Any, path: list[str], value: Any, key: str) -> Any:
    """Return a copy of `container` with `value` at `path`, a suffix of the dotted `key`."""
    if not path:
        return value
    segment, *remaining_path = path
    if isinstance(container, str) and key.startswith(_KIND_SHORTHAND_PREFIXES):
        container = {"kind": container}
    if isinstance(container, dict):
        exclusive_names = set() if remaining_path else _get_exclusive_settings(key)
        retained_items = {
            name: item for name, item in container.items() if name not in exclusive_names
        }
        child = {} if container.get(segment) is None else container[segment]
        return {**retained_items, segment: _assign_value(child, remaining_path, value, key)}
    if not isinstance(container, list | tuple):
        raise InputError(f"{key}: {container!r} has no key '{segment}'")
    if segment.isdecimal():
        if int(segment) >= len(container):
            raise InputError(f"{key}: the index must be below {len(container)}, got {segment}")
        return [
            _assign_value(item, remaining_path, value, key) if index == int(segment) else item
            for index, item in enumerate(container)
        ]
    if not any(
        _has_setting(table, segment) for entry in container for table in _list_defense_tables(entry)
    ):
        raise InputError(f"{key}: no entry has a setting '{segment}'")
    return [_assign_to_defenses(entry, path, value, key) for entry in container]


def _assign_to_defenses(entry: Any, path: list[str], value: Any, key: str) -> Any:
    primary_table, *additional_tables = (
        _assign_value(table, path, value, key) if _has_setting(table, path[0]) else table
        for table in _list_defense_tables(entry)
    )
    return {**primary_table, "with": additional_tables} if additional_tables else primary_table


def _list_defense_tables(entry: Any) -> list[Any]:
    additional_tables = entry.get("with") if isinstance(entry, dict) else None
    return [entry, *(additional_tables if isinstance(additional_tables, list | tuple) else ())]


def _has_setting(table: Any, name: str) -> bool:
    defense = Defense.kinds.get(str(table.get("kind") if isinstance(table, dict) else table))
    return defense is not None and name in defense.model_fields
