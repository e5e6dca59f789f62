"""The grammar of the values that follow a schema: in JSON, or as a model spells them instead.

Objects and arrays are laid out here, and not by llguidance, so that properties may come in any
order and whitespace can't pad a reply.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from tokenlift.text.lark import Rules, any_of, literal, without
from tokenlift.text.schema.branches import Schema
from tokenlift.text.schema.keywords import PATH, Node, Unenforceable
from tokenlift.text.schema.leaves import any_string, constraints_of, in_json, relaxations, unquoted
from tokenlift.text.schema.merging import KEYWORDS_OF
from tokenlift.text.schema.notation import BARE_KEY, Notation

COMMA, COLON = "/, ?/", "/: ?/"
_MAX_UNORDERED = 64  # llguidance has that many bits to note which properties have come
_MAX_CONTAINERS = 4096
OF_MEMBERS = {"properties", "required", "additionalProperties", "propertyNames"}
_LAID_OUT = OF_MEMBERS | KEYWORDS_OF["array"]
_JSON_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\[bfnrt"\\])*"/'
_PYTHON_STRING = r"""/'([^'\\\x00-\x1F\x7F]|\\[nrt'"\\])*'/"""
_UNESCAPED = r'/[^"\\\x00-\x1F\x7F]*/'
_APOSTROPHE = literal("'")
_BARE_KEY = f"/{BARE_KEY}/"


class Members(NamedTuple):
    """An object's properties, as the grammars of a key and its value."""

    listed: list[tuple[str, bool]]  # each with whether it is required
    other: str | None  # the grammar of any property that the schema doesn't list


class Values:
    """Each method gives a piece of a grammar, or None if no value would follow the schema."""

    def __init__(
        self, rules: Rules, schema: Schema, origin: str, notation: Notation, is_ordered: bool
    ) -> None:
        self.rules, self.schema, self.notation = rules, schema, notation
        self._origin, self._is_ordered = origin, is_ordered
        self._containers: dict[str, str | None] = {}
        self._recurring: set[str] = set()

    def value(self, node: Node, is_inner: bool = True) -> str | None:
        found = [self.branch(one, is_inner) for one in self.schema.branches(node)]
        return self.rules.rule(any_of(filter(None, found))) if any(found) else None

    def branch(self, branch: Node, is_inner: bool = False) -> str | None:
        kind, keywords = branch["type"], set(constraints_of(branch))
        if kind in ("object", "array") and keywords <= _LAID_OUT:
            return self._container(branch)
        if kind in ("boolean", "null"):
            values = branch.get("enum", [True, False] if kind == "boolean" else [None])
            return any_of(literal(text) for one in values for text in self.notation.spellings(one))
        if kind == "string" and (quote := self.notation.quote):
            return self.text(branch, lambda text: f"{literal(quote)} {text}", quote)
        if kind == "string" and self.notation.is_python and keywords <= {"enum"}:
            spellings = [self.notation.spellings(one) for one in branch.get("enum", ())]
            choices = [literal(text) for texts in spellings for text in texts]
            return self.rules.terminal(any_of(choices or [_JSON_STRING, _PYTHON_STRING]))
        if kind == "string" and self.notation.is_python:
            single = self.text(branch, lambda text: f"{_APOSTROPHE} ({text} & {_UNESCAPED})", "'")
            return f"({single} | {self._constraint(branch, lambda one: in_json(one, self.schema))})"
        if kind == "string" and not (keywords or self._is_ordered):
            return self.rules.rule(any_string())
        leaf = self._constraint(branch, lambda one: in_json(one, self.schema))
        # A model that ends each number with a newline would otherwise never end it.
        return f'{leaf} "\\n"?' if is_inner and kind in ("number", "integer") else leaf

    def text(self, branch: Node, frame: Callable[[str], str], closing: str) -> str:
        """One terminal for a string without escapes, up to and with the marker that closes it."""

        def body(one: Node) -> str:
            return f"{frame(f'({unquoted(one)} & {without(closing)})')} {literal(closing)}"

        terminal = self._constraint(branch, body, is_terminal=True)
        # A bounded string must be lazy. Otherwise llguidance tries every remaining length, to see
        # whether the terminal could go on after the marker.
        is_bounded = any("maxLength" in one for one in [branch, *branch.get("allOf", ())])
        return self.rules.lazy(terminal) if is_bounded else terminal

    def members(
        self, branch: Node, member: Callable[[str | None, Node], str | None]
    ) -> Members | None:
        """`member` is given a key, or None for those that aren't listed, and its value's schema."""
        required, others = branch.get("required", ()), branch.get("additionalProperties", {})
        listed, properties = [], branch.get("properties", {})
        if "propertyNames" in branch and (properties or required):
            self._check_names(branch, [*properties, *required])
        for name in dict.fromkeys([*properties, *required]):
            if grammar := member(name, properties.get(name, others)):
                listed.append((self.rules.rule(grammar), name in required))
            elif name in required:
                return None
        return Members(listed, member(None, others))

    def other_key(self, branch: Node, frame: Callable[[str], str], is_bare: bool) -> str | None:
        """A terminal for any key that the object doesn't list, and that its schema allows."""
        listed = [*branch.get("properties", ()), *branch.get("required", ())]
        spelled = (literal(json.dumps(name, ensure_ascii=False)[1:-1]) for name in listed)
        unlisted = f" & ~{any_of(spelled)}" if listed else ""
        names = self.schema.branches(branch.get("propertyNames", {}))
        characters = _BARE_KEY if is_bare else _UNESCAPED
        if not is_bare and "propertyNames" not in branch:
            characters = f"/{_JSON_STRING[2:-2]}/"
        keys = [
            self._constraint(
                one, lambda key: frame(f"({characters} & {unquoted(key)}{unlisted})"), True
            )
            for one in names
            if one["type"] == "string" and ("enum" not in one or set(one["enum"]) - set(listed))
        ]
        return any_of(keys) if keys else None

    def sequence(self, members: Members, separator: str) -> str:
        """The members, each at most once, and the required ones for certain."""
        listed, other = members
        if self._is_ordered or not 0 < len(listed) <= _MAX_UNORDERED:
            return self._in_order(members, separator)
        # The rule's parameter has a bit for each member that has come. Required ones are first.
        listed = sorted(listed, key=lambda member: not member[1])
        num_required, rest = sum(is_required for _, is_required in listed), self.rules.new_name()
        when_whole = f" %if is_ones([0:{num_required}])" if num_required else ""
        firsts = [f"{rule} {rest}::{1 << bit:#x}" for bit, (rule, _) in enumerate(listed)]
        laters = [f'""{when_whole}'] + [
            f"{separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (rule, _) in enumerate(listed)
        ]
        if other:
            laters.append(f"{separator} {other} {rest}::_{when_whole}")
        if not num_required:
            firsts += ["", *([f"{other} {rest}::0x0"] if other else [])]
        self.rules.define(f"{rest}::_", " | ".join(laters))
        return any_of(firsts)

    def _in_order(self, members: Members, separator: str) -> str:
        listed, other = members
        later = f"({separator} {other})*" if other else ""
        first = f"({other} {later})?" if other else ""
        for rule, is_required in reversed(listed):
            first = self.rules.rule(any_of([f"{rule} {later}", *[first] * (not is_required)]))
            later = self.rules.rule(f"({separator} {rule}){'' if is_required else '?'} {later}")
        return first

    def _container(self, branch: Node) -> str | None:
        """The rule for an object or array. It is named before its parts, which may refer to it."""
        key = json.dumps(branch if constraints_of(branch) else branch["type"])
        if key in self._containers:
            self._recurring.add(key)
            return self._containers[key]
        if len(self._containers) > _MAX_CONTAINERS:
            raise Unenforceable(branch.get(PATH, "#"), "the schema is too large")
        name = self._containers[key] = self.rules.new_name()
        body = (
            self.object(branch, "{}", COLON) if branch["type"] == "object" else self._array(branch)
        )
        if body is None and key in self._recurring:
            raise Unenforceable(branch[PATH], "no value follows the schema")
        if body is None:
            self._containers[key] = None
            return None
        self.rules.define(name, body)
        return name

    def object(self, branch: Node, brackets: str, sign: str, is_call: bool = False) -> str | None:
        """`sign` stands between a key and its value. A Python call's keys have no quotes."""
        notation = self.notation

        def member(name: str | None, node: Node) -> str | None:
            if name is None:
                keys = [self.other_key(branch, lambda text: rf'"\"" {text} "\""', is_bare=False)]
                if is_call or notation.quote:
                    keys.append(self.other_key(branch, lambda text: text, is_bare=True))
                elif notation.is_python and branch.keys().isdisjoint(
                    {"properties", "required", "propertyNames"}
                ):
                    keys.append(_PYTHON_STRING)
            else:
                keys = list(map(literal, notation.key_spellings(name, is_call)))
            key = any(keys) and any_of(filter(None, keys))
            value = self.value(node)
            return f"{key} {sign} {value}" if key and value else None

        if (members := self.members(branch, member)) is None:
            return None
        return f'"{brackets[0]}" {self.sequence(members, COMMA)} "{brackets[1]}"'

    def _array(self, branch: Node) -> str | None:
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        leading = [self.value(one) for one in branch.get("prefixItems", ())][:most]
        item = self.value(branch.get("items", {}))
        if None in leading or item is None:  # the array must end before it
            most = [*leading, None].index(None)
        if most is not None and least > most:
            return None
        leading = (leading or [item])[:most]
        items = ""
        if most is None or most > len(leading):
            top = "" if most is None else most - len(leading)
            items = f"({COMMA} {item}){{{max(least - len(leading), 0)},{top}}}"
        for index, one in reversed(list(enumerate(leading))):
            body = f"({COMMA if index else ''} {one} {items}){'?' if index >= least else ''}"
            items = self.rules.rule(body)
        return f'"[" {items} "]"'

    def _constraint(
        self, branch: Node, body: Callable[[Node], str], is_terminal: bool = False
    ) -> str:
        bodies = map(body, relaxations(branch, self.schema.is_strict))
        origin = f"{self._origin}at {branch.get(PATH, '#')}"
        return self.rules.constraint(origin, bodies, is_terminal)

    def _check_names(self, branch: Node, listed: list[str]) -> None:
        """Listed keys bypass `propertyNames` in the grammar, so it must be an enum of them."""
        names = self.schema.branches(branch["propertyNames"])
        allowed = [name for one in names if constraints_of(one) == ["enum"] for name in one["enum"]]
        if self.schema.is_strict and any(name not in allowed for name in listed):
            raise Unenforceable(branch[PATH], "propertyNames is not supported beside listed keys")
