"""Serves the dashboard's files, and tells browsers what a page of this server may do."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from starlette.datastructures import MutableHeaders
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

FILES = Path(__file__).with_name("static")
PREFIX = "/dashboard/"
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With no such types allowed, no text can be assigned as markup.
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_dashboard(path: str) -> bool:
    return path == "/" or path.startswith(PREFIX)


def serve_dashboard(app: FastAPI) -> None:
    app.add_route("/", lambda _: FileResponse(FILES / "index.html"), include_in_schema=False)
    app.mount(PREFIX, StaticFiles(directory=FILES))
    app.add_middleware(_BrowserRules)


@dataclass(frozen=True)
class _BrowserRules:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_rules(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                # The files are checked again at each load, so that an upgrade never mixes old ones with new.
                headers.setdefault("Cache-Control", "no-cache" if is_dashboard(scope["path"]) else "no-store")
            await send(message)

        await self.app(scope, receive, send_with_rules)
