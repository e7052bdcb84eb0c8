"""`onecard serve`: prepares the home, then keeps the API and the worker running as two processes."""

import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from onecard.pipeline.errors import JobError
from onecard.server.child import Child
from onecard.store.card import CardReading, Limits, read_reading
from onecard.store.drafts import write_whole
from onecard.store.home import Home
from onecard.store.store import Store

POLL_SECONDS = 0.1
LOCK_SECONDS = 1
"""Clients take the lock for an instant, to see whether a server holds it."""
CHECKPOINT_SECONDS = 120
"""How long a running stage gets to reach the end of its step when the server stops."""


def say(text: str) -> None:
    with suppress(OSError):  # The terminal may have hung up.
        print(text, flush=True)


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    home: Path
    host: str
    port: int
    limits: Limits
    models: Sequence[Path]


class Supervisor:
    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._home = Home(options.home)
        self._lock = FileLock(self._home.lock("serve"))
        self._signals = 0

    def run(self) -> None:
        """Serve until a signal comes. A second signal ends the wait for a checkpoint."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._count_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(signal.SIGHUP, self._hang_up)
        with ExitStack() as stack:
            stack.enter_context(self._claim_home())
            for stale in (self._home.url, self._home.card):
                stale.unlink(missing_ok=True)
            Store.prepare(self._home)
            # The socket is ours, so that requests wait, and do not fail, while the API restarts.
            listener = stack.enter_context(self._listen())
            worker = self._start_worker()
            stack.callback(self._stop, worker)
            self._wait(lambda: self._home.card.exists() or not worker.alive or self._signals > 0)
            if not self._home.card.exists():
                raise JobError("The worker did not start.")
            api = self._start_api(listener)
            stack.callback(self._stop, api)
            stack.callback(self._home.url.unlink, missing_ok=True)
            self._announce(_url(listener), read_reading(self._home))
            while not self._signals:
                api.revive()
                worker.revive()
                time.sleep(POLL_SECONDS)
            say("Stopping. A running job saves a checkpoint first; Ctrl-C again stops it at once.")

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _hang_up(self, *_: object) -> None:
        """A closing terminal can send two, and the second must not cost the checkpoint."""
        self._signals = max(self._signals, 1)

    def _claim_home(self) -> AbstractContextManager[object]:
        self._home.create()
        try:
            return self._lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise JobError(f"Another `onecard serve` is using {self._home.path}. Stop it, or pass --home.") from None

    def _listen(self) -> socket.socket:
        host, port = self._options.host, self._options.port
        try:
            return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise JobError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None

    def _start_worker(self) -> Child:
        limits = [f"--{name}={size}" for name, size in asdict(self._options.limits).items() if size is not None]
        return Child("onecard.worker", [str(self._home.path), *limits])

    def _start_api(self, listener: socket.socket) -> Child:
        models = [f"--models={folder}" for folder in self._options.models]
        arguments = [str(self._home.path), f"--socket={listener.fileno()}", *models]
        return Child("onecard.server", arguments, inherits=[listener.fileno()])

    def _announce(self, url: str, card: CardReading) -> None:
        device = card.name if card.device == "cuda" else "No GPU found: jobs run on the CPU"
        headroom = f" and {card.headroom_bytes / 2**30:.1f} GiB of headroom" if card.headroom_bytes else ""
        say(f"{device}, with a budget of {card.budget_bytes / 2**30:.1f} GiB{headroom}.")
        say(f"The admin's token is in {self._home.admin_token}")
        say(f"Serving at {url}")
        write_whole(self._home.url, url.encode())

    def _stop(self, child: Child) -> None:
        child.stop()
        deadline = time.monotonic() + CHECKPOINT_SECONDS
        self._wait(lambda: not child.alive or self._signals > 1 or time.monotonic() > deadline)
        child.kill()

    def _wait(self, until: Callable[[], bool]) -> None:
        while not until():
            time.sleep(POLL_SECONDS)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
