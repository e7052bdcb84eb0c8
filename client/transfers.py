"""An upload or a download as it advances: a bar on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from onecard.client.progress import LINE_SECONDS
from onecard.client.screen import Screen, inert

Moved = Callable[[int, int], object]
"""Is told the bytes so far, and the bytes in all."""


@contextmanager
def transfer(screen: Screen, label: str, *, then: str = "") -> Iterator[Moved]:
    """`then` says what is being waited for once every byte has gone."""
    if not screen.console.is_interactive:
        yield _lines(screen, label)
        return
    from rich import progress  # Few commands need it, and --help must be quick.

    text = inert(label)
    figures = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    columns = progress.RenderableColumn(text), progress.BarColumn(bar_width=16), *figures
    with progress.Progress(*columns, console=screen.console, transient=True) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if then and done == total:
                text.plain = inert(then).plain

        yield show


def _lines(screen: Screen, label: str) -> Moved:
    shown_at = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= LINE_SECONDS:
            screen.say(f"{label}: {decimal(done)} of {decimal(total)}")
            shown_at = time.monotonic()

    return show
