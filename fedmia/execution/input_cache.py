"""Caches a pretrained model's outputs on a table, so that a rerun does not run the model."""

from pathlib import Path

from fedmia.storage.blob_cache import BlobCache, compute_blob_key
from fedmia.storage.output_directory import OutputDirectory


class InputCache:
    """An `ArrayCache` in the output directory `output_path`, which need not exist until `save`.

    Embeddings and token IDs reveal the texts, so they are never stored outside that directory.
    """

    def __init__(self, output_path: Path) -> None:
        self._blobs = BlobCache(OutputDirectory(output_path).cache_directory / "inputs")
        self._new_contents: dict[str, bytes] = {}

    def load(self, key: str) -> bytes | None:
        """Return the saved content, or None. It writes nothing, so it needs no lock."""
        return self._blobs.load(compute_blob_key(key, ()))

    def add(self, key: str, content: bytes) -> None:
        """Retain `content` until `save`."""
        self._new_contents[compute_blob_key(key, ())] = content

    def save(self) -> None:
        """Write the added contents. The output directory must be open."""
        while self._new_contents:
            self._blobs.save(*self._new_contents.popitem())
