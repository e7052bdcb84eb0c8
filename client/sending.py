"""Sending a job file and its data to the server, to be planned or queued."""

import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onecard.client.errors import Unreachable
from onecard.client.job_file import HubSplit, Source, load_job
from onecard.client.patience import POLL_SECONDS
from onecard.client.records import Dataset, Forecast, Job
from onecard.client.screen import Screen
from onecard.client.transfers import transfer
from onecard.client.wording import dataset_summary

if TYPE_CHECKING:
    from onecard.client.api import Client


def submit_file(client: "Client", file: Path, screen: Screen, **options: Any) -> Job:
    """Upload the files that a job file names, and queue the job. The options are those of `Client.submit`."""
    spec = load_job(file, lambda source: send_and_describe(client, source, screen)["id"])
    screen.say("Checking the job against its model and data...")
    try:
        job = _submit(client, spec, options)
    except (KeyboardInterrupt, Unreachable):
        screen.say(
            "\nThe server may queue the job all the same. See `onecard jobs` before you submit it again.", "yellow"
        )
        raise
    screen.say(f"Queued {job['id']}")
    return job


def send_and_describe(client: "Client", source: Source | HubSplit, screen: Screen) -> Dataset:
    screen.say(dataset_summary(dataset := _send(client, source)))
    return dataset


def _send(client: "Client", source: Source | HubSplit) -> Dataset:
    screen = Screen(stderr=True)
    if isinstance(source, HubSplit):
        screen.hint(f"The server is fetching {source.request['hub']}...")
        return client.import_dataset(source.request)
    with transfer(screen, f"Uploading {source.path.name}", then=f"Checking {source.path.name}") as moved:
        return client.upload(source.path, dict(source.columns), moved=moved)


def _submit(client: "Client", spec: object, options: dict[str, Any]) -> Job:
    """Only the answer may have been lost. With one key, a second try cannot queue a second job."""
    key = secrets.token_hex(16)
    try:
        return client.submit(spec, idempotency_key=key, **options)
    except Unreachable:
        time.sleep(POLL_SECONDS)
        return client.submit(spec, idempotency_key=key, **options)


def plan_file(client: "Client", file: Path, memory: int | None, *, measure: bool) -> Forecast:
    """The server needs the files in order to count their rows, and keeps them for when the job is submitted."""
    spec = load_job(file, lambda source: _send(client, source)["id"])
    return client.plan(spec, memory=memory, measure=measure)
