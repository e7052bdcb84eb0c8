"""A job as people write it: YAML whose data are files beside it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from onecard.client.errors import ClientError

DATASET_ID = re.compile(r"ds-[0-9a-f]+")


@dataclass(frozen=True)
class Source:
    path: Path
    columns: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class HubSplit:
    """The body of `POST /v1/datasets/hub`. The server says what is wrong with it."""

    fields: tuple[tuple[str, str], ...]
    columns: tuple[tuple[str, str], ...] = ()

    @property
    def request(self) -> dict[str, object]:
        return {**dict(self.fields), "columns": dict(self.columns)}


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would drop a setting, or a whole stage, in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked before `<<` is merged in, since overriding what that brings is no mistake.
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(f"{key.value!r} on line {line} repeats the one on line {lines[key.value]}. Keep one.")
            lines[key.value] = line
        return node


def load_job(file: Path, name_of: Callable[[Source | HubSplit], str]) -> dict[str, Any]:
    """The job, with a dataset's name in place of each data file and Hub split. Each distinct one is named once.

    What is wrong with the rest is left for the job's schema to say.
    """
    job = _read(file)
    stages = job["stages"] if isinstance(job.get("stages"), list) else []
    # Every file is found before any is named, so that a mistyped path costs no upload.
    found = [
        (stage, field, [parse_source(entry, file.parent) for entry in _as_list(stage[field])])
        for stage in stages
        for field in ("data", "eval_data")
        if isinstance(stage, dict) and field in stage
    ]
    name_once = cache(name_of)
    for stage, field, entries in found:
        stage[field] = [entry if isinstance(entry, str) else name_once(entry) for entry in entries]
    return job


def parse_argument(text: str) -> Source | HubSplit | str:
    """A path, or any other entry of `data` as a job file has it."""
    if not text.startswith("{") or Path(text).exists():
        return parse_source(text, Path())
    try:
        return parse_source(yaml.load(text, _Loader), Path())
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ClientError(f"{text} cannot be read as YAML: {error}") from None


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            # Through JSON, so that dates become text and stages that share an anchor stop being one object.
            job = json.loads(json.dumps(yaml.load(stream, _Loader), default=str, allow_nan=False))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ClientError(f"{file} cannot be read as a job: {error}") from None
    if not isinstance(job, dict):
        raise ClientError(f"{file} is not a job. A job file is YAML with 'model' and 'stages'.")
    return job


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def parse_source(entry: object, folder: Path) -> Source | HubSplit | str:
    match {"columns": {}} | entry if isinstance(entry, dict) else entry:
        case str(name) if DATASET_ID.fullmatch(name) and not (folder / name).exists():
            return name
        case str(name):
            return Source(_find(name, folder))
        case {"file": str(name), "columns": dict(columns), **rest} if not rest:
            return Source(_find(name, folder), _columns(columns))
        case {"columns": dict(columns), **rest} if "hub" in rest:
            return HubSplit(
                tuple((str(key), _name(key, value)) for key, value in sorted(rest.items())), _columns(columns)
            )
    raise ClientError(
        f"{entry!r} is not data. Give a path, a dataset's id, {{file: PATH, columns: {{...}}}} or {{hub: ORG/NAME}}."
    )


def _columns(columns: dict[str, object]) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((key, _column(key, value)) for key, value in columns.items()))


def _name(field: object, value: object) -> str:
    if not isinstance(value, str):  # As a number, the revision 1.10 would become 1.1.
        raise ClientError(f"{field!r} reads as {value!r}, which is not a name. Put one name in quotes.")
    return value


def _column(field: str, value: object) -> str:
    if isinstance(value, bool | list | dict):  # YAML reads a bare `no` or `on` as a boolean.
        raise ClientError(f"The column for {field!r} reads as {value!r}, which is not a name. Put one name in quotes.")
    return "" if value is None else str(value)


def _find(name: str, folder: Path) -> Path:
    path = (folder / (Path(name).expanduser() if name.startswith("~/") else name)).absolute()
    if not path.is_file():
        raise ClientError(f"There is no file {path}. Paths in a job are relative to the job file.")
    return path
