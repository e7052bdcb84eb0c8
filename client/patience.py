"""Waiting for a server that has gone, as in a restart or a break in the network."""

import time
from collections.abc import Callable
from typing import TypeVar

from onecard.client.errors import Refused, Unreachable

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 30 * 60
BUSY = (429, 503)

Answer = TypeVar("Answer")
Tell = Callable[[str], object]


def silently(*_: object) -> None:
    pass


def patiently(ask: Callable[[], Answer], tell: Tell = silently) -> Answer:
    """Asks until the server answers, so it is only for requests that are safe to repeat."""
    lost_at = None
    while True:
        try:
            answer = ask()
        except (Unreachable, Refused) as error:
            if isinstance(error, Refused) and error.status not in BUSY:
                raise
            if lost_at is None:
                lost_at = time.monotonic()
                tell(f"The server does not answer. Trying again, for up to {PATIENCE_SECONDS // 60} minutes.")
            if time.monotonic() - lost_at >= PATIENCE_SECONDS:
                raise
            time.sleep(POLL_SECONDS)
        else:
            if lost_at is not None:
                tell("The server is back.")
            return answer
