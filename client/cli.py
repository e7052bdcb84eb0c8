"""The `onecard` command."""

import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from onecard.client import access_commands, job_commands, machine_commands, result_commands, turn_commands
from onecard.client.errors import ClientError, NoServer, Unreachable
from onecard.client.screen import Screen

SECTIONS = {
    "Jobs": job_commands,
    "Results": result_commands,
    "The queue": turn_commands,
    "People": access_commands,
    "On this machine": machine_commands,
}
FAILED, OUT_OF_REACH = 1, 3


class _InSections(TyperGroup):
    """Typer has sections only in its rich help, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, module in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(width), command.get_short_help_str(limit=200))
                        for name, command in self.commands.items()
                        if command.callback.__module__ == module.__name__
                    ]
                )


app = typer.Typer(cls=_InSections, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for section in SECTIONS.values():
    app.add_typer(section.commands)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"onecard {version('onecard')}")
        raise typer.Exit


@app.callback()
def onecard(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Fine-tune, reward model, PPO and merge, on one shared GPU."""


def main() -> None:
    # A command is mostly imports, which make no garbage, yet the collector would walk them again and again.
    gc.set_threshold(100_000)
    try:
        app(prog_name="onecard")
    except (ClientError, OSError) as error:
        Screen(stderr=True).say(str(error), "red")
        sys.exit(OUT_OF_REACH if isinstance(error, NoServer | Unreachable) else FAILED)
    finally:
        gc.freeze()  # And once more at exit.
