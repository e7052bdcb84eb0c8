"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from onecard.client.errors import ClientError

UNITS = {"MB": 10**6, "GB": 10**9, "MIB": 2**20, "GIB": 2**30}
SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
COMPLETED_JOBS = 50
COMPLETION_SECONDS = 2


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MG]I?B)", text.strip().upper())
    size = round(float(match[1]) * UNITS[match[2]]) if match else 0
    if not size:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 11GiB, 12GB or 512MiB.")
    return size


def parse_headroom(text: str) -> int:
    return 0 if re.fullmatch(r"0+ ?([MG]I?B)?", text.strip().upper()) else parse_size(text)


def parse_duration(text: str) -> float:
    number = r"(\d{1,9}(?:\.\d+)?)"
    match = re.fullmatch("".join(f"(?:{number}{unit})?" for unit in SECONDS), text.replace(" ", "").lower())
    seconds = (
        sum(float(n or 0) * each for n, each in zip(match.groups(), SECONDS.values(), strict=True)) if match else 0
    )
    if not seconds:
        raise typer.BadParameter(f"{text!r} is not a length of time. Write it like 2h, 45m or 1h30m.")
    return seconds


def job_ids() -> list[str]:
    """For shell completion, where an error or a long wait would be worse than no answer."""
    from onecard.client.api import Client

    try:
        return [job["id"] for job in Client(timeout=COMPLETION_SECONDS).jobs(COMPLETED_JOBS)]
    except ClientError:
        return []


JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.", autocompletion=job_ids)]
JobFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The job, as YAML.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Memory = Annotated[int | None, typer.Option(parser=parse_size, metavar="SIZE", help="Cap the budget, such as 11GiB.")]
Headroom = Annotated[
    int | None,
    typer.Option(
        parser=parse_headroom, metavar="SIZE", help="Leave this much free. Default: 1GiB with a display, or 0."
    ),
]
HomeFolder = Annotated[Path | None, typer.Option(file_okay=False, help="Holds all state. Default: ONECARD_HOME.")]
Models = Annotated[
    list[Path] | None,
    typer.Option(exists=True, file_okay=False, help="A folder of models that jobs may name. Can be repeated."),
]
