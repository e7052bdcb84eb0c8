"""The commands that show, fetch or delete what jobs have made."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from onecard.client import follow, trying, wording
from onecard.client.errors import ClientError
from onecard.client.metrics import save_tensorboard, show_metrics
from onecard.client.options import AsJson, JobId, job_ids
from onecard.client.output import connect, print_json, report
from onecard.client.screen import Screen
from onecard.client.transfers import transfer
from onecard.client.usage import show_usage

commands = typer.Typer()


@commands.command()
def logs(
    job_id: JobId,
    live: Annotated[bool, typer.Option("--follow", help="Keep printing until the job ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a job's stages printed."""
    client, screen = connect(), Screen()
    with follow.following(client, job_id) if live else nullcontext():
        for line in follow.tail(client, job_id, Screen(stderr=True).hint) if live else client.logs(job_id):
            screen.say(json.dumps(line) if as_json else f"{line['stage']}  {line['text']}")


@commands.command()
def metrics(
    job_id: JobId,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every metric of every step as CSV.")] = False,
    tensorboard: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="DIR", help="Write TensorBoard's files into this folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a job's metrics moved, or export them."""
    if as_csv and (as_json or tensorboard):
        raise typer.BadParameter("Give --csv alone.")
    client = connect()
    if as_csv:
        sys.stdout.buffer.writelines(client.export_metrics(job_id, "metrics.csv"))
    elif tensorboard:
        files = save_tensorboard(client, job_id, tensorboard)
        report(list(map(str, files)), f"View them with: tensorboard --logdir {quote(str(tensorboard))}", as_json)
    elif as_json:
        print_json(list(client.metrics(job_id)))
    else:
        show_metrics(client.metrics(job_id), Screen())


@commands.command()
def checkpoints(job_id: JobId, as_json: AsJson = False) -> None:
    """List the steps of a job that can be tried or built on."""
    found = list(connect().checkpoints(job_id))
    if as_json:
        return print_json(found)
    return Screen().table(("STAGE", "STEP", "IS", "METRICS"), map(wording.checkpoint_row, found))


@commands.command("try")
def try_prompt(
    job_id: JobId,
    prompt: str,
    replies: Annotated[int, typer.Option(min=1, max=64, help="From each of the two.")] = 1,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: as in training, or 128.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="best|newest|STEP", help="Also of a job that has not finished.")
    ] = None,
    stage: Annotated[
        int | None, typer.Option(min=1, help="Its number. Default: the last that trains the policy.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show replies to a prompt from before and after training. It takes its turn on the card."""
    client, screen = connect(), Screen()
    policy = trying.Policy(job=job_id, stage=stage, checkpoint=checkpoint)
    job = trying.submit_prompt(client, policy, prompt, replies=replies, max_new_tokens=max_new_tokens)
    with follow.following(client, job["id"]):
        job = follow.watch(client, job["id"], Screen(stderr=True))
    if job["status"] != "succeeded":
        raise ClientError(wording.ending(job))
    rows = trying.replies_of(client, job["id"])
    if as_json:
        return print_json(rows)
    for when in ("before", "after"):
        for row in rows:
            screen.say(f"\n{when}:", "bold")
            screen.say(row[when])
    return None


@commands.command()
def download(
    job_id: JobId,
    path: Annotated[str, typer.Argument(help="A file or folder, such as 4-merge/model. Default: all.")] = "",
    output: Annotated[Path | None, typer.Option(help="Default: a folder named after the job.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a job's adapters and models, and check them."""
    client, screen = connect(), Screen(stderr=True)
    try:
        with transfer(screen, f"Downloading {path or job_id}") as moved:
            files = list(map(str, client.download(job_id, output or job_id, path, moved=moved, tell=screen.hint)))
    except KeyboardInterrupt:
        screen.say("\nThe same command carries on from here.")
        raise
    report(files, "\n".join(files), as_json)


@commands.command()
def usage(as_json: AsJson = False) -> None:
    """Show what your jobs and datasets take of the server's disk. An admin sees everyone's."""
    found = connect().usage()
    return print_json(found) if as_json else show_usage(found, Screen())


@commands.command()
def delete(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Jobs or datasets.", autocompletion=job_ids)],
    merged: Annotated[bool, typer.Option("--merged", help="Only the jobs' merged models. Adapters stay.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete jobs, with their files and history, or datasets. This cannot be undone."""
    client, screen = connect(), Screen(stderr=as_json)
    for each in ids:
        if merged:
            client.delete_merged(each)
        elif each.startswith("ds-"):
            client.delete_dataset(each)
        else:
            client.delete_job(each)
        screen.say(f"Deleted the merged model of {each}" if merged else f"Deleted {each}")
    if as_json:
        print_json({"deleted": ids})
