"""Following a job until it ends: its progress, its notes and its log."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from onecard.client.patience import Tell, patiently
from onecard.client.progress import progress
from onecard.client.records import ENDED, Job, LogLine
from onecard.client.screen import Screen
from onecard.client.wording import job_state

if TYPE_CHECKING:
    from onecard.client.api import Client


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
