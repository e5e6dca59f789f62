"""Reduces a client's schema to the keywords that a grammar can enforce.

A strict schema is refused if that would lose a keyword. Any other loses only that keyword.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from tokenlift.text.schema.formats import FORMATS, OF_MEANING_ALONE, OF_PATTERNS

Node = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
PATH = "title"  # the key under which a reduced node keeps its path in the client's schema
NOTHING: Node = {"enum": []}

_MAX_EXACT = 2**53  # llguidance keeps numbers as doubles
_MAX_COUNT = 10**7  # of characters or items: no reply is so long
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# JSON can spell these characters only with \u, which a constrained string may not use.
# llguidance would drop them from a literal without an error.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(r"\\(?:[av]|(?:x|u00|[xu]\{0*)(?:[01][0-9a-f]|7f|[1-9a-f]\}))", re.I)
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]", re.S)
_RANGE = re.compile(r"\\\\|\\A|\[[^\[\]]*[-^][^\[\]]*\]")  # and two escapes that only look alike

# No grammar enforces these keywords. Each has a test that is true where it rules nothing out,
# and there it can be ignored.
_UNSUPPORTED: dict[str, Callable[[Any, Node], bool]] = {
    "not": lambda value, _: value is False,
    "if": lambda _, node: "then" not in node and "else" not in node,
    "uniqueItems": lambda value, node: not value or node.get("maxItems") in (0, 1),
    "contains": lambda _, node: node.get("minContains") == 0 and "maxContains" not in node,
    "dependentRequired": lambda value, _: not value,
    "dependentSchemas": lambda value, _: not value,
    "dependencies": lambda value, _: not value,
    "unevaluatedProperties": lambda value, _: value in (True, {}),
    "unevaluatedItems": lambda value, _: value in (True, {}),
    "$dynamicRef": lambda *_: False,
    "$recursiveRef": lambda *_: False,
}


class Unenforceable(ValueError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"at {path}, {reason}")


def reduced(schema: Node, is_strict: bool) -> tuple[Node, dict[str, Node], int]:
    """The root, the nodes that it refers to, and the number of all nodes."""
    reducer = _Reducer(schema, is_strict)
    return reducer.root, reducer.definitions, reducer.num_nodes


class _Reducer:
    def __init__(self, root: Node, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._names: dict[int, str] = {}  # of the nodes that are referred to, by their identity
        self.definitions: dict[str, Node] = {}
        registry: Any = Registry().with_resource("", DRAFT202012.create_resource(root))
        self._unreduced: list[tuple[str, Any, str, Any]] = []
        self.num_nodes = 0
        self.root = self._node(root, "#", registry.resolver())
        while self._unreduced:
            name, *target = self._unreduced.pop()
            self.definitions[name] = self._node(*target)

    def _node(self, given: Any, path: str, resolver: Any) -> Node:
        self.num_nodes += 1
        if given is False or (isinstance(given, dict) and given.get("not") in (True, {})):
            return NOTHING
        if not isinstance(given, dict):
            if given is not True:
                self._give_up(path, "a schema must be an object")
            return {}
        if isinstance(given.get("$id"), str):
            with contextlib.suppress(ValueError):  # it is no URL, so nothing can refer to it
                resolver = resolver.in_subresource(DRAFT202012.create_resource(given))
        node: Node = {PATH: path}
        given = _in_current_draft(given)
        for keyword, value in given.items():
            try:
                node.update(self._keyword(keyword, value, given, path, resolver))
            except Unenforceable:
                raise
            except ValueError as error:
                self._give_up(path, f"{keyword} {error}")
        if "patternProperties" in given.keys() - node.keys():  # any key might have matched one
            node.pop("additionalProperties", None)
        return node

    def _give_up(self, path: str, reason: str) -> None:
        if self._is_strict:
            raise Unenforceable(path, reason)

    def _keyword(
        self, keyword: str, value: Any, given: Node, path: str, resolver: Any
    ) -> Iterator[tuple[str, Any]]:
        """What stands for the keyword in the reduced node. Raises ValueError with the reason."""
        inner = f"{path}/{keyword}"
        if keyword in ("properties", "patternProperties"):
            _expect(isinstance(value, dict), "an object")
            for pattern in value if keyword == "patternProperties" else ():
                _check_pattern(pattern)
            yield keyword, {k: self._node(v, f"{inner}/{k}", resolver) for k, v in value.items()}
        elif keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            _expect(isinstance(value, list) and (value or keyword == "prefixItems"), "a list")
            yield keyword, [self._node(v, f"{inner}/{i}", resolver) for i, v in enumerate(value)]
        elif keyword in ("items", "additionalProperties", "propertyNames"):
            part = self._node(value, inner, resolver)
            is_any_key = keyword == "propertyNames" and part.get("type", ["string"]) == ["string"]
            if part.keys() - {PATH, "type" if is_any_key else PATH}:
                yield keyword, part
        elif keyword == "$ref":
            yield keyword, f"#/$defs/{self._definition(value, resolver)}"
        elif keyword in _UNSUPPORTED:
            if not _UNSUPPORTED[keyword](value, given):
                raise ValueError("is not supported")
        else:
            yield from _of_plain_value(keyword, value, given)

    def _definition(self, reference: Any, resolver: Any) -> str:
        try:
            target = resolver.lookup(quote(reference, safe="#/%:?=&"))
        except Exception:  # a malformed schema raises errors of any kind in the search
            raise ValueError(f"{str(reference)[:100]!r} is not in this schema") from None
        if (key := id(target.contents)) not in self._names:
            name = self._names[key] = str(len(self._names))
            self._unreduced.append((name, target.contents, reference, target.resolver))
        return self._names[key]


def _of_plain_value(keyword: str, value: Any, given: Node) -> Iterator[tuple[str, Any]]:
    if keyword == "type":
        types = value if isinstance(value, list) else [value]
        _expect(all(one in TYPES for one in types), f"one of {', '.join(TYPES)}")
        yield keyword, types
    elif keyword == "required":
        _expect(
            isinstance(value, list) and all(isinstance(v, str) for v in value), "a list of keys"
        )
        yield keyword, list(dict.fromkeys(value))
    elif keyword in ("enum", "const"):
        _expect(isinstance(value, list) or keyword == "const", "a list")
        _check_literal(value)
        if "const" not in given:
            yield "enum", value
        elif keyword == "const":
            is_ruled_out = isinstance(given.get("enum"), list) and value not in given["enum"]
            yield "enum", [] if is_ruled_out else [value]
    elif keyword == "pattern":
        _expect(isinstance(value, str), "a string")
        _check_pattern(value)
        yield keyword, value
    elif keyword == "format":
        is_of_strings = "string" in str(given.get("type", "string"))
        is_spelled_out = str(value) in OF_PATTERNS and given.keys() & {"pattern", "allOf"}
        if str(value) in FORMATS:
            yield keyword, value
        elif is_of_strings and not is_spelled_out and str(value) not in OF_MEANING_ALONE:
            raise ValueError(f"{str(value)[:64]!r} is not supported")
    elif keyword in _COUNTS:
        _expect(_is_number(value) and value >= 0 and value == int(value), "a whole number")
        required = given.get("required")
        if keyword == "minProperties" and value > 1 + len(
            required if type(required) is list else ()
        ):
            raise ValueError("could be met by repeating a key")
        if value >= _MAX_COUNT and keyword.startswith("min"):
            raise ValueError("is more than a reply could hold")
        if 0 < value < _MAX_COUNT or (not value and keyword.startswith("max")):
            yield keyword, int(value)
    elif keyword in _INWARD:
        _expect(_is_number(value), "a number")
        if type(value) is int and abs(value) > _MAX_EXACT:
            if value * _INWARD[keyword] > 0:
                raise ValueError("leaves only integers beyond 2^53, which would be rounded")
            value = int(math.copysign(_MAX_EXACT - 1, -_INWARD[keyword]))
        yield keyword, value
    elif keyword == "multipleOf":
        _expect(_is_number(value) and value > 0, "a number above 0")
        _check_literal(value)
        yield keyword, value


def _in_current_draft(given: Node) -> Node:
    """Converts older drafts' spellings of `required`, of exclusive bounds and of tuples."""
    node = dict(given)
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, listed = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list):
        marked = [k for k, v in properties.items() if type(v) is dict and v.get("required") is True]
        node |= {"required": listed + marked} if marked else {}
    for bound, exclusive in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")]:
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node |= {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    return node


def _expect(is_right: object, what: str) -> None:
    if not is_right:
        raise ValueError(f"must be {what}")


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _check_pattern(pattern: str) -> None:
    _check_literal(_ESCAPED_CONTROL.sub("\0", _RANGE.sub("", pattern)))
    if re.search(r"\(\?<?[=!]", skeleton(pattern)):
        raise ValueError("has look-around, which is not supported")


def skeleton(pattern: str) -> str:
    """The pattern with each escape and each class blanked out, so that its structure shows."""
    anchors = {r"\A": "^_", r"\z": "$_"}
    return _ESCAPE_OR_CLASS.sub(lambda part: anchors.get(part[0], "_" * len(part[0])), pattern)


def _check_literal(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_literal(item)
    elif isinstance(value, int) and abs(value) > _MAX_EXACT:
        raise ValueError("has an integer beyond 2^53, which would be rounded")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("has a number that JSON can't write")
    elif isinstance(value, str) and _CONTROL.search(value):
        raise ValueError("has a control character")
