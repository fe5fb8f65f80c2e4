"""Caches the guarantees of built-in defenses, so that a rerun does not need the accountant."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from fedmia.defenses import Defense
from fedmia.privacy.mechanism import Guarantee, Mechanism
from fedmia.storage.blob_cache import BlobCache, compute_blob_key
from fedmia.storage.output_directory import OutputDirectory

_LIBRARIES = ("dp-accounting", "scipy", "numpy")


class CalibrationCache:
    """A `GuaranteeCache` in memory, and in the output directory `output_path` if there is one."""

    def __init__(self, output_path: Path | None) -> None:
        self._blobs: BlobCache | None = None
        if output_path:
            self._blobs = BlobCache(OutputDirectory(output_path).cache_directory / "calibration")
        self._new_guarantees: dict[str, Guarantee] = {}

    def load(self, defense: Defense, base_mechanism: Mechanism) -> Guarantee | None:
        """Return the cached guarantee, or None. It writes nothing, so it needs no lock."""
        key = _compute_key(defense, base_mechanism)
        if key in self._new_guarantees:
            return self._new_guarantees[key]
        if key is None or self._blobs is None or (content := self._blobs.load(key)) is None:
            return None
        return _get_guarantee_adapter().validate_python(json.loads(content))

    def add(self, defense: Defense, base_mechanism: Mechanism, guarantee: Guarantee) -> None:
        """Retain `guarantee` in memory."""
        if key := _compute_key(defense, base_mechanism):
            self._new_guarantees[key] = guarantee

    def save(self) -> None:
        """Write the added guarantees. The output directory must be open, if there is one."""
        if self._blobs:
            for key, guarantee in self._new_guarantees.items():
                self._blobs.save(key, json.dumps(asdict(guarantee)).encode())


@cache
def _get_guarantee_adapter() -> TypeAdapter[Guarantee]:
    return TypeAdapter(Guarantee)


def _compute_key(defense: Defense, base_mechanism: Mechanism) -> str | None:
    """Return None if `defense` needs no accountant, or if its `protect` could have other inputs."""
    if defense.stage is None or defense.is_user_defined:
        return None
    inputs = (type(defense), defense.model_dump(), asdict(base_mechanism))
    return compute_blob_key(inputs, _LIBRARIES)
