"""A job's stages as they advance: bars on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from onecard.client.records import Stage
from onecard.client.screen import Screen, inert
from onecard.client.wording import stage_progress

LINE_SECONDS = 5
STYLES = {"succeeded": "green", "failed": "red", "paused": "yellow", "queued": "dim", "cancelled": "dim"}

Show = Callable[[Sequence[Stage]], None]


@contextmanager
def progress(screen: Screen) -> Iterator[Show]:
    """Gives a function to call with the stages whenever they may have changed."""
    if not screen.console.is_interactive:
        yield _Lines(screen).show
        return
    with Live(console=screen.console) as live:
        yield lambda stages: live.update(_bars(stages))


def _bars(stages: Sequence[Stage]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    for stage in stages:
        bar = ProgressBar(
            total=stage["steps"] or 1,
            completed=stage["step"] or stage["status"] == "succeeded",
            width=16,
            pulse=stage["status"] == "running" and not stage["step"],
        )
        table.add_row(inert(stage["name"], "bold"), bar, inert(stage_progress(stage), STYLES.get(stage["status"], "")))
    return table


class _Lines:
    """A line when a stage's status changes, and one every few seconds while it steps."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._shown: dict[str, tuple[str, int]] = {}
        self._shown_at = 0.0

    def show(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            status, step = self._shown.get(stage["name"], ("queued", stage["step"]))
            due = time.monotonic() - self._shown_at >= LINE_SECONDS
            if stage["status"] != status or (stage["step"] != step and due):
                self._screen.say(f"{stage['name']}  {stage_progress(stage)}")
                self._shown[stage["name"]] = stage["status"], stage["step"]
                self._shown_at = time.monotonic()
