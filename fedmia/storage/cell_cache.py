"""Caches a finished cell's metrics and record files, so that a later run does not score it."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmia.storage.blob_cache import BlobCache
from fedmia.storage.permissions import PRIVATE_DIRECTORY_MODE, create_private_file


@dataclass(frozen=True)
class CellCache:
    """The cache entry of one cell. It shares the record files with the results by hard links."""

    blobs: BlobCache
    key: str
    record_paths: Mapping[str, Path]
    """The staged record files, by kind."""
    model_paths: Sequence[Path]
    """The cached models. If one changes or is deleted, the cell must be trained again."""

    @property
    def file_names(self) -> list[str]:
        """The names of the entry's files in `blobs.directory`."""
        return [self.key, *(path.name for path in self._cached_paths)]

    def load(self) -> bytes | None:
        """Stage the record files and return the saved content, or `None` on a cache miss."""
        digest, _, content = (self.blobs.load(self.key) or b"").partition(b"\n")
        if not content or digest != self._hash_files():
            return None
        for cached_path, path in zip(self._cached_paths, self.record_paths.values(), strict=True):
            # The cached file is linked to the previous results, which must stay independent.
            shutil.copyfile(cached_path, create_private_file(path))
            _link_file(path, cached_path)
        return content

    def save(self, content: bytes) -> None:
        """Store `content` with the staged record files."""
        for cached_path, path in zip(self._cached_paths, self.record_paths.values(), strict=True):
            _link_file(path, cached_path)
        if digest := self._hash_files():
            self.blobs.save(self.key, digest + b"\n" + content)

    @property
    def _cached_paths(self) -> list[Path]:
        return [self.blobs.directory / f"{self.key}.{kind}" for kind in self.record_paths]

    def _hash_files(self) -> bytes | None:
        """Return `None` if a file is missing. A link also changes if the results are edited."""
        digest = hashlib.sha256()
        try:
            for path in (*self._cached_paths, *self.model_paths):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:
            return None
        return digest.hexdigest().encode()


def _link_file(source: Path, target: Path) -> None:
    target.parent.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, create_private_file(target))
