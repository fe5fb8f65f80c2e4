"""A directory of checksummed, owner-only files, each named by a hash of all of its inputs."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from fedmia.storage.permissions import PRIVATE_DIRECTORY_MODE, replace_private_file


@dataclass(frozen=True)
class BlobCache:
    """Stores byte strings by key. Only `save` creates `directory`, whose parent must exist."""

    directory: Path

    def load(self, key: str) -> bytes | None:
        """Return the content saved under `key`, or None if it is missing, unreadable or corrupt."""
        try:
            checksum, _, content = (self.directory / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return content if checksum == _compute_checksum(key, content) else None

    def save(self, key: str, content: bytes) -> None:
        """Store `content` under `key` atomically, after a line with its checksum."""
        self.directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
        with replace_private_file(self.directory / key) as file:
            file.write(_compute_checksum(key, content) + b"\n" + content)

    def prune(self, used_keys: Collection[str]) -> None:
        """Delete every file whose name is not in `used_keys`."""
        for path in self.directory.glob("*"):
            if path.name not in used_keys and path.is_file():
                path.unlink()


def compute_blob_key(inputs: object, libraries: tuple[str, ...]) -> str:
    """Hash `inputs`, fedmia's source files and the versions of the distributions `libraries`.

    `repr(inputs)` must be complete: built-in containers and scalars, but no arrays or frames.
    """
    return hashlib.sha256(repr((_hash_code(libraries), inputs)).encode()).hexdigest()[:32]


@cache
def _hash_code(libraries: tuple[str, ...]) -> str:
    digest = hashlib.sha256(repr([version(name) for name in libraries]).encode())
    for path in sorted(Path(str(files("fedmia"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _compute_checksum(key: str, content: bytes) -> bytes:
    """Include `key`, so that the file of another key is rejected."""
    return hashlib.sha256(key.encode() + content).hexdigest().encode()
