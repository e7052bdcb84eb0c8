"""`onecard serve`: prepares the home, then keeps the API and the worker running as two processes."""

import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from onecard.pipeline.errors import JobError
from onecard.pipeline.protocol import STOP_SECONDS
from onecard.server.child import Child, say
from onecard.store.card import LOCAL, CardReading, read_readings
from onecard.store.drafts import write_whole
from onecard.store.errors import Unavailable
from onecard.store.home import Home
from onecard.store.store import Store

POLL_SECONDS = 0.1
LOCK_SECONDS = 1
"""Clients take the lock for an instant, to see whether a server holds it."""
SILENT_CLIENT_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    home: Path
    host: str
    port: int
    models: Sequence[Path]
    slice_minutes: float
    worker: Mapping[str, str | float | None]
    """Options that only the worker reads, by name."""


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
            self._home.url.unlink(missing_ok=True)
            self._prepare_home()
            # The socket is ours, so that requests wait, and do not fail, while the API restarts.
            listener = stack.enter_context(self._listen())
            worker = self._start_worker()
            stack.callback(self._stop, worker)
            while not self._home.card.exists():
                if worker.gave_up or self._signals:
                    raise JobError("The worker did not start.")
                worker.revive()
                time.sleep(POLL_SECONDS)
            api = self._start_api(listener)
            stack.callback(self._stop, api)
            stack.callback(self._home.url.unlink, missing_ok=True)
            self._announce(_url(listener), read_readings(self._home))
            while not self._signals:
                api.revive()
                worker.revive()
                time.sleep(POLL_SECONDS)
            worker.stop()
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

    def _prepare_home(self) -> None:
        """The worker of a `serve` that was killed may still be at work, and must not meet a migration."""
        lock = FileLock(self._home.lock("worker"))
        if not _acquire(lock):
            say("Waiting for the last server's worker to save a checkpoint.")
            self._wait(lambda: self._signals > 0 or _acquire(lock))
        if not lock.is_locked:
            raise JobError("Stopped before the server had started.")
        try:
            self._home.card.unlink(missing_ok=True)
            Store.prepare(self._home).queue.set_slice(60 * self._options.slice_minutes)
        except Unavailable as error:
            raise JobError(str(error)) from None
        finally:
            lock.release()

    def _listen(self) -> socket.socket:
        host, port = self._options.host, self._options.port
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise JobError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None
        # Connections inherit these: the kernel drops a client that has left the network, or has stopped reading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENT_CLIENT_SECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_CLIENT_SECONDS)
        return listener

    def _start_worker(self) -> Child:
        given = {name.replace("_", "-"): value for name, value in self._options.worker.items() if value is not None}
        return Child("onecard.worker", [str(self._home.path), *(f"--{name}={value}" for name, value in given.items())])

    def _start_api(self, listener: socket.socket) -> Child:
        models = [f"--models={folder}" for folder in self._options.models]
        arguments = [str(self._home.path), f"--socket={listener.fileno()}", *models]
        return Child("onecard.server", arguments, inherits=[listener.fileno()])

    def _announce(self, url: str, cards: list[CardReading]) -> None:
        for card in cards:
            say(_in_words(card))
        say(f"The admin's token is in {self._home.admin_token}")
        say(f"Serving at {url}")
        write_whole(self._home.url, url.encode())

    def _stop(self, child: Child) -> None:
        child.stop()
        deadline = time.monotonic() + STOP_SECONDS + 10  # The worker keeps to it, unless it is stuck.
        self._wait(lambda: not child.alive or self._signals > 1 or time.monotonic() > deadline)
        child.kill()

    def _wait(self, until: Callable[[], bool]) -> None:
        while not until():
            time.sleep(POLL_SECONDS)


def _in_words(card: CardReading) -> str:
    headroom = f" and {card.headroom_bytes / 2**30:.1f} GiB of headroom" if card.headroom_bytes else ""
    size = f"with a budget of {card.budget_bytes / 2**30:.1f} GiB{headroom}"
    if card.id != LOCAL:
        return f"{card.id} is lost. {card.lost}" if card.lost else f"{card.id}: {card.name}, {size}."
    device = card.name if card.device == "cuda" else "No GPU found: jobs run on the CPU"
    lost = f"\nThe card is lost, so jobs wait until it is back. {card.lost}" if card.lost else ""
    return f"{device}, {size}.{lost}"


def _acquire(lock: BaseFileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=0)
    return lock.is_locked


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
