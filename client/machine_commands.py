"""The commands that work on this machine, and not through a server."""

from pathlib import Path
from typing import Annotated

import typer

from onecard.client import wording
from onecard.client.credentials import default_home
from onecard.client.launch import server_extra
from onecard.client.options import (
    AsJson,
    Headroom,
    HomeFolder,
    JobFile,
    Memory,
    Models,
    parse_headroom,
)
from onecard.client.output import print_json, report
from onecard.client.screen import Screen

LEVEL_STYLES = {"ok": "", "warning": "yellow", "problem": "red"}

commands = typer.Typer()


@commands.command()
def serve(
    home: HomeFolder = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    memory: Memory = None,
    headroom: Headroom = None,
    models: Models = None,
    disk_floor: Annotated[
        int,
        typer.Option(parser=parse_headroom, metavar="SIZE", help="A job starts only if it will leave this much disk."),
    ] = "2GiB",  # type: ignore[assignment]
    stall_minutes: Annotated[
        float, typer.Option(min=0.1, help="Fail a stage that shows no progress for this long.")
    ] = 60,
    slice_minutes: Annotated[
        float, typer.Option(min=0.01, max=10**6, help="A job gives way after this long, if it is another's turn.")
    ] = 15,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run stages on the Ray cluster whose dashboard is here.")
    ] = None,
) -> None:
    """Start the API and the worker."""
    with server_extra():
        from onecard.client.launch.serve import serve_here

        serve_here(
            home or default_home(),
            host=host,
            port=port,
            memory=memory,
            headroom=headroom,
            models=models or [],
            disk_floor=disk_floor,
            stall_minutes=stall_minutes,
            slice_minutes=slice_minutes,
            ray=ray,
        )


@commands.command()
def backup(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
    home: HomeFolder = None,
    as_json: AsJson = False,
) -> None:
    """Copy this machine's home, even while its server runs."""
    with server_extra():
        from onecard.client.launch.backup import back_up_here

        back_up_here(home or default_home(), target)
    report(
        {"folder": str(target)}, f"The backup is {target}. It holds everyone's data, and the admin's token.", as_json
    )


@commands.command()
def doctor(home: HomeFolder = None, as_json: AsJson = False) -> None:
    """Check that this machine can train, and say what to do if not."""
    findings = []
    with server_extra():
        from onecard.client.launch.doctor import examine_here

        for finding in examine_here(home or default_home()):
            findings.append(finding)
            if not as_json:
                Screen().say(wording.finding_lines(finding), LEVEL_STYLES[finding["level"]])
    if as_json:
        print_json(findings)
    raise typer.Exit(int(any(finding["level"] == "problem" for finding in findings)))


@commands.command()
def run(
    file: JobFile,
    output: Annotated[Path | None, typer.Option(help="A new or empty folder. Default: FILE-output.")] = None,
    memory: Memory = None,
    headroom: Headroom = None,
    models: Models = None,
    as_json: AsJson = False,
) -> None:
    """Run a job here and now, with no server."""
    screen, output = Screen(stderr=as_json), output or Path(f"{file.stem}-output")
    with server_extra():
        from onecard.client.launch.run import run_here

        result = run_here(file, output, screen, memory=memory, headroom=headroom, models=models or [])
    report({"result": str(result)}, f"The result is {result}", as_json)


@commands.command()
def demo() -> None:
    """Take a small model through the pipeline, and show its replies."""
    from onecard.client.demo import run_demo

    run_demo(Screen())
