"""The OpenAPI description, made from the routes and the schemas that validate their bodies."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route


def describe_routes(routes: list[Route], schemas: Mapping[str, type[BaseModel]]) -> dict[str, Any]:
    references, definitions = models_json_schema(
        [(schema, "validation") for schema in schemas.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in (route for route in routes if route.include_in_schema):
        operation: dict[str, Any] = {
            "summary": route.endpoint.__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.param_convertors
            ],
            "responses": {
                "200": {"description": "JSON, or server-sent events where `stream` is true."},
                "default": {"description": "An error, in the shape of the route's API."},
            },
        }
        if schema := schemas.get(route.path):
            content = {"application/json": {"schema": references[schema, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        for method in (route.methods or set()) - {"HEAD"}:
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenlift", "version": metadata.version("tokenlift")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }
