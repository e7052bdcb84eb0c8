"""The commands that start the rest of onecard on this machine.

That may not be installed, so each module here is imported late, inside `server_extra`.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from onecard.client.errors import ClientError


@contextmanager
def server_extra() -> Iterator[None]:
    """Around code that uses the rest of onecard: its absence, and its refusals, become the client's errors."""
    from onecard.pipeline.errors import JobError

    try:
        yield
    except ModuleNotFoundError as error:
        advice = 'In the checkout, run: pip install ".[server]"'
        raise ClientError(f"This command needs the server's libraries, such as {error.name}. {advice}") from None
    except JobError as error:
        raise ClientError(str(error)) from None


def absolute(folders: Sequence[Path]) -> list[Path]:
    """Without following links, so that a folder keeps the name by which people know it."""
    return [Path(os.path.normpath(folder.absolute())) for folder in folders]
