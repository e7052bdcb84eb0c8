"""The API's process, which `onecard serve` starts on a socket that is already listening."""

import argparse
import resource
import socket
import tempfile
import threading
from pathlib import Path

import uvicorn

from onecard.server.app import create_app
from onecard.server.checks import get_ready_for_jobs
from onecard.server.context import Service
from onecard.server.courier import deliver_forever
from onecard.store.home import Home
from onecard.store.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--socket", type=int, required=True)
    parser.add_argument("--models", type=Path, action="append", default=[])
    arguments = parser.parse_args()

    home = Home(arguments.home)
    home.clear_drafts()
    home.create()
    # Each stalled client holds a file descriptor, and the usual limit of 1,024 is soon reached.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Uploads are spooled to the temporary folder, and the system's is often in memory.
    tempfile.tempdir = str(home.incoming)

    get_ready_for_jobs()
    store = Store(home)
    app = create_app(Service(store, arguments.models))
    threading.Thread(target=deliver_forever, args=[store], daemon=True).start()
    # Without a time limit, one open event stream would keep the server from stopping.
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=arguments.socket)])
