"""Who sent a request: the holder of a token, or a browser that has signed in.

A browser sends its cookies to every port of a host, and SameSite counts all of them as one site. So the cookie holds
only half of a session's secret. The other half, the key, is in the page's storage, which no other port can read.
Another site cannot act without the key, and nor can a neighbour's server that the browser has shown the cookie.
"""

from fastapi import HTTPException, Request
from fastapi.security.utils import get_authorization_scheme_param

from onecard.store.tables import UserRow
from onecard.store.users import SessionSecret, Users

KEY_HEADER = "Onecard-Key"
KEY_PARAMETER = "key"
"""For a link to a download, which can carry no header."""


def cookie_name(request: Request) -> str:
    """Two servers on one host must not replace each other's."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"onecard-{port}" if port.isascii() and port.isdigit() else "onecard"


def token_of(request: Request) -> str | None:
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    return token if scheme.lower() == "bearer" else None


def session_of(request: Request) -> SessionSecret | None:
    cookie, key = request.cookies.get(cookie_name(request)), request.headers.get(KEY_HEADER)
    if request.method == "GET":
        key = key or request.query_params.get(KEY_PARAMETER)
    return SessionSecret(cookie, key) if cookie and key else None


def sender_of(request: Request, users: Users) -> UserRow | None:
    if token := token_of(request):
        return users.with_token(token)
    session = session_of(request)
    return users.with_session(session) if session else None


def refusal_of(request: Request) -> HTTPException:
    remedy = "An admin makes one with `onecard users NAME` or `onecard rotate NAME`."
    if token_of(request):
        cause = "This server does not know that token, which may have been replaced or revoked."
    elif session_of(request):
        cause = "Your session has ended. Sign in again with a token."
    else:
        cause = "Send a token, as 'Authorization: Bearer TOKEN'."
    return HTTPException(401, f"{cause} {remedy}", {"WWW-Authenticate": "Bearer"})
