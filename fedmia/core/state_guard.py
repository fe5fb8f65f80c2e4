"""Detects that user code has retained state between calls."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property

from fedmia.core.errors import PrivacyError, format_list
from fedmia.core.fingerprint import Fingerprint


class StateGuard:
    """Snapshots Python state before user code reads un-noised data, to compare afterwards."""

    def __init__(
        self, user_objects: Sequence[object], hash_other_state: Callable[[], dict[str, str]] = dict
    ) -> None:
        """Hash the initial state.

        Args:
            user_objects: Objects or functions whose attributes, globals and closures are hashed.
            hash_other_state: Returns additional digests, keyed by their names in the error.
        """
        self._user_objects = user_objects
        self._hash_other_state = hash_other_state
        for value in user_objects:
            for cls in type(value).__mro__:
                for name, member in vars(cls).items():
                    if isinstance(member, cached_property):  # Populate it before the snapshot.
                        getattr(value, name)
        self._initial_state = self._hash_state()

    def require_unchanged(self) -> None:
        """Raise a `PrivacyError` that names each changed state, if there is one."""
        state = self._hash_state()
        changed_names = [name for name in state if state[name] != self._initial_state.get(name)]
        if changed_names:
            raise PrivacyError(
                f"training changed {format_list(changed_names)}, which could carry data past the "
                f"DP noise. Keep attributes, globals and closures constant under DP."
            )

    def _hash_state(self) -> dict[str, str]:
        state = self._hash_other_state()
        for value in self._user_objects:
            name = value.__name__ if inspect.isfunction(value) else type(value).__name__
            key = f"the Python state of {name}"
            state[key] = state.get(key, "") + Fingerprint(value, hash_files=False).digest
        return state
