"""Owner-only files and directories, for output from which a record can be recovered."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE_DIRECTORIES = ("scores", "exposure", "inversion", "cache")


def open_private_file(path: Path) -> BinaryIO:
    """Open `path` for writing. A new file has mode 600 from its creation, whatever the umask."""
    return open(path, "wb", opener=partial(os.open, mode=0o600))


@contextmanager
def replace_private_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` atomically, unless an exception is raised."""
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with open_private_file(temporary_path) as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_private_file(path: Path) -> Path:
    """Create an empty file and its directory for a library that opens files by name."""
    path.parent.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
    open_private_file(path).close()
    return path


def restrict_private_directories(output_directory: Path) -> None:
    """Restrict the directories that were copied, or created with the default mode."""
    for name in PRIVATE_DIRECTORIES:
        for directory in (
            *output_directory.glob(name),
            *output_directory.glob(f"earlier/*/{name}"),
        ):
            directory.chmod(PRIVATE_DIRECTORY_MODE)
