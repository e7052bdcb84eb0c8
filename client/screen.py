"""Writing to the terminal. Names, logs and replies come from other people and from models, and are only ever text."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Control characters but tab and newline, the marks that reorder text, and lone surrogates.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
UNWRAPPED = 10_000


def inert(text: str, style: str = "") -> Text:
    """Neither markup nor an escape sequence in this text has any effect."""
    return Text(UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text), style)


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr)
        if not self.console.is_terminal:
            self.console.width = UNWRAPPED

    def say(self, text: str, style: str = "") -> None:
        self.console.print(inert(text, style), soft_wrap=True)

    def hint(self, text: str) -> None:
        self.say(text, "dim")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], *, figures: bool = False) -> None:
        table = Table(*header, box=None, pad_edge=False, collapse_padding=figures)
        table.columns[0].no_wrap = True
        for column in table.columns[1:]:
            column.justify = "right" if figures else "left"
        for row in rows:
            table.add_row(*map(inert, row))
        self.console.print(table)
