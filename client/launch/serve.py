"""`onecard serve`."""

from collections.abc import Sequence
from pathlib import Path

from onecard.client.launch import absolute
from onecard.server.supervisor import ServeOptions, Supervisor
from onecard.store.card import Limits


def serve_here(
    home: Path, *, host: str, port: int, memory: int | None, headroom: int | None, models: Sequence[Path]
) -> None:
    limits = Limits(memory=memory, headroom=headroom)
    Supervisor(ServeOptions(home=home.resolve(), host=host, port=port, limits=limits, models=absolute(models))).run()
