"""Checks the sender, the body's size and the caller's load before any route runs.

This is middleware because FastAPI reads a whole body before it runs a route's dependencies.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onecard.pipeline.memory.footprint import MIB
from onecard.server.checks import without_torch
from onecard.server.dashboard import is_dashboard
from onecard.server.problems import problem_of
from onecard.server.sign_in import refusal_of, sender_of
from onecard.store.errors import Conflict, Unavailable
from onecard.store.store import Store
from onecard.store.tables import UserRow

BODY_LIMIT = 1 * MIB
UPLOAD_LIMIT = 1024 * MIB
LARGE_UPLOAD = 100 * MIB
OPEN_REQUESTS = 500
OPEN_BYTES = 4 * UPLOAD_LIMIT
"""These two are for each person. An upload is on the disk long before it counts toward a quota."""
OPEN_PATHS = {"/healthz"}


@dataclass(eq=False)
class _Body:
    """Counts it as it comes, since a chunked one does not say its size beforehand."""

    receive: Receive
    limit: int
    stated_size: int
    sign_in: Callable[[], Awaitable[object]]
    open_bodies: set["_Body"]
    """Of the same person."""
    size: int = 0

    async def __call__(self) -> Message:
        message = await self.receive()
        if part := message.get("body"):
            self.size += len(part)
            _check_size(self.size, self.limit)
            if self.size > BODY_LIMIT and sum(body.size for body in self.open_bodies) > OPEN_BYTES:
                raise HTTPException(
                    429, f"You have over {OPEN_BYTES // MIB:,} MiB of uploads open. Send fewer at once."
                )
        if self.size and not message.get("more_body"):
            await self.sign_in()  # A body can be held back for days, until its token has been revoked.
        return message


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    store: Store
    _open: defaultdict[str, set[_Body]] = field(default_factory=lambda: defaultdict(set))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS or is_dashboard(scope["path"]):
            return await self.app(scope, receive, send)
        try:
            body = await self._admit(Request(scope, receive))
        except (HTTPException, Conflict, Unavailable) as error:
            return await problem_of(error)(scope, receive, send)
        body.open_bodies.add(body)
        try:
            with without_torch() if body.stated_size > LARGE_UPLOAD else nullcontext():
                return await self.app(scope, body, send)
        finally:
            body.open_bodies.remove(body)

    async def _admit(self, request: Request) -> _Body:
        request.state.user = user = await self._sign_in(request)
        uploads = (request.method, request.scope["path"]) == ("POST", "/v1/datasets")
        limit, size = UPLOAD_LIMIT if uploads else BODY_LIMIT, int(request.headers.get("content-length", 0))
        _check_size(size, limit)
        if size > BODY_LIMIT:
            await run_in_threadpool(self.store.quotas.require_room, user.name, more_bytes=size)
        if len(self._open[user.name]) >= OPEN_REQUESTS:
            raise HTTPException(429, f"You have {OPEN_REQUESTS} requests open. Close some, or wait for their answers.")
        return _Body(request.receive, limit, size, partial(self._sign_in, request), self._open[user.name])

    async def _sign_in(self, request: Request) -> UserRow:
        if user := await run_in_threadpool(sender_of, request, self.store.users):
            return user
        raise refusal_of(request)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(
            413, f"This route takes at most {limit // MIB:,} MiB. Send less; a stage can read many files."
        )
