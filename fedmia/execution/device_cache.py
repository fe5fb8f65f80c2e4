"""Remembers the device of each cell's cached trials, so that `device = "auto"` can reuse them."""

from collections.abc import Sequence
from pathlib import Path

from fedmia.storage.blob_cache import BlobCache
from fedmia.storage.output_directory import OutputDirectory


class DeviceCache:
    """The entries in `output_path` for `cell_keys`, which must not depend on the device."""

    def __init__(self, output_path: Path, cell_keys: Sequence[str]) -> None:
        self._blobs = BlobCache(OutputDirectory(output_path).cache_directory / "devices")
        self._cell_keys = dict.fromkeys(cell_keys)

    def load(self) -> str | None:
        """Return "cpu" or "cuda" if any of the cells was last run on it. It needs no lock."""
        entries = map(self._blobs.load, self._cell_keys)
        return next((entry.decode() for entry in entries if entry), None)

    def save(self, device_name: str) -> None:
        """Record the `device` of `Executor.description`. The directory must be open."""
        content = b"cpu" if device_name == "cpu" else b"cuda"
        for key in self._cell_keys:
            if self._blobs.load(key) != content:
                self._blobs.save(key, content)
