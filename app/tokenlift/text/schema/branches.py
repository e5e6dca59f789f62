"""Splits a reduced schema into branches: nodes of one type, with no reference or union on top."""

import json
from itertools import combinations
from typing import Any

from tokenlift.text.schema.keywords import NOTHING, PATH, TYPES, Node, Schema, Unenforceable

_MAX_BRANCHES = 512
_OF_OBJECTS = {"properties", "required", "additionalProperties", "patternProperties"}
_OF_OBJECTS |= {"propertyNames", "minProperties", "maxProperties"}
_OF_NEIGHBOURS = {"prefixItems", "patternProperties"}  # they change what the keywords beside mean
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_OF = {
    "object": _OF_OBJECTS,
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
}
_TYPE_OF = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
_TYPE_OF |= {bool: "boolean", type(None): "null"}


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]


def branches(node: Node, schema: Schema, followed: tuple[str, ...] = ()) -> list[Node]:
    """A branch's `type` is one name. Its `allOf` holds what couldn't be merged into it.

    Raises Unenforceable.
    """
    found = _own_branches(node)
    parts = [branches(part, schema, followed) for part in node.get("allOf", ())]
    if reference := node.get("$ref"):
        if reference in followed:
            raise Unenforceable(node[PATH], "$ref leads back to itself")
        target = schema.definitions[reference.removeprefix("#/$defs/")]
        parts.append(branches(target, schema, (*followed, reference)))
    if "anyOf" in node:
        parts.append([b for part in node["anyOf"] for b in branches(part, schema, followed)])
    for part in parts:
        found = _intersection(found, part, node)
    if "oneOf" in node:
        options = [branches(part, schema, followed) for part in node["oneOf"]]
        found = _exclusive([_intersection(found, one, node) for one in options], node, schema)
    return found


def types_of(node: Node, schema: Schema) -> frozenset[str]:
    return frozenset(branch["type"] for branch in branches(node, schema))


def _own_branches(node: Node) -> list[Node]:
    types, found = node.get("type", TYPES), []
    for name in types:
        if name == "integer" and "number" in types:
            continue
        branch = {k: v for k, v in node.items() if k == PATH or k in _KEYWORDS_OF.get(name, ())}
        if "enum" in node:
            branch["enum"] = [value for value in node["enum"] if _is_of_type(value, name)]
        if branch.get("enum", True):
            found.append({**branch, "type": name})
    return found


def _is_of_type(value: Any, name: str) -> bool:
    if type_of(value) in ("number", "integer"):
        return name == "number" or (name == "integer" and value == int(value))
    return type_of(value) == name


def _intersection(these: list[Node], those: list[Node], node: Node) -> list[Node]:
    found = []
    for one in these:
        found += [both for other in those if (both := _merged(one, other))]
        if len(found) > _MAX_BRANCHES:
            raise Unenforceable(node[PATH], f"its unions have over {_MAX_BRANCHES} combinations")
    return found


def _merged(one: Node, other: Node) -> Node | None:
    types = {one["type"], other["type"]}
    if len(types) > 1 and types != {"number", "integer"}:
        return None
    both, unmerged = {**one, **other, "type": min(types)}, []
    if "enum" in both:
        lists = [part["enum"] for part in (one, other) if "enum" in part]
        both["enum"] = [v for v in lists[0] if v in lists[-1] and _is_of_type(v, both["type"])]
        if not both["enum"]:
            return None
    handled = {PATH, "type", "enum", "allOf"}
    if both["type"] == "object" and "patternProperties" not in both:
        both |= _merged_members(one, other)
        handled |= {"properties", "required", "additionalProperties"}
    elif _OF_NEIGHBOURS & both.keys() and all(
        part.keys() - {PATH, "type"} for part in (one, other)
    ):
        return {**one, "allOf": [*one.get("allOf", ()), other]}
    for key in sorted((one.keys() & other.keys()) - handled):
        if one[key] != other[key]:
            unmerged.append({key: one[key]})
    if rest := [*one.get("allOf", ()), *other.get("allOf", ()), *unmerged]:
        both["allOf"] = rest
    return both


def _merged_members(one: Node, other: Node) -> Node:
    def for_key(name: str | None) -> Node:
        parts = [
            part.get("properties", {}).get(name, part.get("additionalProperties"))
            for part in (one, other)
        ]
        given = [part for part in parts if part]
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


def _exclusive(options: list[list[Node]], node: Node, schema: Schema) -> list[Node]:
    """The branches of a `oneOf`. They are a plain union if no value can match two options."""
    found = [branch for option in options for branch in option]
    if len(found) > _MAX_BRANCHES:
        raise Unenforceable(node[PATH], f"oneOf has over {_MAX_BRANCHES} branches")
    for these, those in combinations(options, 2):
        for one, other in ((one, other) for one in these for other in those):
            if not _set_apart(one, other, schema) and schema.is_strict:
                raise Unenforceable(node[PATH], "oneOf has branches that may overlap: use anyOf")
    return found


def _set_apart(one: Node, other: Node, schema: Schema) -> bool:
    """Whether no value matches both. Where a property tells two objects apart, it is required."""
    if _merged(one, other) is None:
        return True
    if one["type"] != "object":
        return _is_below(one, other) or _is_below(other, one)
    for a, b in [(one, other), (other, one)]:
        is_closed = b.get("additionalProperties") == NOTHING and "patternProperties" not in b
        if is_closed and set(a.get("required", ())) - b.get("properties", {}).keys():
            return True
    for name, value in one.get("properties", {}).items():
        if name in other.get("properties", ()) and _differ(
            value, other["properties"][name], schema
        ):
            for branch in (one, other):
                branch["required"] = list(dict.fromkeys([*branch.get("required", ()), name]))
            return True
    return False


def _differ(one: Node, other: Node, schema: Schema) -> bool:
    if json.dumps(one) == json.dumps(other):
        return False
    return not any(_merged(a, b) for a in branches(one, schema) for b in branches(other, schema))


def _is_below(one: Node, other: Node) -> bool:
    """Whether all of one's numbers, or lengths, are less than the other's."""
    pairs = [("maximum", "minimum"), ("maxLength", "minLength"), ("maxItems", "minItems")]
    touching = [("exclusiveMaximum", "minimum"), ("maximum", "exclusiveMinimum")]
    touching.append(("exclusiveMaximum", "exclusiveMinimum"))
    return any(
        one[top] < other[bottom] or (one[top] == other[bottom] and (top, bottom) in touching)
        for top, bottom in pairs + touching
        if top in one and bottom in other
    )
