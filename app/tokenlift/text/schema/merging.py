"""Merges two branches into one, which allows the values that both do."""

from collections.abc import Iterable
from typing import Any

from tokenlift.text.schema.keywords import NOTHING, PATH, Node

_OF_OBJECTS = {"properties", "required", "additionalProperties", "patternProperties"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS_OF = {
    "object": _OF_OBJECTS | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
}
_OF_NEIGHBOURS = {"prefixItems", "patternProperties"}  # these change their siblings' meaning
_TYPE_OF = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
_TYPE_OF |= {bool: "boolean", type(None): "null"}


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]


def is_of_type(value: Any, name: str) -> bool:
    if type_of(value) in ("number", "integer"):
        return name == "number" or (name == "integer" and value == int(value))
    return type_of(value) == name


def merged(one: Node, other: Node) -> Node | None:
    """None if their types or their constants show that no value is of both."""
    types = {one["type"], other["type"]}
    if len(types) > 1 and types != {"number", "integer"}:
        return None
    both = {**one, **other, "type": min(types)}
    if lists := [part["enum"] for part in (one, other) if "enum" in part]:
        common = [value for value in lists[0] if value in lists[1]] if lists[1:] else lists[0]
        both["enum"] = [value for value in common if is_of_type(value, both["type"])]
        if not both["enum"]:
            return None
    unmerged = [*one.get("allOf", ()), *other.get("allOf", ())]
    if _OF_NEIGHBOURS & both.keys() and all(part.keys() - {PATH, "type"} for part in (one, other)):
        rest = {key: value for key, value in other.items() if key != "allOf"}
        return {**one, "allOf": _distinct([*unmerged, rest])}
    handled = {PATH, "type", "enum", "allOf"}
    if both["type"] == "object" and "patternProperties" not in both:
        both |= _merged_members(one, other)
        handled |= {"properties", "required", "additionalProperties"}
    shared = sorted((one.keys() & other.keys()) - handled)
    unmerged += [{key: one[key]} for key in shared if one[key] != other[key]]
    return {**both, "allOf": _distinct(unmerged)} if unmerged else both


def _merged_members(one: Node, other: Node) -> Node:
    def for_key(name: str | None) -> Node:
        parts = [
            part.get("properties", {}).get(name, part.get("additionalProperties"))
            for part in (one, other)
        ]
        given = _distinct(inner for part in parts if part for inner in _conjuncts(part))
        if NOTHING in given:
            return NOTHING
        return {PATH: given[0].get(PATH), "allOf": given} if given[1:] else next(iter(given), {})

    names = [*one.get("properties", ()), *other.get("properties", ())]
    members = {
        "properties": {name: for_key(name) for name in names},
        "required": list(dict.fromkeys([*one.get("required", ()), *other.get("required", ())])),
        "additionalProperties": for_key(None),
    }
    return {keyword: value for keyword, value in members.items() if value}


def _conjuncts(node: Node) -> list[Node]:
    return node["allOf"] if node.keys() == {PATH, "allOf"} else [node]


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    """Drops repeats, so that a schema that is merged with itself doesn't double each time."""
    found: list[Node] = []
    for node in nodes:
        found += [] if node in found else [node]
    return found
