"""Planning or submitting a job file, and following a job until it ends."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onecard.client.errors import Unreachable
from onecard.client.job_file import HubSplit, Source, load_job
from onecard.client.patience import POLL_SECONDS, Tell, patiently
from onecard.client.progress import progress
from onecard.client.records import ENDED, Dataset, Forecast, Job, LogLine
from onecard.client.screen import Screen
from onecard.client.transfers import transfer
from onecard.client.wording import dataset_summary, job_state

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


def show_notes(client: "Client", job: Job, screen: Screen, *, after: int = 0) -> int:
    """Returns the `after` for the next call."""
    # Someone else's job comes without its spec, and its notes are closed too.
    for note in list(client.events(job["id"], "note", after=after)) if job["spec"] else ():
        screen.say(f"{note['stage'] or 'note'}: {note['message']}", "yellow")
        after = note["id"]
    return after


def watch(client: "Client", job_id: str, screen: Screen) -> Job:
    """Show a job's progress until it has succeeded, failed or been cancelled."""
    state, noted = "running", 0
    with progress(screen) as show:
        for job in client.follow(job_id, tell=screen.hint):
            # A try that fails half way has shown nothing, as the notes are fetched first.
            noted = patiently(partial(show_notes, client, job, screen, after=noted), screen.hint)
            show(job["stages"])
            if job["status"] not in ENDED and job_state(job) != state:
                screen.hint(f"{job_id} is {(state := job_state(job))}")
    return job


def tail(client: "Client", job_id: str, tell: Tell) -> Iterator[LogLine]:
    """A job's log, and each new line until the job ends."""
    after = None

    def new_lines() -> list[LogLine]:
        return list(client.logs(job_id, after=after))

    for _ in client.follow(job_id, tell=tell):
        for line in patiently(new_lines, tell):
            yield line
            after = line["id"]


@contextmanager
def following(client: "Client", job_id: str) -> Iterator[None]:
    """Says what Ctrl-C does to the job: nothing."""
    try:
        client.job(job_id)  # Patience is for a server that has answered, and not for a wrong URL.
        yield
    except KeyboardInterrupt:
        advice = f"`onecard watch {job_id}` follows it again, and `onecard cancel {job_id}` stops it."
        Screen(stderr=True).say(f"\n{job_id} keeps running. {advice}")
        raise
