"""What the client raises. Each message names the cause and the remedy."""


class ClientError(Exception):
    pass


class NoServer(ClientError):
    """Nothing names a server."""


class Unreachable(ClientError):
    """The server did not answer."""


class Refused(ClientError):
    """The server answered with a problem."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
