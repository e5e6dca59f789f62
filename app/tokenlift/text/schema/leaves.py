"""The rules for a branch that has no parts to order: a string, a number or a constant."""

import json
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from llguidance import regex_to_lark

from tokenlift.text.lark import ANY, any_of, literal
from tokenlift.text.schema.branches import Schema
from tokenlift.text.schema.formats import FORMATS, OF_LLGUIDANCE
from tokenlift.text.schema.keywords import PATH, Node, skeleton

_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allowed_escapes": 'bfnrt"\\',  # with a second spelling, a key could escape its schema
}
_OF_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")


def constraints_of(branch: Node) -> list[str]:
    return [keyword for keyword in branch if keyword not in ("type", PATH)]


def relaxations(branch: Node, is_strict: bool) -> Iterator[Node]:
    """The branch, then each copy of it that lacks one of its keywords, then two, then all."""
    keywords = constraints_of(branch)[::-1]
    keywords.sort(key=lambda keyword: keyword not in ("pattern", "multipleOf"))
    for count in [0] if is_strict else [0, 1, 2, len(keywords)]:
        for dropped in combinations(keywords, count):
            lost = {*dropped, *["additionalProperties"] * ("patternProperties" in dropped)}
            yield {keyword: value for keyword, value in branch.items() if keyword not in lost}


def any_string() -> str:
    """An unconstrained string. It alone may have \\u escapes, which some models like to write."""
    options = {
        **_JSON_OPTIONS,
        "json_allowed_escapes": 'bfnrtu"\\',
        "json_allow_general_unicode_escapes": True,
    }
    return f"%json {json.dumps({'type': 'string', 'x-guidance': options})}"


def in_json(node: Node, schema: Schema) -> str:
    """llguidance's own grammar for a node. It keeps properties in the schema's order."""
    written = _for_llguidance(node)
    if '"$ref"' in json.dumps(written):
        written["$defs"] = {k: _for_llguidance(v) for k, v in schema.definitions.items()}
    return f"%json {json.dumps({**written, 'x-guidance': _JSON_OPTIONS})}"


def _for_llguidance(node: Node) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for keyword, value in node.items():
        if keyword in ("properties", "patternProperties"):
            written[keyword] = {name: _for_llguidance(one) for name, one in value.items()}
        elif keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            written[keyword] = [_for_llguidance(one) for one in value]
        elif keyword != PATH:
            written[keyword] = _for_llguidance(value) if keyword in _OF_ONE_SCHEMA else value
    # Use our own regex, since llguidance's dates allow any February 29th and any leap second.
    if "format" in written and written["format"] not in OF_LLGUIDANCE:
        pattern = {"pattern": f"^({FORMATS[written.pop('format')]})$"}
        written["allOf"] = [*written.get("allOf", ()), pattern]
    return written


def unquoted(branch: Node) -> str:
    """A terminal for a string that is written as it is, with no quotes or escapes."""
    parts = [ANY]
    if "enum" in branch:
        parts.append(any_of(map(literal, branch["enum"])))
    if "minLength" in branch or "maxLength" in branch:
        parts.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "format" in branch:
        parts.append(f"/{regex_to_lark(FORMATS[branch['format']], '')}/")
    if pattern := branch.get("pattern"):
        parts.append(any_of(_searches(pattern)))
    return f"({' & '.join([*parts, *map(unquoted, branch.get('allOf', ()))])})"


def _searches(pattern: str) -> Iterator[str]:
    """Each of a pattern's alternatives may match anywhere, unless it has an anchor on that side."""
    structure, start, depth = skeleton(pattern) + "|", 0, 0
    for end, sign in enumerate(structure):
        depth += (sign == "(") - (sign == ")")
        if sign == "|" and depth == 0:
            before, after = ("" if anchor in structure[start:end] else ANY for anchor in "^$")
            yield f"{before} /({regex_to_lark(pattern[start:end], 'dw')})/ {after}"
            start = end + 1
    if start == 0:  # its brackets don't match, which llguidance will say
        yield f"/{regex_to_lark(pattern, 'dw')}/"
