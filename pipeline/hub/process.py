"""The parent's end of `python -m onecard.pipeline.hub`."""

import subprocess
import sys
import threading
from contextlib import closing, suppress
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from onecard.pipeline.checks import Refusal
from onecard.pipeline.environment import hub_environment, offline_environment
from onecard.pipeline.errors import JobError
from onecard.pipeline.hub.messages import Request, Response

Expected = TypeVar("Expected")
_RESPONSE: TypeAdapter[Response] = TypeAdapter(Response)


class HubProcess:
    """Serves one request. Its stdin stays open as a lifeline, so it cannot outlive this process."""

    def __init__(self, request: Request) -> None:
        self.said: Response | None = None
        """The last thing."""
        self.complaint = ""
        """The last line that was no reply: after a crash, its cause."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "onecard.pipeline.hub"],
            env=hub_environment() if request.has_token else offline_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the parent.
        )
        self._conversation = threading.Thread(target=self._converse, args=[request], daemon=True)
        self._conversation.start()

    def ended(self, seconds: float = 0) -> bool:
        """Whether it has said all, or does so within this time."""
        self._conversation.join(seconds)
        return not self._conversation.is_alive()

    def close(self) -> None:
        self._process.kill()
        self._conversation.join()
        self._process.communicate()

    def _converse(self, request: Request) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{request.model_dump_json()}\n".encode())
            self._process.stdin.flush()
        for line in self._process.stdout:
            try:
                self.said = _RESPONSE.validate_json(line)
            except ValidationError:
                self.complaint = line.decode(errors="replace").strip()[:400] or self.complaint


def ask(request: Request, expected: type[Expected], *, doing: str, seconds: float) -> Expected:
    """Raises JobError. `doing` begins a sentence."""
    with closing(HubProcess(request)) as process:
        if not process.ended(seconds):
            raise JobError(f"{doing} took over {seconds:g} s. Try again later.")
    if isinstance(process.said, Refusal):
        raise JobError(process.said.message)
    if not isinstance(process.said, expected):
        raise JobError(f"{doing} failed. {process.complaint}")
    return process.said
