"""Writes docs/api.md from the docstrings of the public API. Usage: python docs/api.py"""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

import fedmia
from fedmia import extension, figures

_SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):$", re.MULTILINE)


def collapse_whitespace(text):
    return " ".join(text.split())


def format_docstring(docstring):
    """Convert a Google-style docstring to Markdown."""
    blocks = []
    for text in re.split(r"( *```.*?```)", docstring or "", flags=re.DOTALL):
        is_code = text.lstrip().startswith("```")
        blocks += [textwrap.dedent(text)] if is_code else format_sections(text)
    return blocks


def format_sections(text):
    summary, *sections = _SECTION_HEADING.split(text)
    blocks = [collapse_whitespace(paragraph) for paragraph in re.split(r"\n\n|\n(?=- )", summary)]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        if heading in ("Returns", "Yields", "Example"):
            blocks.append(f"{heading}: {collapse_whitespace(body)}".rstrip())
            continue
        entries = re.split(r"\n(?=\S)", textwrap.dedent(body).strip())
        items = (re.sub(r"^(\S+):", r"- `\1`:", collapse_whitespace(entry)) for entry in entries)
        blocks += [f"{heading}:", "\n".join(items)]
    return blocks


def parse_definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def format_function(node, prefix):
    arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args))
    signature = f"{prefix}{node.name}({arguments}) -> {ast.unparse(node.returns)}"
    return [f"#### `{signature}`", *format_docstring(ast.get_docstring(node))]


def list_members(cls):
    """Yield (name, node, docstring), including what the class inherits from undocumented bases."""
    for base in cls.__mro__:
        if base is not cls and (base.__name__ != "Hooks" or cls is not fedmia.Defense):
            continue
        for node, following in pairwise([*parse_definition(base).body, None]):
            if isinstance(node, ast.FunctionDef):
                yield node.name, node, ast.get_docstring(node)
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                is_documented = isinstance(following, ast.Expr)
                yield target.id, node, following.value.value if is_documented else None


def format_class(cls):
    definition = parse_definition(cls)
    public_names = {*fedmia.__all__, *extension.__all__}
    bases = ", ".join(base.__name__ for base in cls.__bases__ if base.__name__ in public_names)
    heading = f"### `{cls.__name__}`"
    blocks = [heading, *format_docstring(ast.get_docstring(definition))]
    attributes = []
    methods = []
    for name, node, docstring in list_members(cls):
        decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
        # The scenario reference explains the fields of `Scenario`.
        is_setting = cls is fedmia.Scenario and not isinstance(node, ast.FunctionDef)
        if name.startswith("_") or "setter" in decorators or is_setting:
            continue
        description = collapse_whitespace(docstring or "")
        if not isinstance(node, ast.FunctionDef):
            attributes.append(f"- `{ast.unparse(node)}` {description}".rstrip())
        elif "property" in decorators:
            attributes.append(f"- `{name}: {ast.unparse(node.returns)}` {description}".rstrip())
        else:
            methods += format_function(node, f"{cls.__name__}.")
    return [*blocks, bases and f"Bases: `{bases}`", "\n".join(attributes), *methods]


def generate_api_reference():
    blocks = [
        "# API reference",
        "Generated from the docstrings by `python docs/api.py`. See [examples](extending.md).",
    ]
    for module in (fedmia, extension, figures):
        values = [getattr(module, name) for name in module.__all__]
        blocks += [f"## `{module.__name__}`", *format_docstring(module.__doc__)]
        for function in filter(inspect.isfunction, values):
            blocks += format_function(parse_definition(function), "")
        for cls in filter(inspect.isclass, values):
            blocks += format_class(cls)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(generate_api_reference(), encoding="utf-8")
