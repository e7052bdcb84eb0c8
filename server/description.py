"""Completes the OpenAPI document with what FastAPI cannot see: the gate, the problems, and bodies that we parse."""

import json
from typing import Any, get_args

from onecard.pipeline.spec import Reading, Stage
from onecard.server.gate import OPEN_PATHS
from onecard.server.problems import MEDIA_TYPE, Problem

SCHEMAS = "#/components/schemas/"
GIVEN = "Given"
"""Begins the name of a part of a request, which may differ from the same part of an answer."""


def complete(document: dict[str, Any]) -> None:
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Problem"] = Problem.model_json_schema()
    refusal = {"description": "A problem", "content": {MEDIA_TYPE: {"schema": {"$ref": f"{SCHEMAS}Problem"}}}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": refusal, "5XX": refusal}
            if path in OPEN_PATHS:
                operation["security"] = []
            for body in operation.get("requestBody", {}).get("content", {}).values():
                body["schema"] = json.loads(json.dumps(body["schema"]).replace("#/$defs/", SCHEMAS + GIVEN))
                schemas |= {GIVEN + name: part for name, part in body["schema"].pop("$defs", {}).items()}
    for stage in get_args(get_args(Stage)[0]):
        if issubclass(stage, Reading):
            schemas[GIVEN + stage.__name__]["x-data-kind"] = stage.data_kind  # A form offers only such datasets.
