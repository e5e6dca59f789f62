"""Plainer descriptions of tools, for a template that fails on those that a client sent."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

ToolSpec = Mapping[str, Any]

_SIMPLE_TYPES = ("string", "integer", "number", "boolean")


def ever_plainer(tools: Sequence[ToolSpec]) -> Iterator[Sequence[ToolSpec]]:
    yield tools
    if tools:
        yield [_with_all_fields(tool) for tool in tools]
        yield [_with_simple_types(_with_all_fields(tool)) for tool in tools]


def _with_all_fields(tool: ToolSpec) -> ToolSpec:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    description = function.get("description") or ""
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": description,
            "parameters": parameters,
        },
    }


def _with_simple_types(tool: ToolSpec) -> ToolSpec:
    """The model still sees the whole schema, as text in the descriptions."""
    function = tool["function"]
    others = dict(function["parameters"])
    given = others.pop("properties") if isinstance(others["properties"], dict) else {}
    required = others.pop("required") if isinstance(others.get("required"), list) else []
    properties = {}
    for name, schema in given.items():
        kind = schema.get("type") if isinstance(schema, dict) else None
        kind = kind if kind in _SIMPLE_TYPES else "object"
        properties[name] = {"type": kind, "description": f"Schema: {_json(schema)}"}
    description = function["description"]
    if others.keys() - {"type"}:
        description = f"{description} Schema: {_json(others)}".lstrip()
    parameters = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
