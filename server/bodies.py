"""JSON bodies, read whatever their Content-Type, since `curl -d` calls everything a form."""

import json
from collections import Counter
from typing import Annotated

from fastapi import Depends, Request
from pydantic_core import from_json

from onecard.pipeline.errors import JobError


def described_as(schema: object) -> dict[str, object]:
    """For a route's `openapi_extra`, as FastAPI does not see this body."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _json_in_body(request: Request) -> object:
    body = await request.body()
    try:
        from_json(body)  # Unlike `json`, it refuses lone surrogates and deep nesting.
        return json.loads(body, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise JobError(f"The body is not JSON: {error}. To send a job in YAML, use `onecard submit`.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise JobError(f"The body has the key {repeated[0][:100]!r} twice in one object. Keep one.")
    return dict(pairs)


JsonBody = Annotated[object, Depends(_json_in_body)]
