"""The base class of scenario sections, and the registry that resolves `kind` values."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from fedmia.core.errors import InputError, format_suggestion
from fedmia.core.user_code import is_user_class

_MISSPELLING_SIMILARITY = 0.88


def _accepts_bool(annotation: Any) -> bool:
    if annotation in (bool, Any, object) or isinstance(annotation, bool):
        return True
    arguments = get_args(annotation)
    return any(map(_accepts_bool, arguments)) if arguments else annotation in (list, tuple)


class Settings(BaseModel):
    """Frozen, typed settings that reject unknown keys and suggest the closest valid key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        ser_json_inf_nan="strings",
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_bool(cls, value: Any, info: ValidationInfo) -> Any:
        items = value if isinstance(value, list) else [value]
        annotation = cls.model_fields[str(info.field_name)].annotation
        if any(isinstance(item, bool) for item in items) and not _accepts_bool(annotation):
            raise ValueError("cannot be true or false")
        return value

    @model_validator(mode="wrap")
    @classmethod
    def _reformat_errors(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(value)
        except ValidationError as error:
            errors = [
                item for item in error.errors() if item["type"] != "default_factory_not_called"
            ]
            line_errors = [
                InitErrorDetails(
                    type=PydanticCustomError(
                        "settings", "{text}", {"text": cls._format_error(details)}
                    ),
                    loc=details["loc"],
                    input=details["input"],
                )
                for details in errors
            ]
            raise ValidationError.from_exception_data(cls.__name__, line_errors) from None

    @classmethod
    def _format_error(cls, details: ErrorDetails) -> str:
        match details["type"]:
            case "extra_forbidden":
                return (
                    f"unknown key; {format_suggestion(str(details['loc'][-1]), cls.model_fields)}"
                )
            case "missing":
                return "is required"
            case "model_type":
                return f"should be a table of settings, not {details['input']!r}"
            case "settings" | "value_error":
                return details["msg"].removeprefix("Value error, ")
        return f"{details['msg'].removeprefix('Input ')}, not {details['input']!r}"


class RegisteredSettings(Settings):
    """Settings of a family of classes, such as attacks or defenses, selected by `kind`.

    A family's base class declares an empty `kinds` registry. Each subclass that gives `kind` a
    default is registered in it.
    """

    kinds: ClassVar[dict[str, Any]]
    kind: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if is_user_class(cls):
            cls._reject_misspelled_overrides()
        kind = cls.model_fields["kind"].default
        parents = [base for base in cls.__bases__ if issubclass(base, RegisteredSettings)]
        is_inherited = any(parent.model_fields["kind"].default == kind for parent in parents)
        if not isinstance(kind, str) or is_inherited:
            return
        registered = cls.kinds.get(kind)
        # A notebook or an edited file defines the same class again.
        if registered and not (is_user_class(registered) and registered.__name__ == cls.__name__):
            raise InputError(cls._describe_duplicate(kind))
        cls.kinds[kind] = cls

    @classmethod
    def _reject_misspelled_overrides(cls) -> None:
        """A misspelled hook or class variable would silently leave the default in effect."""
        inherited_names = {name for base in cls.__mro__[1:] for name in vars(base)}
        default_names = inherited_names - {*vars(cls), *dir(BaseModel)}
        for name in vars(cls).keys() - inherited_names:
            matches = get_close_matches(name, default_names, n=1, cutoff=_MISSPELLING_SIMILARITY)
            if matches and not name.startswith("_"):
                raise InputError(
                    f"{cls.__name__}.{name} overrides nothing; did you mean '{matches[0]}'? "
                    f"Otherwise, start its name with an underscore."
                )

    @classmethod
    def _describe_duplicate(cls, kind: str) -> str:
        owner = cls.kinds[kind].__name__
        return f"kind '{kind}' is already registered by {owner}. Give {cls.__name__} a unique kind."

    @classmethod
    def from_config(cls, raw_value: Any) -> Self:
        """Create an instance of the registered class that `raw_value` selects.

        Args:
            raw_value: A kind, a dictionary with a `kind` key, or an instance to return unchanged.

        Raises:
            ValueError: The kind is missing or unknown, or a setting is invalid.
        """
        if isinstance(raw_value, cls):
            return raw_value
        table = raw_value if isinstance(raw_value, dict) else {"kind": raw_value}
        if "kind" not in table:
            raise ValueError(f"the key 'kind' is required; {format_suggestion('', cls.kinds)}")
        kind = str(table["kind"])
        if kind not in cls.kinds:
            raise ValueError(f"unknown kind '{kind}'; {format_suggestion(kind, cls.kinds)}")
        instance: Self = cls.kinds[kind].model_validate(table)
        return instance

    def require_current_class(self) -> None:
        """Raise an `InputError` if `kind` is now registered to a different class."""
        if self.kinds.get(self.kind) is not type(self):
            raise InputError(
                f"kind '{self.kind}' was defined again after this {type(self).__name__} was "
                f"created. Create the scenario again, or give each class a unique kind."
            )

    def model_post_init(self, context: Any) -> None:
        """Verify that `kind` is registered to this class, and mark it as explicitly set."""
        # A scenario is copied by kind, which would replace this instance by the registered class.
        cls = type(self)
        registered = self.kinds.get(self.kind, cls)
        if (registered.__name__, is_user_class(registered)) != (cls.__name__, is_user_class(cls)):
            raise ValueError(self._describe_duplicate(self.kind))
        # Without its kind, a dump with `exclude_unset=True` could not be loaded.
        self.model_fields_set.add("kind")


def import_submodules(package: str) -> None:
    """Import the direct submodules of `package`, so that their classes register their kinds."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


@contextmanager
def convert_validation_errors() -> Iterator[None]:
    """Convert a `ValidationError` to an `InputError` with one `key: message` line per error."""
    try:
        yield
    except ValidationError as error:
        messages = []
        for details in error.errors():
            key = ".".join(map(str, details["loc"]))
            messages.append(f"{key}: {details['msg']}" if key else details["msg"])
        raise InputError(*dict.fromkeys(messages)) from None


def map_strings(function: Callable[[str], Any], value: Any) -> Any:
    """Return a copy of nested dictionaries and lists, with `function` applied to each string."""
    if isinstance(value, dict):
        return {
            map_strings(function, key): map_strings(function, item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return function(str(value)) if isinstance(value, str | PurePath) else value
