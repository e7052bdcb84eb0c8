"""Writes the tables of jobs.md from the schema: `python -m docs.reference`.

A table follows a line such as `<!-- fields of Reading Training -->`, and has the fields that those classes declare.
"""

import json
import re
from collections.abc import Iterator
from inspect import get_annotations
from pathlib import Path

from pydantic.fields import FieldInfo

from onecard.pipeline import spec

PAGE = Path(__file__).with_name("jobs.md")
TABLE = re.compile(r"(?m)^(<!-- fields of ([\w ]+) -->\n)(?:\|.*\n)*")
HEADER = "| field | default | meaning |\n|---|---|---|\n"


def declared(settings: type[spec.Settings]) -> dict[str, FieldInfo]:
    """Not those that it inherits, and not `kind`, which the heading gives."""
    return {
        name: field
        for name, field in settings.model_fields.items()
        if name in get_annotations(settings) and name != "kind"
    }


def with_tables(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + _table(found[2].split()), page)


def _table(classes: list[str]) -> str:
    fields = {name: field for each in classes for name, field in declared(getattr(spec, each)).items()}
    return HEADER + "".join(_rows(fields))


def _rows(fields: dict[str, FieldInfo], prefix: str = "") -> Iterator[str]:
    for name, field in fields.items():
        if not field.description:
            raise ValueError(f"The field {name!r} has no docstring.")
        cells = f"`{prefix}{name}`", _default(field), " ".join(field.description.split()).replace("|", r"\|")
        yield "|".join(["", *(f" {cell} " if cell else " " for cell in cells), "\n"])
        if isinstance(field.default, spec.Settings):
            yield from _rows(declared(type(field.default)), f"{name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, str | int | float):
        return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
    return ""


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
