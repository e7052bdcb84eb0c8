"""The commands for the queue's order, the drain and reservations."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from onecard.client import wording
from onecard.client.errors import ClientError
from onecard.client.options import AsJson, JobId, job_ids, parse_duration, parse_size
from onecard.client.output import connect, print_json, report
from onecard.client.patience import POLL_SECONDS, patiently
from onecard.client.records import Reservation
from onecard.client.screen import Screen

if TYPE_CHECKING:
    from onecard.client.api import Client

NoWait = Annotated[bool, typer.Option("--no-wait", help="Return at once.")]

commands = typer.Typer()


@commands.command()
def queue(as_json: AsJson = False) -> None:
    """Show who has the card, who is next, and the reservations."""
    client, screen = connect(), Screen()
    found, reservations = client.queue(), [one for gpu in client.gpus() for one in gpu["reservations"]]
    if as_json:
        return print_json({**found, "reservations": reservations})
    header = "PLACE", "ID", "NAME", "OWNER", "PRIORITY", "STARTS", "LEFT", "WAITS FOR"
    screen.table(header, map(wording.queue_row, found["data"]))
    shares = sorted(found["recent_seconds"].items(), key=lambda share: share[1])
    if shares:
        screen.say(f"Recent GPU time: {', '.join(f'{name} {wording.duration(had)}' for name, had in shares)}", "dim")
    for reservation in reservations:
        screen.say(wording.reservation(reservation))
    if found["drained_by"]:
        screen.say(f"{found['drained_by']} has drained the card. `onecard undrain` lets jobs start again.", "yellow")
    return None


@commands.command()
def reorder(
    ids: Annotated[list[str], typer.Argument(metavar="JOB...", help="In the order wanted.", autocompletion=job_ids)],
    as_json: AsJson = False,
) -> None:
    """Put these first among your own jobs."""
    client = connect()
    client.reorder(ids)
    found = list(map(client.job, ids))
    lines = (f"{job['id']}: {wording.job_progress(job) if job['queue_position'] else job['status']}" for job in found)
    report(found, "\n".join(lines), as_json)


@commands.command(context_settings={"ignore_unknown_options": True})  # Or -1 would be taken for an option.
def priority(
    job_id: JobId,
    number: Annotated[int, typer.Argument(help="Higher goes first. Jobs start at 0.")],
    as_json: AsJson = False,
) -> None:
    """Change a job's priority. Only admins can raise one."""
    job = connect().set_priority(job_id, number)
    report(job, f"{job['id']} has priority {job['priority']}, and is {wording.job_state(job)}", as_json)


@commands.command()
def drain(no_wait: NoWait = False, as_json: AsJson = False) -> None:
    """Empty the card, and start no job. The running one saves its work first. For admins."""
    client, screen = connect(), Screen(stderr=as_json)
    client.drain()
    for job_id in _on_cards(client):
        screen.say(f"{job_id} leaves the card at the end of a step or of its stage.")
    while not no_wait and patiently(lambda: _on_cards(client), screen.hint):
        time.sleep(POLL_SECONDS)
    report({"drained": True}, "No job starts until `onecard undrain`.", as_json)


@commands.command()
def undrain(as_json: AsJson = False) -> None:
    """Let jobs start again. For admins."""
    connect().undrain()
    report({"drained": False}, "Jobs can start again.", as_json)


@commands.command()
def reserve(
    size: Annotated[int, typer.Argument(parser=parse_size, metavar="SIZE", help="Such as 3GiB.")],
    seconds: Annotated[
        float, typer.Option("--for", parser=parse_duration, metavar="TIME", help="Such as 2h, 45m or 1h30m.")
    ] = "1h",  # type: ignore[assignment]
    card: Annotated[str | None, typer.Option(metavar="ID", help="Which card, if the server has several.")] = None,
    no_wait: NoWait = False,
    as_json: AsJson = False,
) -> None:
    """Free some of the card for a program of your own. It replaces any reservation that you have."""
    client = connect()
    made = client.reserve(size, seconds, card)
    if not (no_wait or made["ready"]):
        Screen(stderr=as_json).say(f"Waiting for the memory. After Ctrl-C, {made['id']} still stands.", "dim")
        made = _once_ready(client, made, Screen(stderr=as_json))
    report(made, f"{wording.reservation(made)}\nEnd it early with: onecard release {made['id']}", as_json)


@commands.command()
def release(
    reservation_id: Annotated[str, typer.Argument(metavar="RESERVATION", help="Its id.")], as_json: AsJson = False
) -> None:
    """End a reservation early."""
    connect().release(reservation_id)
    report({"released": reservation_id}, f"Released {reservation_id}", as_json)


def _on_cards(client: "Client") -> list[str]:
    return [gpu["job"] for gpu in client.gpus() if gpu["job"]]


def _once_ready(client: "Client", made: Reservation, screen: Screen) -> Reservation:
    told = None
    while True:
        time.sleep(POLL_SECONDS)
        gpu = patiently(lambda: client.gpu(made["card"]), screen.hint)
        found = [each for each in gpu["reservations"] if each["id"] == made["id"]]
        if not found:
            raise ClientError(f"{made['id']} ended before its memory was free.")
        if found[0]["ready"]:
            return found[0]
        if (news := _in_the_way(gpu["job"], gpu["lost"], bool(gpu["processes"]))) and news != told:
            screen.say(told := news, "dim")


def _in_the_way(job: str | None, lost: str | None, programs: bool) -> str | None:
    if job:
        return f"If {job} is in the way, it makes room at the end of a step or of its stage."
    return lost or ("Programs other than onecard hold some of the card." if programs else None)
