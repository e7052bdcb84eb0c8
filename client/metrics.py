"""A job's metrics as a short table, or as TensorBoard's files."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from onecard.client.records import Event
from onecard.client.screen import Screen
from onecard.client.wording import HEADLINE_METRICS

if TYPE_CHECKING:
    from onecard.client.api import Client

MOST_ROWS = 10


def show_metrics(steps: Iterable[Event], screen: Screen) -> None:
    """Each row is the mean of a run of steps, as single steps are too noisy to show a trend."""
    stages = {stage: list(own) for stage, own in groupby(steps, key=lambda step: step["stage"])}
    if not stages:
        screen.say("The job has not made a step yet.")
    for stage, own in stages.items():
        names = [name for name in HEADLINE_METRICS if any(name in step["metrics"] for step in own)]
        size = -(-len(own) // MOST_ROWS)
        runs = [own[start : start + size] for start in range(0, len(own), size)]
        if names:
            screen.say("")
            screen.table((str(stage), *names), (_row(run, names) for run in runs), figures=True)


def _row(run: Sequence[Event], names: Sequence[str]) -> list[str]:
    values = ([step["metrics"][name] for step in run if step["metrics"].get(name) is not None] for name in names)
    label = f"step {run[0]['step']}" if len(run) == 1 else f"steps {run[0]['step']}-{run[-1]['step']}"
    return [label, *(f"{fmean(found):.3f}" if found else "-" for found in values)]


def save_tensorboard(client: "Client", job_id: str, folder: Path) -> list[Path]:
    from zipfile import ZipFile  # It is slow to import, and --help must be quick.

    with ZipFile(BytesIO(b"".join(client.export_metrics(job_id, "tensorboard.zip")))) as archive:
        # `extract` keeps every name inside the folder.
        return [Path(archive.extract(name, folder)) for name in archive.namelist()]
