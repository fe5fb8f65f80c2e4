"""A memory-bounded cache that all games of a process share, and that forked workers inherit."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable


class BoundedCache[Value]:
    """Stores values per owner, until the owner is garbage-collected or the value is evicted.

    The values are not attributes of their owner, so pickling the owner does not copy them.

    Args:
        max_bytes: The limit on the total size of all owners' values.
        count_bytes: Returns the size of a value.
        evicts: Whether a full cache evicts the least recently used values. Otherwise it stores no
            new value, so that a repeated scan that exceeds `max_bytes` still has hits.
    """

    def __init__(
        self, max_bytes: int, count_bytes: Callable[[Value], int], *, evicts: bool
    ) -> None:
        self._max_bytes = max_bytes
        self._count_bytes = count_bytes
        self._evicts = evicts
        self._values: dict[tuple[weakref.ref[object], Hashable], Value] = {}
        self._owners: set[weakref.ref[object]] = set()
        self.byte_count = 0
        """The total size of the stored values."""

    def get_or_create(self, owner: object, key: Hashable, create: Callable[[], Value]) -> Value:
        """Return the value of `key` for `owner`, and call `create` if it is not stored.

        The value must not reference `owner`, which would then never be garbage-collected.
        """
        reference = weakref.ref(owner)
        if (reference, key) in self._values:
            # The insertion order of `_values` is the order of use.
            self._values[reference, key] = self._values.pop((reference, key))
            return self._values[reference, key]
        value = create()
        size = self._count_bytes(value)
        while self._evicts and self._values and self.byte_count + size > self._max_bytes >= size:
            self._remove_entry(next(iter(self._values)))
        if self.byte_count + size <= self._max_bytes:
            if reference not in self._owners:
                weakref.finalize(owner, self._remove_owner, reference)
                self._owners.add(reference)
            self._values[reference, key] = value
            self.byte_count += size
        return value

    def _remove_entry(self, entry_key: tuple[weakref.ref[object], Hashable]) -> None:
        size = self._count_bytes(self._values.pop(entry_key))
        self.byte_count -= size

    def _remove_owner(self, reference: weakref.ref[object]) -> None:
        self._owners.remove(reference)
        for entry_key in list(self._values):
            if entry_key[0] is reference:
                self._remove_entry(entry_key)
