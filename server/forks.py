"""A new process for each run of a program, without the seconds that its imports take.

A parent, `python -m onecard.server.forks MODULE...`, imports the modules once, and then only forks. It reads nothing
of any run's, so no run can leave a trace for the next. Each fork calls the first module's `main`.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import IO

from onecard.pipeline.imports import lasting_imports

PATH_BYTES = 4096


class Fork:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self.pid: int | None = None
        """None until it has begun."""

    def wait(self, seconds: float) -> int | None:
        """Its exit status, as `Popen` gives it, if it ends in that time."""
        try:
            if self.pid is None and self._channel.poll(seconds):
                self.pid = self._channel.recv()
            elif self.pid and self._channel.poll(seconds):
                return int(self._channel.recv())
        except EOFError:  # The parent has died.
            return 1
        return None


class Forks:
    """A run starts the parent if there is none. It ends with this process."""

    def __init__(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command, self._environment = [sys.executable, "-P", "-m", __name__, *modules], environment
        self._parent: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._rests, self._asked = 0, False

    @contextmanager
    def run(self, folder: str, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> Iterator[Fork]:
        """Leaving the block kills it."""
        ours, theirs = multiprocessing.Pipe()
        with ours:
            with theirs, self._lock:
                self._have_parent()
                descriptors = [file.fileno() for file in (theirs, stdin, stdout, stderr)]
                socket.send_fds(self._requests, [os.fsencode(folder)], descriptors)
                self._asked = True
            yield Fork(ours)

    def wake(self) -> None:
        """Has the imports done before a run needs them."""
        with self._lock:
            self._have_parent()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Without the parent's memory, unless a run needs it, until the last such block ends."""
        with self._lock:
            self._rests += 1
            if parent := self._parent:
                self._requests.close()  # It forks what it was asked for, and then ends.
                if not self._asked:
                    parent.kill()  # Or it would finish its imports first.
                threading.Thread(target=parent.wait, daemon=True).start()
            self._parent = None
        try:
            yield
        finally:
            with self._lock:
                self._rests -= 1
                if not self._rests:
                    self._have_parent()

    def _have_parent(self) -> None:
        if self._parent and self._parent.poll() is None:
            return
        self._asked = False
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._parent = subprocess.Popen(
                self._command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, cwd="/", env=self._environment
            )


def _attend(main: Callable[[], object], channel: Connection) -> None:
    """Between the parent and the run: tells its pid and its status, and kills it once nobody listens."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def run() -> None:
        channel.close()
        sys.stdin = os.fdopen(0)  # multiprocessing has put /dev/null in its place.
        main()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        channel.send(process.pid)
        wait([process.sentinel, channel])
    finally:
        process.kill()
        process.join()
    channel.send(process.exitcode)


def _serve(modules: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C to `onecard plan` comes here too.
    with lasting_imports():
        first, *_ = map(import_module, modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    requests = socket.socket(fileno=os.dup(0))
    while (request := socket.recv_fds(requests, PATH_BYTES, 4))[1]:
        folder, (channel, *standard), *_ = request
        if not os.fork():
            try:
                requests.close()
                os.chdir(folder)
                for number, descriptor in enumerate(standard):
                    os.dup2(descriptor, number)
                _attend(first.main, Connection(channel))
            finally:
                os._exit(0)
        for descriptor in (channel, *standard):
            os.close(descriptor)


if __name__ == "__main__":
    _serve(sys.argv[1:])
