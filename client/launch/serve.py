"""`onecard serve`."""

from collections.abc import Sequence
from pathlib import Path

from onecard.client.launch import absolute
from onecard.server.supervisor import ServeOptions, Supervisor


def serve_here(
    home: Path, *, host: str, port: int, models: Sequence[Path], slice_minutes: float, **worker: str | float | None
) -> None:
    Supervisor(
        ServeOptions(
            home=home.resolve(),
            host=host,
            port=port,
            models=absolute(models),
            slice_minutes=slice_minutes,
            worker=worker,
        )
    ).run()
