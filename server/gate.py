"""Checks the token and the body's size before any route runs.

This is middleware because FastAPI reads a whole body before it runs a route's dependencies.
"""

from dataclasses import dataclass

from fastapi import HTTPException, Request
from fastapi.security.utils import get_authorization_scheme_param
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onecard.server.problems import problem
from onecard.store.tables import UserRow
from onecard.store.users import Users

MIB = 2**20
BODY_LIMIT = 1 * MIB
UPLOAD_LIMIT = 1024 * MIB
OPEN_PATHS = {"/healthz"}


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    users: Users

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self.app(scope, receive, send)
        request = Request(scope)
        limit = UPLOAD_LIMIT if scope["path"] == "/v1/datasets" else BODY_LIMIT
        try:
            request.state.user = await self._sign_in(request)
            _check_size(int(request.headers.get("content-length", 0)), limit)
        except HTTPException as error:
            return await problem(error.status_code, error.detail, error.headers)(scope, receive, send)
        return await self.app(scope, _limited(receive, limit), send)

    async def _sign_in(self, request: Request) -> UserRow:
        scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
        if scheme.lower() != "bearer" or not token:
            cause = "Send a token, as 'Authorization: Bearer TOKEN'."
        elif user := await run_in_threadpool(self.users.with_token, token):
            return user
        else:
            cause = "This server does not know that token."
        raise HTTPException(
            401, f"{cause} An admin makes one with `onecard users NAME`.", {"WWW-Authenticate": "Bearer"}
        )


def _limited(receive: Receive, limit: int) -> Receive:
    """A chunked body does not say its size beforehand."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        _check_size(received, limit)
        return message

    return counting


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(
            413, f"This route takes at most {limit // MIB:,} MiB. Send less; a stage can read many files."
        )
