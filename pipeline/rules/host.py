"""The process that reward functions run in: `python -m onecard.pipeline.rules.host CONNECTION LIFELINE`."""

import fcntl
import os
import select
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from pydantic import ValidationError

from onecard.pipeline.errors import JobError
from onecard.pipeline.rules.calling import Attempt, BadScore, Caller, TrainerState
from onecard.pipeline.rules.process import Failure
from onecard.pipeline.rules.sources import Offer, Source, describe


class Host:
    """What a `RuleProcess` can be asked."""

    def describe(self, source: Source) -> list[Offer]:
        return describe(source)

    def load(self, source: Source, name: str, args: Mapping[str, object]) -> list[str]:
        self._caller = Caller(source.open()[name], args)
        return self._caller.needed_columns

    def score(self, attempts: Sequence[Attempt], state: TrainerState) -> list[float]:
        return self._caller(attempts, state)


def _serve(connection: Connection) -> None:
    host = Host()
    while True:
        method, arguments = connection.recv()
        try:
            answer = getattr(host, method)(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (The parent reports it.)
            answer = _failure(error)
        connection.send(answer)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, JobError):
        return Failure(str(error), error.row if isinstance(error, BadScore) else None)
    if isinstance(error, ValidationError):
        return Failure(" ".join(f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}." for each in error.errors()))
    traceback.print_exception(error)
    return Failure(f"It raised {type(error).__name__}: {str(error)[:500].rstrip('.')}.")


def _die_with_parent(lifeline: int) -> None:
    """The kernel sends SIGIO when the pipe closes. A watching thread would never run beside a stuck regex."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        sys.exit()


if __name__ == "__main__":
    channel, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(channel, False)
    _die_with_parent(lifeline)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(channel))
