"""Which of a record's columns holds which part of a row: by its name, or by the user's mapping."""

import json
from collections.abc import Mapping

from onecard.pipeline.data.files import REPEATED, Cells, fold, quoted
from onecard.pipeline.errors import JobError

FIELDS = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction",),
    "prompt": ("prompt", "question", "query", "user_input"),
    "input": ("input",),
    "context": ("context", "passage"),
    "options": ("options", "choices"),
    "response": ("response", "completion", "answer", "output"),
    "chosen": ("chosen", "response_j", "completion_a", "preferred_output"),
    "rejected": ("rejected", "response_k", "completion_b", "non_preferred_output"),
}
"""Each part of a row, and the columns that hold it when no mapping says otherwise."""

_FIELD_OF = {column: field for field, columns in FIELDS.items() for column in columns}


class Unusable(Exception):
    """This row cannot serve. Others in its file may."""


def parse_mapping(columns: Mapping[str, str]) -> dict[str, str]:
    """A user's `columns` as field -> column. An empty column turns its field off."""
    if unknown := [name for name in columns if fold(name) not in _FIELD_OF]:
        raise JobError(
            f"Its columns mapping has the unknown key {quoted(unknown)}. The keys are {', '.join(FIELDS)}; "
            'the file\'s own names go on the right, as in {"prompt": "request"}.'
        )
    mapping = {_FIELD_OF[fold(name)]: fold(column) for name, column in columns.items()}
    if len(mapping) < len(columns):
        raise JobError(f"Two keys of its columns mapping ({quoted(columns)}) mean the same. Keep one of them.")
    return mapping


class Fields:
    """A record's cells under our names. An empty cell is the same as none."""

    def __init__(self, cells: Cells, mapping: Mapping[str, str]) -> None:
        self.cells = cells
        self.mapping = mapping
        self.columns = {field: column for field, column in mapping.items() if column and is_filled(cells.get(column))}
        self.unused: list[str] = []
        for column, value in cells.items():
            if column in mapping.values() or not is_filled(value):
                continue
            if (field := self._field_of(column)) is None:
                self.unused.append(column)
            elif (first := self.columns.setdefault(field, column)) != column and cells[first] != value:
                raise JobError(f"Both {first!r} and {column!r} could be the {field}. {self.advice({field: first})}")

    def __contains__(self, field: str) -> bool:
        return field in self.columns

    def value(self, field: str) -> object:
        if field not in self:
            return None
        value = self.cells[self.columns[field]]
        if value is REPEATED:
            raise Unusable(f"Two columns are named {self.columns[field]!r}. Rename one.")
        return value

    def text(self, field: str) -> str:
        value = self.value(field)
        if value is not None and not isinstance(value, str):
            advice = self.advice({field: ""})
            raise Unusable(f"{self.columns[field]!r} is not text. Make it text, or leave it out. {advice}")
        return value or ""

    def missing(self, field: str) -> Unusable:
        """Why the row has nothing for this field."""
        alternatives = (field, "instruction", "messages") if field == "prompt" else (field,)
        if empty := [name for name in self.cells if self._field_of(name) in alternatives]:
            return Unusable(f"{quoted(empty)} is empty.")
        if self.unused == ["text"] and not self.columns:
            advice = self.advice({"prompt": "text"})
            return Unusable(f"Bare text has no reply to learn. Split it in two, or use it as prompts only. {advice}")
        return Unusable(f"No column holds the {field}. {self.advice({field: self._likeliest_column()})}")

    def advice(self, change: Mapping[str, str]) -> str:
        example = json.dumps({**self.mapping, **change}, ensure_ascii=False).encode(errors="replace").decode()
        return f"The columns are {quoted(self.cells)}. Give a columns mapping, such as {example}."

    def _field_of(self, column: str) -> str | None:
        mapped = next((field for field, name in self.mapping.items() if name == column), None)
        return mapped or (None if _FIELD_OF.get(column) in self.mapping else _FIELD_OF.get(column))

    def _likeliest_column(self) -> str:
        """The first spare column that reads like a sentence, since the others tend to be ids and labels."""
        spare = self.unused + [self.columns[field] for field in ("input", "context") if field in self]
        names = [name for name in spare if name.replace(" ", "_").isidentifier() and len(name) <= 40]
        return max(names, key=lambda name: len(as_text(self.cells[name]).split(maxsplit=2)), default="COLUMN")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})
