"""Loads user-defined classes and functions, referenced as `module:name` or `file.py:name`."""

import hashlib
import importlib
import sys
import traceback
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

_PACKAGE_DIRECTORY = Path(str(files("fedmia")))
_STANDARD_LIBRARY = Path(traceback.__file__).parent


@cache
def is_library_file(filename: str) -> bool:
    """Whether a source file belongs to Python, an installed distribution or fedmia itself."""
    path = Path(filename)
    if path.is_relative_to(_PACKAGE_DIRECTORY):
        return not path.is_relative_to(_PACKAGE_DIRECTORY / "scenarios")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(_STANDARD_LIBRARY) or filename.startswith("<frozen")


def is_user_class(cls: type) -> bool:
    """Whether `cls` is defined outside fedmia or in one of its example scenarios."""
    module = cls.__module__
    return not module.startswith("fedmia.") or module.startswith("fedmia.scenarios")


def describe_exception(error: BaseException) -> str:
    """Format the type, message and location of `error`, preferring a location in user code."""
    return f"{type(error).__name__}: {error}{format_location(error, include_libraries=True)}"


def format_location(error: BaseException, *, include_libraries: bool = False) -> str:
    """Return " (FILE, line N, in FUNCTION)" for the innermost frame in user code, or "".

    Args:
        error: An exception with a traceback.
        include_libraries: Whether to fall back to library frames if none is in user code.
    """
    all_frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in all_frames if not is_library_file(frame.filename)]
    if not frames and include_libraries:
        frames = all_frames
    if not frames:
        return ""
    frame = frames[-1]
    return f" ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"


def resolve_reference(reference: str, directory: Path) -> str:
    """Make `reference` absolute if it names a file relative to `directory`."""
    source, colon, name = reference.rpartition(":")
    if source.endswith(".py"):
        return f"{(directory / Path(source).expanduser()).absolute()}:{name}"
    if colon and "." not in source:
        path = directory / f"{source}.py"
        if path.is_file():
            return f"{path.absolute()}:{name}"
    return reference


def load(reference: str) -> Any:
    """Import and return the object that `reference` names.

    Raises:
        ValueError: `reference` is malformed, its import fails, or the name does not exist.
    """
    source, _, name = reference.rpartition(":")
    if not (source and name):
        raise ValueError(f"should be written module:name or file.py:name, not '{reference}'")
    try:
        return getattr(_import_module(reference), name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise ValueError(f"cannot load {reference}: {describe_exception(error)}") from None


def _import_module(reference: str) -> ModuleType:
    source = reference.rpartition(":")[0]
    return (
        _execute_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    )


def _execute_file(path: Path) -> ModuleType:
    # The hash distinguishes edited files, and files with the same name in other directories.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import its sibling modules.
        module = ModuleType(name)
        sys.modules[name] = module
        module.__file__ = str(path)
        try:
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _validate_reference(reference: str) -> str:
    reference = resolve_reference(reference, Path.cwd())
    if not callable(load(reference)):
        raise ValueError(f"{reference} is neither a class nor a function")
    return reference


Reference = Annotated[str, AfterValidator(_validate_reference)]
