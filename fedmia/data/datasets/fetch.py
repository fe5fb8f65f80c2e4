"""Downloads a built-in data set's files."""

import tempfile
import zipfile
import zlib
from pathlib import Path

import pooch

from fedmia.data.datasets.base import DataFile, get_cache_directory

_TIMEOUT_SECONDS = 30


class FetchError(OSError):
    """A download failed. The message includes instructions for a manual download."""

    def __init__(self, file: DataFile, cause: object) -> None:
        super().__init__(f"cannot fetch {file.name}: {cause}; {file.manual_instructions}")


def fetch_file(file: DataFile) -> Path:
    """Download `file` into the cache, atomically, and return its path.

    Raises:
        FetchError: The file has no checksum, or the download or its verification fails.
    """
    if file.sha256 is None:
        raise FetchError(file, "it has no public download with a known checksum")
    cache_path = get_cache_directory() / file.name
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory(dir=cache_path.parent) as directory:
        try:
            # `sha256` is of the unpacked content, whereas `known_hash` would be of the archive.
            path = pooch.retrieve(file.url, None, cache_path.name, directory, downloader=downloader)
            for member in file.archive_members:
                [path] = pooch.Unzip([member])(path, "download", None)
            is_gzip = cache_path.suffix == ".gz"
            content_path = pooch.Decompress()(path, "download", None) if is_gzip else path
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise FetchError(file, error) from None
        sha256 = pooch.file_hash(content_path)
        if sha256 != file.sha256:
            raise FetchError(file, f"its SHA-256 is {sha256}, not {file.sha256}")
        return Path(path).replace(cache_path)
