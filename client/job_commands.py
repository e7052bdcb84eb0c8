"""The commands that write, plan, submit, follow and steer jobs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from onecard.client import follow, sending, starter, wording
from onecard.client.errors import NoServer
from onecard.client.forecast import show_forecast
from onecard.client.job_file import HubSplit, Source
from onecard.client.launch import server_extra
from onecard.client.options import AsJson, JobFile, JobId, Models, job_ids, parse_size
from onecard.client.output import connect, print_json, report
from onecard.client.records import ENDED, Forecast
from onecard.client.screen import Screen

if TYPE_CHECKING:
    from onecard.client.api import Client

commands = typer.Typer()


@commands.command()
def init(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, or entries as a job's `data` has them.")],
    model: Annotated[str, typer.Option(help="A Hub id, or a folder on the server.")] = starter.MODEL,
    output: Annotated[Path, typer.Option(dir_okay=False, help="A new file.")] = Path("job.yaml"),
    as_json: AsJson = False,
) -> None:
    """Write a job file for these data files."""
    job = starter.write_job(output, model, data, partial(_count_rows, _server_if_any("Reading the data")))
    report({"file": str(output), "stages": job.kinds, "ready": job.ready}, job.summary(output), as_json)


@commands.command()
def plan(
    file: JobFile,
    memory: Annotated[
        int | None, typer.Option(parser=parse_size, metavar="SIZE", help="Answer for a GPU of this size, such as 8GiB.")
    ] = None,
    models: Models = None,
    quick: Annotated[bool, typer.Option("--quick", help="Do not tokenise data that has not been measured.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether a job fits, and what it will take. Queues nothing."""
    forecast = _forecast(file, memory, models or [], measure=not quick)
    if as_json:
        print_json(forecast)
    else:
        show_forecast(forecast, Screen())
    raise typer.Exit(0 if forecast["fits"] else 1)


@commands.command()
def submit(
    file: JobFile,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the job until it ends.")] = False,
    trial: Annotated[bool, typer.Option("--trial", help="Run only a few steps of every stage.")] = False,
    no_reuse: Annotated[bool, typer.Option("--no-reuse", help="Also run stages that an earlier job has run.")] = False,
    priority: Annotated[int, typer.Option(help="Higher goes first. Only admins can go above 0.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Upload a job's files and queue it."""
    client, screen = connect(), Screen(stderr=as_json)
    job = sending.submit_file(client, file, screen, trial=trial, reuse=not no_reuse, priority=priority)
    screen.hint(f"Its page is {client.url}/#/jobs/{job['id']}")
    if watch:
        return _watch(client, job["id"], as_json)
    follow.show_notes(client, job, screen)
    advice = wording.ending(job) if job["status"] in ENDED else f"Follow it with: onecard watch {job['id']}"
    return report(job, advice, as_json)


@commands.command()
def jobs(
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="How many to show.")] = 30, as_json: AsJson = False
) -> None:
    """List everyone's jobs, newest first."""
    found = list(connect().jobs(limit))
    if as_json:
        return print_json(found)
    rows = ((job["id"], wording.job_name(job), job["owner"], job["status"], wording.job_progress(job)) for job in found)
    return Screen().table(("ID", "NAME", "OWNER", "STATUS", "PROGRESS"), rows)


@commands.command()
def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job and its stages."""
    job = connect().job(job_id)
    lines = [f"{job['id']} ({wording.job_name(job, job['model'])}, by {job['owner']}): {wording.job_state(job)}"]
    lines += [f"  {stage['name']:<13} {wording.stage_progress(stage)}" for stage in job["stages"]]
    if job["queue_position"]:
        lines.append(f"It has {wording.job_progress(job)}.")
    if job["status"] in ENDED:
        lines.append(wording.ending(job))
    report(job, "\n".join(lines), as_json)


@commands.command()
def watch(job_id: JobId, as_json: AsJson = False) -> None:
    """Follow a job until it ends."""
    _watch(connect(), job_id, as_json)


@commands.command()
def cancel(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB]...", help="Jobs' ids.", autocompletion=job_ids)
    ] = None,
    all_own: Annotated[bool, typer.Option("--all", help="All of your own that have not ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop jobs at once."""
    if all_own == bool(ids):
        raise typer.BadParameter("Name some jobs, or give --all.")
    if ids and len(ids) == 1:
        return _steer(ids[0], "cancel", as_json)
    cancelled = connect().cancel(ids) if ids else connect().cancel_all()
    return report({"cancelled": cancelled}, f"Cancelled {', '.join(cancelled) or 'nothing'}", as_json)


@commands.command()
def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Stop a job at the end of its step, with a checkpoint."""
    _steer(job_id, "pause", as_json)


@commands.command()
def resume(job_id: JobId, as_json: AsJson = False) -> None:
    """Queue a paused, failed or cancelled job again."""
    _steer(job_id, "resume", as_json)


@commands.command()
def finish(job_id: JobId, as_json: AsJson = False) -> None:
    """End a training stage early. The job goes on with what it has learnt."""
    job = connect().steer(job_id, "finish")
    report(job, f"{job['id']} ends its training stage early, and is {wording.job_state(job)}", as_json)


def _server_if_any(doing: str) -> "Client | None":
    try:
        return connect()
    except NoServer:
        Screen(stderr=True).hint(f"{doing} here, as no server was found. `onecard login URL` names one.")
        return None


def _count_rows(client: "Client | None", source: Source | HubSplit | str) -> Mapping[str, int]:
    if not client:
        with server_extra():
            from onecard.client.launch.plan import count_here

            return count_here(source)
    if isinstance(source, str):
        return client.dataset(source)["rows_by_kind"]
    return sending.send_and_describe(client, source, Screen(stderr=True))["rows_by_kind"]


def _forecast(file: Path, memory: int | None, models: list[Path], *, measure: bool) -> Forecast:
    if not (client := _server_if_any("Planning")):
        with server_extra():
            from onecard.client.launch.plan import plan_here

            return plan_here(file, memory=memory, models=models, measure=measure)
    if models:
        advice = "It finds models under the --models of `onecard serve`."
        Screen(stderr=True).say(f"--models is not used, since {client.url} plans this job. {advice}", "yellow")
    return sending.plan_file(client, file, memory, measure=measure)


def _watch(client: "Client", job_id: str, as_json: bool) -> None:
    with follow.following(client, job_id):
        job = follow.watch(client, job_id, Screen(stderr=as_json))
    report(job, wording.ending(job), as_json)
    raise typer.Exit(0 if job["status"] == "succeeded" else 1)


def _steer(job_id: str, action: Literal["pause", "resume", "cancel"], as_json: bool) -> None:
    job = connect().steer(job_id, action)
    report(job, f"{job['id']} is {wording.job_state(job)}", as_json)
