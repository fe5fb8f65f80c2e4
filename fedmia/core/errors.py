"""Exception types, and helpers that format their messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# C0 and C1 controls except tab and newline, bidirectional overrides, and what XML forbids.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class InputError(ValueError):
    """The scenario, the data or an option is invalid.

    Attributes:
        errors: One message per error, each naming its key, column or row.
    """

    def __init__(self, *errors: str) -> None:
        super().__init__(*errors)
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join(self.errors)


class TrainingError(RuntimeError):
    """A federation produced no usable model."""


class ClientError(TrainingError):
    """A client raised an exception or disconnected."""


class PrivacyError(TrainingError):
    """User code performed an operation that the cell's DP mechanism does not cover."""


class ExecutorError(RuntimeError):
    """The executor failed, so no further cell can be trained."""


class ErrorCollector:
    """Collects the errors of several checks, to raise them as one `InputError`."""

    def __init__(self) -> None:
        self._errors: dict[str, None] = {}

    def add(self, *errors: str) -> None:
        """Append error messages, skipping duplicates."""
        self._errors.update(dict.fromkeys(errors))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Catch an `InputError` from the `with` body and append its messages."""
        try:
            yield
        except InputError as error:
            self.add(*error.errors)

    def raise_if_errors(self) -> None:
        """Raise an `InputError` with all collected messages, if there are any."""
        if self._errors:
            raise InputError(*self._errors)


def format_list(names: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` of `names` with commas, and append the count of the others."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Suggest the closest match to `name`, or list `valid_names` if none is close."""
    valid_names = list(valid_names)
    close_matches = get_close_matches(name, valid_names, n=1)
    if close_matches:
        return f"did you mean '{close_matches[0]}'?"
    return f"choose from {format_list(valid_names)}"


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would execute or XML forbids, as in `\\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
