"""A network between a client and a server, which can break."""

import math
import select
import socket
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import urlsplit


class Relay(ThreadingTCPServer):
    daemon_threads = True
    down = False
    cut_after = math.inf
    """Bytes from the server, on each connection."""
    carried = 0

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.url = urlsplit(target), f"http://127.0.0.1:{self.server_address[1]}"


class _Connection(BaseRequestHandler):
    def handle(self):
        relay, answered = self.server, 0
        with socket.create_connection((relay.target.hostname, relay.target.port)) as far, suppress(ConnectionError):
            while answered < relay.cut_after:
                source = select.select([self.request, far], [], [])[0][0]
                if relay.down or not (data := source.recv(4096)):
                    return
                (self.request if source is far else far).sendall(data)
                answered += len(data) * (source is far)
                relay.carried += len(data) * (source is far)


@contextmanager
def relay_to(url):
    with Relay(url) as relay:
        Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        yield relay
        relay.shutdown()
