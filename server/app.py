"""Puts the API together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from onecard.server.context import Service
from onecard.server.dashboard import serve_dashboard
from onecard.server.description import complete
from onecard.server.gate import Gate
from onecard.server.problems import answer_errors_as_problems
from onecard.server.routes import (
    artifacts,
    checkpoints,
    datasets,
    disk,
    exports,
    history,
    jobs,
    machine,
    metrics,
    models,
    plans,
    queue,
    readers,
    reservations,
    rewards,
    session,
    users,
    webhook,
)

FIELD_BYTES = 64 * 1024


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="onecard",
        version=version("onecard"),
        form_limits={"max_files": 1, "max_fields": 8, "max_part_size": FIELD_BYTES},
        # These pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        # The gate checks tokens; this only says so in the OpenAPI document.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
    )
    app.state.service = service
    service.store.quotas.enforce()
    app.add_middleware(Gate, store=service.store)
    serve_dashboard(app)
    answer_errors_as_problems(app)
    for routes in (
        *(machine, session, users, datasets, models, rewards, plans, jobs, queue, reservations),
        *(history, exports, artifacts, checkpoints, disk, readers, webhook, metrics),
    ):
        app.include_router(routes.router)
    complete(app.openapi())  # FastAPI keeps the document, and serves that one.
    return app
