"""The grammar and the reader of a call's arguments, for each syntax that models use.

The reader emits JSON, and counts on the grammar for the text being well formed.
"""

import json
from collections.abc import Callable

import regex

from tokenlift.text.lark import ANY, Rules, any_of, literal, without
from tokenlift.text.reply.format import CallFormat, Tags, fill
from tokenlift.text.reply.scanner import Reading, Scanner, compiled, one_of
from tokenlift.text.reply.tools import Tool
from tokenlift.text.schema.keywords import PATH, Node, Unenforceable
from tokenlift.text.schema.leaves import constraints_of
from tokenlift.text.schema.notation import BARE_KEY, Notation
from tokenlift.text.schema.values import OF_MEMBERS, Values

Emit = Callable[[str], None]

_INTEGER = "-?(0|[1-9][0-9]*)"
# In a tag, a value that may be a string or another type is the other one if it looks like this.
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_BRACKETS = {"array": r"\[", "object": r"\{"}

_PIECE = compiled(
    rf"""(?P<key>{BARE_KEY})[:=]|(?P<word>[-+.\w]+)|(?P<string>["'])|(?P<sign>[][{{}}(),:=\s])"""
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}", "=": ":"}
_STRING_STOPS = {quote: compiled(rf"[{quote}\\]") for quote in "\"'"}
_ESCAPE_OR_QUOTE = compiled(r"\\.|[\"']")


def arguments_grammar(rules: Rules, form: CallFormat, tool: Tool) -> str:
    """Raises Unenforceable."""
    schema, origin = tool.schema, f"in {tool.name}, "
    values, found = Values(rules, schema, origin, form.notation, is_ordered=False), []
    for branch in schema.branches(schema.root):
        if form.arguments == "object":
            found.append(values.branch(branch))
            continue
        if (lost := set(constraints_of(branch)) - OF_MEMBERS) and schema.is_strict:
            raise Unenforceable(branch[PATH], f"{min(lost)} is not supported in this model's calls")
        if "patternProperties" in lost:
            branch = {**branch, "additionalProperties": {}}
        if isinstance(form.arguments, Tags):
            found.append(_TagGrammar(values, form.arguments, tool, branch).arguments())
        else:
            found.append(values.object(branch, "()", '"="', is_call=True))
    if all(one is None for one in found):
        raise Unenforceable("#", "no arguments follow the schema")
    return rules.rule(any_of(one for one in found if one is not None))


class _TagGrammar:
    def __init__(self, values: Values, tags: Tags, tool: Tool, branch: Node) -> None:
        self._values, self._tags, self._tool, self._branch = values, tags, tool, branch
        self._gap = f"{literal(tags.gap)}?" if tags.gap else ""

    def arguments(self) -> str | None:
        members = self._values.members(self._branch, self._member)
        return None if members is None else self._values.sequence(members, "")

    def _member(self, key: str | None, node: Node) -> str | None:
        found, options = [], self._values.schema.branches(node)
        # The parser goes by all the types that the key may have, in any branch of the tool.
        types = frozenset() if self._tags.says_type else self._tool.types_of(key)
        plain = {one["type"] for one in options if not constraints_of(one)}
        for branch in options:
            opening = self._opening(key, branch["type"])
            if opening and (value := self._value(branch, types, plain)):
                found.append(f"{opening} {value}")
        return any_of(found) if found else None

    def _opening(self, key: str | None, kind: str) -> str | None:
        opening = self._tags.openings[kind]
        if key is not None:
            return self._values.rules.terminal(
                f"{self._gap} {literal(fill(opening, {'$key': key}))}"
            )
        before, after = map(literal, opening.split("$key"))
        return self._values.other_key(
            self._branch, lambda name: f"{self._gap} {before} {name} {after}", is_bare=True
        )

    def _value(self, branch: Node, types: frozenset[str], plain: set[str]) -> str | None:
        """The grammar of a value and its closing tag.

        A scalar shares one terminal with the tag, as a string does. Otherwise the lexer would
        always prefer the string's longer match.
        """
        kind, closing, values = branch["type"], self._tags.closing, self._values
        if kind == "string":
            return self._string(branch, types, plain)
        if kind in _SCALARS and (kind in plain or kind in ("null", "boolean")):
            texts = (t for v in branch.get("enum", ()) for t in Notation(True).spellings(v))
            body = any_of(map(literal, texts)) if "enum" in branch else f"/{_SCALARS[kind]}/"
            return values.rules.terminal(f"{body} {literal(closing)}")
        value = values.branch(branch)
        return value and f"{value} {literal(closing)}"

    def _string(self, branch: Node, types: frozenset[str], plain: set[str]) -> str:
        """Excludes any string that the parser would read as another type, against the schema."""
        others = [f"/{_BRACKETS[kind]}/ {ANY}" for kind in sorted(types & _BRACKETS.keys())]
        closing, wrapper = self._tags.closing, self._tags.wrapper
        for kind in sorted(types & _SCALARS.keys() - plain):
            # The lexer has one character, after a number, to see that it wasn't a string.
            others.append(f"/{_SCALARS[kind]}/ ({literal(closing[0])} {ANY})?")
        if wrapper:
            others.append(f"{literal(wrapper[0])} {ANY}")
        unlike = f" & ~{any_of(others)}" if others else ""
        found = [self._values.text(branch, lambda text: f"({text}{unlike})", closing)]
        if wrapper:
            before, after = wrapper
            found.append(
                self._values.text(
                    branch,
                    lambda text: f"{literal(before)} ({text} & {without(after)})",
                    after + closing,
                )
            )
        return any_of(found)


def read_arguments(
    scanner: Scanner, form: CallFormat, tool: Tool | None, emit: Emit
) -> Reading[bool]:
    """False if the text ends inside the arguments. `tool` is None if its name follows them."""
    if isinstance(form.arguments, Tags):
        assert tool
        return (yield from _read_tags(scanner, form, form.arguments, tool, emit))
    return (yield from _read_value(scanner, form.notation.quote, emit))


def _read_tags(
    scanner: Scanner, form: CallFormat, tags: Tags, tool: Tool, emit: Emit
) -> Reading[bool]:
    keys = f"(?P<key>{one_of(key for key in tool.types if key is not None)}|{BARE_KEY})"
    gap = f"{one_of([tags.gap])}{{0,2}}" if tags.gap else ""
    opening = compiled(gap + one_of(tags.openings.values(), {"$key": keys}))
    closing, before = compiled(regex.escape(tags.closing)), "{"
    while match := (yield from scanner.take(opening)):
        key = match["key"]
        emit(f"{before}{json.dumps(key, ensure_ascii=False)}: ")
        types, before = tool.types_of(key), ", "
        if tags.says_type:
            is_string = match[0].endswith(fill(tags.openings["string"], {"$key": key}))
        else:
            looks = [f"(?:{_SCALARS[kind]}){closing.pattern}" for kind in types & _SCALARS.keys()]
            looks += [_BRACKETS[kind] for kind in types & _BRACKETS.keys()]
            other = compiled("|".join(sorted(looks)) or "(?!)")
            is_string = "string" in types and not (yield from scanner.peek(other))
        if not is_string:
            is_whole = yield from _read_value(scanner, form.notation.quote, emit)
            is_whole = is_whole and bool((yield from scanner.take(closing)))
        elif tags.wrapper and (yield from scanner.take(compiled(regex.escape(tags.wrapper[0])))):
            is_whole = yield from _read_unescaped(scanner, tags.wrapper[1] + tags.closing, emit)
        else:
            is_whole = yield from _read_unescaped(scanner, tags.closing, emit)
        if not is_whole:
            return False
    # Close the JSON only once the end of the call has arrived. Until then, the reply could have
    # been cut short before another argument.
    ends = [form.layouts[0].tail + end for end in (form.separator, form.closing) if end is not None]
    if not (yield from scanner.peek(compiled(gap + one_of(ends, {})))):
        return False
    yield from scanner.take(compiled(gap))
    emit("{}" if before == "{" else "}")
    return True


def _read_value(scanner: Scanner, quote: str, emit: Emit) -> Reading[bool]:
    """Reads one value in any notation, and emits it as JSON. JSON passes through unchanged."""
    depth, opening = 0, compiled(regex.escape(quote))
    while True:
        if quote and (yield from scanner.take(opening)):
            if not (yield from _read_unescaped(scanner, quote, emit)):
                return False
        elif not (piece := (yield from scanner.take(_PIECE))):
            return False
        elif piece["key"]:
            emit(f"{json.dumps(piece['key'], ensure_ascii=False)}:")
        elif piece["word"] and not scanner.text:  # it may be the start of a key, or of a number
            return False
        elif piece["string"]:
            if not (yield from _read_string(scanner, piece[0], emit)):
                return False
        else:
            emit(_AS_JSON.get(piece[0], piece[0]))
            depth += (piece[0] in ("{", "[", "(")) - (piece[0] in ("}", "]", ")"))
        if depth == 0:
            return True


def _read_string(scanner: Scanner, quote: str, emit: Emit) -> Reading[bool]:
    emit('"')
    while (
        yield from scanner.take_until(_STRING_STOPS[quote], lambda t: emit(t.replace('"', r"\"")))
    ):
        if not (match := (yield from scanner.take(_ESCAPE_OR_QUOTE))):
            break
        if match[0] == quote:
            emit('"')
            return True
        emit("'" if match[0] == r"\'" else match[0])
    return False


def _read_unescaped(scanner: Scanner, closing: str, emit: Emit) -> Reading[bool]:
    def escape(text: str) -> None:
        emit(json.dumps(text, ensure_ascii=False)[1:-1])

    emit('"')
    stop = compiled(regex.escape(closing))
    if not (yield from scanner.take_until(stop, escape, keeps_rest=False)):
        return False
    yield from scanner.take(stop)
    emit('"')
    return True
