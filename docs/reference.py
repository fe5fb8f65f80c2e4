"""Writes docs/reference.md from the scenario's schema. Usage: python docs/reference.py"""

import inspect
import json
import re
import typing
from pathlib import Path

from fedmia import Attack, Defense, Scenario
from fedmia.core.settings import Settings
from fedmia.federation.strategies import Strategy

# Defaults that depend on another key are told in the key's own description.
_HIDDEN_DEFAULTS = (None, (), {})


def format_prose(text):
    return " ".join((text or "").split()).replace("|", "\\|")


def format_default(field):
    if field.is_required():
        return "required"
    value = field.default
    if field.default_factory or value in _HIDDEN_DEFAULTS or re.search(r"kind=", repr(value)):
        return ""
    return f"`{json.dumps(value)}`"


def list_choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in list_choices(argument)]


def format_row(name, field):
    choices = ", ".join(f"`{choice}`" for choice in list_choices(field.annotation))
    description = " ".join(
        filter(None, [choices and f"One of {choices}.", format_prose(field.description)])
    )
    return f"| `{name}` | {format_default(field)} | {description} |"


def format_table(fields):
    return [
        "| Key | Default | |",
        "|---|---|---|",
        *(format_row(*item) for item in fields.items()),
        "",
    ]


def get_section_class(field):
    options = (field.annotation, *typing.get_args(field.annotation))
    return next((c for c in options if inspect.isclass(c) and issubclass(c, Settings)), None)


def format_family(title, base):
    lines = [f"## {title}", ""]
    for kind, variant in base.kinds.items():
        if variant.__module__.startswith("fedmia."):
            observers = ", ".join(getattr(variant, "observers", ()))
            description = format_prose(variant.__doc__) + (
                observers and f" Observers: {observers}."
            )
            subclass_fields = {
                k: f for k, f in variant.model_fields.items() if k not in base.model_fields
            }
            lines += [
                f"### `{kind}`",
                "",
                description,
                "",
                *(format_table(subclass_fields) if subclass_fields else ()),
            ]
    return lines


def generate_reference():
    fields = Scenario.model_fields
    lines = [
        "# Scenario reference",
        "",
        "Generated from the schema by `python docs/reference.py`.",
        "",
    ]
    lines += format_table(
        {name: field for name, field in fields.items() if not get_section_class(field)}
    )
    for name, field in fields.items():
        if section := get_section_class(field):
            lines += [f"## `[{name}]`", "", *format_table(section.model_fields)]
    for title, base in (("Strategies", Strategy), ("Defenses", Defense), ("Attacks", Attack)):
        lines += format_family(title, base)
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(generate_reference(), encoding="utf-8")
