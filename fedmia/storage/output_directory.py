"""Locks the output directory and publishes results so that no interruption loses earlier ones.

Results are written to a staging directory. Its name records the phase of publication, so the next
run can complete the publication of a killed one.
"""

import errno
import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fedmia.core.errors import InputError, format_list
from fedmia.storage.permissions import PRIVATE_DIRECTORY_MODE, restrict_private_directories
from fedmia.storage.results import CSV_TABLES, contains_results

_OUTPUT_NAMES = (
    *("report.html", "summary.md", "summary.tex", "figures", "scores", "exposure", "inversion"),
    *(f"{name}.csv" for name in CSV_TABLES),
    "run.json",
)
# The staging directory's name while it is written, once complete, and while its files are moved.
_STAGING_NAME = "unfinished"
_COMPLETE_NAME = "unfinished-whole"
_MOVING_NAME = "unfinished-moving"
# A killed run's workers hold its lock until they exit.
_LOCK_SECONDS = 3
# A write to an open file raises these without a file name.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclass(frozen=True)
class OutputDirectory:
    """An output directory that `open_output_directory` has locked."""

    path: Path

    @property
    def staging_directory(self) -> Path:
        """The directory to write new results to before `publish`."""
        return self.path / _STAGING_NAME

    @property
    def cache_directory(self) -> Path:
        """The root directory of the caches of trials, guarantees and figures."""
        return self.path / "cache"

    def publish(self) -> None:
        """Move the staged results into `path`, archiving different results in `earlier/N`."""
        # Timings differ between runs of one study.
        table_names = [
            name
            for name in _list_existing_outputs(self.staging_directory)
            if name.endswith((".csv", ".json")) and name != "cost.csv"
        ]
        is_identical = (
            filecmp.cmpfiles(self.staging_directory, self.path, table_names, shallow=False)[0]
            == table_names
        )
        self.staging_directory.rename(
            self.path / (_MOVING_NAME if is_identical else _COMPLETE_NAME)
        )
        self.finish_publishing()

    def finish_publishing(self) -> None:
        """Complete a publication that is in progress, if any. Safe to repeat after a crash."""
        complete_directory = self.path / _COMPLETE_NAME
        moving_directory = self.path / _MOVING_NAME
        if complete_directory.exists():
            self._archive_outputs(complete_directory / "old")
            complete_directory.rename(moving_directory)
        for name in _list_existing_outputs(moving_directory):
            source = moving_directory / name
            if source.is_dir():
                (self.path / name).mkdir(mode=source.stat().st_mode & 0o777, exist_ok=True)
            for file in list(source.iterdir()) if source.is_dir() else [source]:
                file.replace(self.path / file.relative_to(moving_directory))
        shutil.rmtree(moving_directory, ignore_errors=True)

    def _archive_outputs(self, temporary_directory: Path) -> None:
        """Move the published outputs to the first unused `earlier/N`, via `temporary_directory`."""
        for name in _list_existing_outputs(self.path):
            temporary_directory.mkdir(exist_ok=True)
            (self.path / name).rename(temporary_directory / name)
        if temporary_directory.exists():
            archive_root = self.path / "earlier"
            archive_root.mkdir(exist_ok=True)
            archive_paths = (archive_root / str(number) for number in count(1))
            temporary_directory.rename(next(path for path in archive_paths if not path.exists()))


@contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Lock the output directory `path` and create an empty staging directory in it.

    Results that are not published before the context exits are deleted.

    Raises:
        InputError: `path` holds another program's files, is locked, or is not writable.
        OSError: A write in `path` fails inside the context.
    """
    lock = FileLock(path / "cache" / "lock")
    output_directory = OutputDirectory(path)
    if not (contains_results(path) or (output_directory.cache_directory / "README").exists()):
        conflicting_names = _list_existing_outputs(path)
        conflicting_names += [
            name for name in ("cache", _STAGING_NAME) if any((path / name).glob("*"))
        ]
        if conflicting_names:
            raise InputError(
                f"out: {path} has its own {format_list(conflicting_names)}, which fedmia did not "
                f"write. Choose another output directory."
            )
    try:
        path.mkdir(parents=True, exist_ok=True)
        output_directory.cache_directory.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
        (output_directory.cache_directory / "README").write_text(
            "Trained models: as sensitive as the data, and safe to delete.\n"
        )
        restrict_private_directories(path)
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise InputError(
            f"out: another run is writing to {path}. Wait for it, or choose another directory."
        ) from None
    except OSError as error:
        raise InputError(f"out: cannot write in {path}: {error.strerror}") from None
    try:
        output_directory.finish_publishing()
        shutil.rmtree(output_directory.staging_directory, ignore_errors=True)
        output_directory.staging_directory.mkdir()
        yield output_directory
    except OSError as error:
        filename = Path(str(error.filename or "/")).absolute()
        if error.errno not in _STORAGE_ERRORS and not filename.is_relative_to(path.absolute()):
            raise
        cause = error.strerror or error
        raise OSError(
            f"cannot write in {path}: {cause}. The finished trials are kept. "
            f"Run the study again to resume."
        ) from error
    finally:
        shutil.rmtree(output_directory.staging_directory, ignore_errors=True)
        lock.release()


def _list_existing_outputs(directory: Path) -> list[str]:
    """Return the names in `_OUTPUT_NAMES` that exist in `directory`, with `run.json` last."""
    return [name for name in _OUTPUT_NAMES if (directory / name).exists()]
