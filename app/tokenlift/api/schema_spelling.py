"""Refuses what only looks like a constraint, since JSON Schema ignores any key it doesn't know."""

import re
from typing import Any

_OF_NAMES = {"properties", "patternProperties", "$defs", "definitions"}
_OF_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_OF_SCHEMAS |= {"allOf", "anyOf", "oneOf"}
_KEYWORDS = _OF_NAMES | _OF_SCHEMAS | {"type", "enum", "const", "required", "$ref", "not", "if"}
_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS |= {"minLength", "maxLength", "pattern", "format", "minProperties", "maxProperties"}
_KEYWORDS |= {"minItems", "maxItems", "uniqueItems", "contains", "propertyNames"}
_KEYWORDS |= {"dependentRequired", "unevaluatedProperties"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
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
    _check_keys(schema)
    unknown = [key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")]
    if unknown and not _KEYWORDS & schema.keys():
        raise ValueError(f"{unknown[0][:64]!r} sets no constraint: list fields under properties")


def _check_keys(schema: Any) -> None:
    if isinstance(schema, list):
        for item in schema:
            _check_keys(item)
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if (meant := _MEANT.get(_bare(key), key)) != key and meant not in schema:
            raise ValueError(f"{key[:64]!r} is no keyword of JSON Schema: use {meant}")
        if key in _OF_NAMES and isinstance(value, dict):
            _check_keys(list(value.values()))
        elif key in _OF_SCHEMAS:
            _check_keys(value)
