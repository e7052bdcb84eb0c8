"""What the client raises. Each message names the cause and the remedy."""


class ClientError(Exception):
    pass


class NoServer(ClientError):
    """Nothing names a server."""


class Unreachable(ClientError):
    """The server did not answer."""


class Refused(ClientError):
    """The server answered with a problem."""

    def __init__(self, detail: str, status: int) -> None:
        super().__init__(detail, status)
        self.detail, self.status = detail, status

    def __str__(self) -> str:
        return self.detail
