"""A tool's parameters, as the grammar and the parser of its calls need them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenlift.text.schema.branches import Schema, reduce_schema
from tokenlift.text.schema.keywords import NOTHING, PATH, TYPES, Node, Unenforceable

_MIXING = {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "patternProperties"}
_MAX_ARGUMENTS = 400  # llguidance can't choose among many more
_ANY_TYPE = frozenset(TYPES) - {"integer"}


class Tool(NamedTuple):
    name: str
    schema: Schema
    # The types that each argument may have. The key None stands for any unlisted argument.
    types: Mapping[str | None, frozenset[str]]

    def types_of(self, key: str | None) -> frozenset[str]:
        return self.types.get(key, self.types[None])

    def loosened(self) -> "Tool":
        """A copy that enforces only its arguments' names and types. A strict tool is unchanged."""
        if self.schema.is_strict:
            return self
        typed = {key: {"type": sorted(types)} for key, types in self.types.items()}
        listed = self.schema.root.get("required", ())
        root = {
            "type": ["object"],
            "additionalProperties": typed.pop(None),
            "properties": typed,
            "required": [key for key in listed if self.types_of(key)],
        }
        return self._replace(schema=Schema(root, {}, False))


def make_tool(name: str, parameters: Mapping[str, Any] | None, is_strict: bool = False) -> Tool:
    """Raises Unenforceable, but only for a strict tool."""
    schema = reduce_schema(dict(parameters or {"properties": {}}), is_strict)
    if is_strict and "object" not in schema.root.get("type", ["object"]):
        raise Unenforceable("#", "type must be object")
    root = {**schema.root, PATH: "#", "type": ["object"]}
    # A function takes no argument that it doesn't list, though JSON Schema would allow any.
    if _lists_all(root) and "additionalProperties" not in (parameters or ()):
        root["additionalProperties"] = NOTHING
    schema.root = root
    try:
        types = _argument_types(schema)
    except (Unenforceable, RecursionError):
        if is_strict:
            raise
    else:
        if is_strict or len(types) <= _MAX_ARGUMENTS:
            return Tool(name, schema, types)
    return Tool(name, schema, {None: _ANY_TYPE}).loosened()


def _lists_all(root: Node) -> bool:
    is_plain = "properties" in root and not _MIXING & root.keys()
    return is_plain and all(name in root["properties"] for name in root.get("required", ()))


def _argument_types(schema: Schema) -> dict[str | None, frozenset[str]]:
    found = schema.branches(schema.root)
    keys = [key for one in found for key in [*one.get("properties", ()), *one.get("required", ())]]
    types: dict[str | None, frozenset[str]] = dict.fromkeys([*keys, None], frozenset())
    for branch in found:
        others = {} if "patternProperties" in branch else branch.get("additionalProperties", {})
        for key in types:
            types[key] |= schema.types_of(branch.get("properties", {}).get(key, others))
    return types
