"""Refuses what only looks like a constraint, since JSON Schema ignores any key it doesn't know."""

import json
import re
from typing import Any

OF_NAMES = {"properties", "patternProperties", "$defs", "definitions"}
_OF_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_OF_SCHEMAS |= {"allOf", "anyOf", "oneOf"}
_KEYWORDS = OF_NAMES | _OF_SCHEMAS | {"type", "enum", "const", "required", "$ref", "not", "if"}
_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS |= {"minLength", "maxLength", "pattern", "format", "minProperties", "maxProperties"}
_KEYWORDS |= {"minItems", "maxItems", "uniqueItems", "contains", "propertyNames"}
_KEYWORDS |= {"dependentRequired", "unevaluatedProperties"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_OF_DATA = ("default", "example", "x-")  # prefixes of the keys whose values may be anything
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# The words of older drafts and of validation libraries.
_FOREIGN = {"divisibleby": "multipleOf", "extends": "allOf", "disallow": "type", "regex": "pattern"}
_FOREIGN |= {
    "choices": "enum",
    "min": "minimum",
    "max": "maximum",
    "requiredproperties": "required",
}


def _bare(key: str) -> str:
    return re.sub(r"[\s_$-]", "", key).lower()


_MEANT = {**{_bare(keyword): keyword for keyword in _KEYWORDS}, **_FOREIGN}


def check_spelling(schema: dict[str, Any]) -> None:
    """Raises ValueError with the reason."""
    for wrapper in ("schema", "json_schema", "parameters"):
        if isinstance(schema.get(wrapper), dict) and not {"properties", "$ref"} & schema.keys():
            raise ValueError(f"it wraps a schema: give only what is under {wrapper!r}")
    _check_keys(schema, json.dumps(schema))
    unknown = [key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")]
    if unknown and not _KEYWORDS & schema.keys():
        raise _no_constraint(unknown[0])


def _check_keys(schema: Any, whole_text: str) -> None:
    if isinstance(schema, list):
        for item in schema:
            _check_keys(item, whole_text)
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if (meant := _MEANT.get(_bare(key), key)) != key and meant not in schema:
            raise ValueError(f"{key[:64]!r} is no keyword of JSON Schema: use {meant}")
        if key in OF_NAMES and isinstance(value, dict):
            _check_keys(list(value.values()), whole_text)
        elif key in _OF_SCHEMAS:
            _check_keys(value, whole_text)
        elif key not in _KEYWORDS and not key.startswith(_OF_DATA) and _holds_schemas(value):
            is_referred_to = f'"#/{key}' in whole_text
            if not is_referred_to:
                raise _no_constraint(key)


def _holds_schemas(value: Any) -> bool:
    candidates = [value, *value.values()] if isinstance(value, dict) else []
    return any(isinstance(one, dict) and one.get("type") in _TYPES for one in candidates)


def _no_constraint(key: str) -> ValueError:
    return ValueError(f"{key[:64]!r} sets no constraint: list fields under properties")
