"""Hashes user code together with every value that it can reach: globals, closures and imports."""

import dis
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedmia.core.user_code import is_library_file

# Libraries that compute from their arguments alone, apart from the functions in `_INPUT_FUNCTION`.
_PURE_LIBRARIES = frozenset(
    """abc annotated_types argparse builtins collections contextlib copy copyreg dataclasses enum
    einops fedmia flwr functools itertools logging math numbers numpy opacus operator pydantic
    pydantic_core random re reprlib scipy sklearn statistics thread torch torchvision types typing
    typing_extensions warnings""".split()  # noqa: SIM905
)
_INPUT_FUNCTION = re.compile(
    r"open|load|load(txt|mat|_npz|_.*_file|_.*url)|read(lines?|_text|_bytes)?|(gen)?from_?(file|txt)"
    r"|from_pretrained|memmap|fetch_.*|read_(image|file)|exists|is_file|is_dir|stat|r?glob|iterdir"
)
_DYNAMIC_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "input"})
# Entries that Python, pydantic and fedmia add to a class or a module.
_GENERATED_NAME = re.compile(r"__\w+__|_abc_impl|model_config|kinds")


class Fingerprint:
    """A SHA-256 over a graph of objects. Library code is hashed by name and version only.

    Attributes:
        digest: The hexadecimal SHA-256.
        unverifiable: Why equal digests do not prove equal behavior; empty if they do.
    """

    def __init__(
        self,
        *values: object,
        captured_functions: tuple[object, ...] = (),
        ignored: tuple[object, ...] = (),
        hash_files: bool = True,
    ) -> None:
        """Hash `values`.

        Args:
            values: Any objects.
            captured_functions: Functions that may read files, because their result is hashed too.
            ignored: Objects whose content is excluded from the hash.
            hash_files: Whether to hash source files too. A spawned worker imports them, and they
                may differ from what this process has loaded.
        """
        self.unverifiable: list[str] = []
        self._captured_functions = captured_functions
        self._hash_files = hash_files
        self._hash = hashlib.sha256()
        # The objects are kept alive so that their IDs are not reused.
        self._visited: dict[int, tuple[int, object]] = {id(value): (-1, value) for value in ignored}
        try:
            self._add(values)
        except RecursionError:
            self.unverifiable.append("its data is nested too deeply")
        self.digest = self._hash.hexdigest()

    def _write(self, *tokens: object) -> None:
        self._hash.update(repr(tokens).encode())

    def _add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self._write(value)
        elif type(value) is tuple:
            self._write("tuple", len(value))
            for item in value:
                self._add(item)
        elif id(value) in self._visited:
            self._write("reference", self._visited[id(value)][0])
        else:
            self._visited[id(value)] = len(self._visited), value
            try:
                self._add(self._get_components(value))
            except Exception as error:  # `__reduce_ex__` and imports run arbitrary code.
                self.unverifiable.append(f"a {type(value).__name__} cannot be hashed ({error})")

    def _get_components(self, value: Any) -> tuple[object, ...]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            content = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            hooks = tuple((value._backward_hooks or {}).values())
            return str(value.dtype), tuple(value.shape), value.requires_grad, content, hooks
        if torch and isinstance(value, torch.nn.Module):
            # Hook tables are keyed by a global counter, and parametrized layers refuse pickling.
            return type(value), *(
                (
                    name,
                    tuple(item.values()) if "_hooks" in name and isinstance(item, dict) else item,
                )
                for name, item in vars(value).items()
                if name != "_flat_weight_refs"
            )
        match value:
            case np.ndarray() if not value.dtype.hasobject:
                return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
            case list() if type(value) is list:
                return "list", *value
            case Mapping() if type(value) in (dict, MappingProxyType):
                return "mapping", *value.items()
            case set() | frozenset():
                return "set", *sorted(value, key=repr)
            case ModuleType():
                return self._get_module_components(value)
            case type():
                return self._get_class_components(value)
            case FunctionType():
                return self._get_function_components(value)
            case CodeType():
                return value.co_code, value.co_names, value.co_varnames, value.co_consts
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget, value.fset
            case cached_property():
                return (value.func,)
            case BaseModel():
                return type(value), vars(value), value.__pydantic_private__
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
            return (value.__wrapped__,)
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):  # A global, such as a built-in function.
            return self._describe_library(getattr(value, "__module__", None) or "builtins"), reduced
        return tuple(
            tuple(component) if isinstance(component, Iterator) else component
            for component in reduced
        )

    def _get_module_components(self, module: ModuleType) -> tuple[object, ...]:
        if _is_library(module.__name__):
            return (self._describe_library(module.__name__),)
        return self._read_source(getattr(module, "__file__", None)), *_get_members(module)

    def _get_class_components(self, cls: type) -> tuple[object, ...]:
        if _is_library(cls.__module__):
            # The paths in settings are inert values until a method reads them.
            is_path = cls.__module__.startswith("pathlib")
            return None if is_path else self._describe_library(cls.__module__), cls.__qualname__
        return cls.__qualname__, cls.__bases__, *_get_members(cls)

    def _get_function_components(self, function: FunctionType) -> tuple[object, ...]:
        code = function.__code__
        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        if is_library_file(code.co_filename):
            if _INPUT_FUNCTION.fullmatch(function.__name__):
                self.unverifiable.append(f"it uses `{function.__name__}`")
            # A library's decorator or factory may hold user code in its closure.
            return self._describe_library(function.__globals__["__name__"]), code.co_name, closure
        is_captured = any(function is captured for captured in self._captured_functions)
        return (
            self._read_source(code.co_filename),
            code,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            closure,
            *self._resolve_names(function, code, may_read_files=is_captured),
        )

    def _resolve_names(
        self, function: FunctionType, code: CodeType, *, may_read_files: bool
    ) -> Iterator[object]:
        """Yield the globals and imports that `code` and its nested functions refer to."""
        imported_name = ""
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if isinstance(name, CodeType):
                yield from self._resolve_names(function, name, may_read_files=may_read_files)
            if instruction.opcode not in dis.hasname:
                continue
            is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
            reads_input = _INPUT_FUNCTION.fullmatch(name) and not may_read_files
            if reads_input or (is_global and name in _DYNAMIC_BUILTINS):
                self.unverifiable.append(f"{function.__qualname__} uses `{name}`")
            if is_global and name in function.__globals__:
                value = function.__globals__[name]
                yield (
                    name,
                    value.__name__ if may_read_files and _is_library_member(value) else value,
                )
            elif instruction.opname == "IMPORT_NAME":
                imported_name = name
                module = importlib.import_module(name)
                yield name if may_read_files and _is_library(name) else module
            elif instruction.opname == "IMPORT_FROM" and not _is_library(imported_name):
                # The name may be a submodule that has not been imported yet.
                yield getattr(__import__(imported_name, fromlist=[name]), name)

    def _read_source(self, path: str | None) -> bytes | None:
        return (
            Path(path).read_bytes() if self._hash_files and path and Path(path).is_file() else None
        )

    def _describe_library(self, module_name: str) -> str:
        package = module_name.partition(".")[0]
        if package.lstrip("_") not in _PURE_LIBRARIES and package != "__future__":
            self.unverifiable.append(f"it uses `{package}`, which can read external state")
        return f"{module_name} {getattr(sys.modules.get(package), '__version__', '')}"


def _get_members(namespace: type | ModuleType) -> Iterator[tuple[str, object]]:
    for name, member in list(vars(namespace).items()):
        is_method = inspect.isfunction(member) and "annotate" not in name
        is_slot = inspect.ismemberdescriptor(member)
        if (is_method or not _GENERATED_NAME.fullmatch(name)) and not is_slot:
            yield name, member


def _is_library_member(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_library_file(value.__code__.co_filename) and not value.__closure__
    if isinstance(value, ModuleType | type):
        return _is_library(value.__module__ if isinstance(value, type) else value.__name__)
    return False


def _is_library(module_name: str) -> bool:
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if path is None or not Path(path).is_absolute():
        package = module_name.partition(".")[0]
        return package in _PURE_LIBRARIES or package in sys.stdlib_module_names
    return is_library_file(path)
