"""The grammar of a whole reply. Thinking may be any text, but the reply can't end inside it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product

from tokenlift.text.lark import ANY, Grammar, Rules, any_of, literal, without
from tokenlift.text.reply.arguments import arguments_grammar
from tokenlift.text.reply.format import (
    FREE_HOLES,
    HOLE,
    CallFormat,
    Tags,
    fill,
    marker_of,
)
from tokenlift.text.reply.shape import BareStart, ReplyShape, is_like_json
from tokenlift.text.reply.tools import Tool
from tokenlift.text.schema.branches import Schema
from tokenlift.text.schema.keywords import Unenforceable
from tokenlift.text.schema.notation import JSON
from tokenlift.text.schema.values import COLON, COMMA, Values

_LEAD = r"/[ \n]{0,2}/"  # before a tag that begins a part
_WHITESPACE = r"/\s{0,4}/"  # all that the parser skips there
_WORD = r"/[\p{L}*#]{1,12}/"
_JSON_PIECE = re.compile(r'"[^"]*"|\S')


class ToolRefusal(ValueError):
    """A strict tool can't be enforced."""


def json_grammar(schema: Schema) -> Grammar:
    """Raises Unenforceable."""
    rules = Rules()
    return rules.grammar(_json_answer(rules, schema))


def _json_answer(rules: Rules, schema: Schema) -> str:
    values = Values(rules, schema, "", JSON, is_ordered=True)
    if not (value := values.value(schema.root, is_inner=False)):
        raise Unenforceable("#", "no value follows the schema")
    return value


def with_thinking(answer: str, shape: ReplyShape, token_of: Mapping[str, int]) -> str:
    """Puts what may come before the answer in front of the answer's compiled grammar.

    A client's grammar may allow text that looks like a tag. So a tag that begins with a token of
    its own is known by that token, which llguidance prefers to any text.
    """
    rules = Rules()

    def tag(text: str, rest: str = "") -> str:
        first = max((one for one in token_of if text.startswith(one)), key=len, default="")
        after = f"{literal(text.removeprefix(first))} {rest}".strip()
        return f"{f'<[{token_of[first]}]>' if first else ''} {after and rules.terminal(after)}"

    start = ""
    if thought := shape.thought:
        rest = f"{without(thought.closing)} {literal(thought.closing + thought.gap)}"
        start = rules.terminal(rest)
        if shape.position == "start":
            lead = f"{literal(thought.lead)}? " if thought.lead else ""
            start = f"({lead}{tag(thought.opening, rest)})?"
    if shape.answer_openings:
        lead = rules.terminal(f"{_LEAD} {literal(shape.answer_openings[0])}")
        start += f" ({lead})?"
    if not start:
        return answer
    inner = json.loads(answer)["grammars"] if answer.startswith("{") else [{"lark_grammar": answer}]
    name = inner[0]["name"] = inner[0].get("name") or "answer"
    outer = {"lark_grammar": rules.grammar(f"{start} @{name}").text}
    return json.dumps({"grammars": [outer, *inner]})


def calls_grammar(shape: ReplyShape, answer: Schema | None = None) -> Grammar:
    """A reply with no call is any text, or follows `answer`. Raises a ValueError."""
    assert shape.calls
    return _CallsGrammar(shape, shape.calls, answer).grammar


class _CallsGrammar:
    def __init__(self, shape: ReplyShape, form: CallFormat, answer: Schema | None) -> None:
        self._shape, self._form, self._rules = shape, form, Rules()
        self._arguments = {tool.name: self._arguments_of(tool) for tool in shape.tools}
        tags = form.arguments
        self._gap = f"{literal(tags.gap)}{{0,2}}" if isinstance(tags, Tags) and tags.gap else ""
        self._call = self._rules.rule(any_of(self._calls_after("")))
        more = ""
        closing = self._terminal(form.closing, lead=self._gap)
        if shape.is_parallel and form.separator is not None:
            # A newline that may end the turn must not commit the model to another call.
            if form.closing:
                closing = self._rules.terminal(f"{closing} {_LEAD}")
            more = f"({self._terminal(form.separator, lead=self._gap)} {self._call})*"
        self._later_calls = f"{more} {closing}"

        parts = [self._first_calls()]
        if not shape.is_call_required:
            parts.append(self._free_answer() if answer is None else self._json_answer(answer))
        self.grammar = self._rules.grammar(f"{self._thought()} {any_of(parts)}")

    def _arguments_of(self, tool: Tool) -> str:
        checkpoint = self._rules.checkpoint()
        try:
            return arguments_grammar(self._rules, self._form, tool)
        except (Unenforceable, RecursionError) as error:
            if tool.schema.is_strict:
                raise ToolRefusal(f"in {tool.name}, {error}") from None
            self._rules.go_back(checkpoint)
            return arguments_grammar(self._rules, self._form, tool.loosened())

    def _thought(self) -> str:
        if not (thought := self._shape.thought):
            return ""
        closing = literal(thought.closing + ("" if self._shape.is_answer_free else thought.gap))
        rest = f"{without(thought.closing)} {closing}"
        if self._shape.position == "in_thought":
            return self._rules.terminal(rest)
        whole = [f"{literal(thought.opening)} {rest}", *[closing] * (not self._shape.has_channels)]
        return f"{self._rules.terminal(f'{_LEAD} {any_of(whole)}')}?"

    def _first_calls(self) -> str:
        """Calls with no text before them."""
        shape, found = self._shape, []
        for opening in shape.call_openings:
            if marker_of(opening) and not shape.has_channels:
                marker = self._terminal(marker_of(opening), lead=_LEAD)
                found.append(f"{marker} {self._after_marker(opening)}")
        starts = shape.bare_starts
        in_json = [one for one in starts if is_like_json(one.opening + one.layout.head)]
        found += self._calls_in_json(in_json)
        if openings := [_spelled(one.opening, "") for one in starts if one not in in_json]:
            found += self._calls_after(self._rules.terminal(f"{_LEAD} {any_of(openings)}"))
        if not found:
            raise Unenforceable(
                "#", "a reply that follows it can't be told from this model's calls"
            )
        return f"{any_of(found)} {self._later_calls}"

    def _free_answer(self) -> str:
        shape, rules = self._shape, self._rules
        markers, closing = shape.markers_in_text, shape.format.answer_closing
        text = without(*markers)
        if shape.has_channels:
            text = f"{_LEAD} {any_of(map(literal, shape.answer_openings))} {text}"
        elif signs := self._signs():
            text = f"({text} & ~({_WHITESPACE} {any_of(signs)} {ANY}))"
        found = [rules.terminal(text)]
        for marker, openings in markers.items():
            calls = f"{any_of(map(self._after_marker, openings))} {self._later_calls}"
            ends = []
            if closing.startswith(marker):
                rest = closing.removeprefix(marker)
                ends.append(self._terminal(rest) + r" /[ \n]{1,2}/?")
            found.append(f"{rules.terminal(f'{text} {literal(marker)}')} {any_of([calls, *ends])}")
        return any_of(found)

    def _signs(self) -> list[str]:
        """The starts that a free answer must avoid, since the parser reads them as structure."""
        shape = self._shape
        signs = [
            _spelled(s.sign, name, is_loose=True)
            for s in shape.bare_starts
            for name in self._arguments
        ]
        markers = {marker_of(opening) for opening in shape.call_openings}
        signs += map(literal, sorted(markers - {"", *shape.markers_in_text}))
        if shape.thought and shape.position == "start":
            signs += map(literal, shape.thought[:2])
        return signs

    def _json_answer(self, schema: Schema) -> str:
        shape, start = self._shape, ""
        if shape.answer_openings:
            start = f"{self._terminal(shape.answer_openings[0], lead=_LEAD)}? "
        if shape.drops_first_word:
            markers = [literal(m[:2]) for m in map(marker_of, shape.call_openings) if m]
            unlike = f" & ~({any_of(markers)} {ANY})" if markers else ""
            start += f'({self._rules.terminal(f"({_WORD}{unlike})")} "\\n")? '
        return start + _json_answer(self._rules, schema)

    def _after_marker(self, opening: str) -> str:
        return f"{self._terminal(opening.removeprefix(marker_of(opening)))} {self._call}"

    def _calls_after(self, lead: str) -> Iterator[str]:
        """The grammar of each call, with `lead` inside the terminal of its head.

        Layouts with the same tail share an alternative, since llguidance allows only 2,000.
        """
        heads = defaultdict[str, list[str]](list)
        for head, tail in self._form.layouts:
            heads[tail].append(head)
        for name, arguments in self._arguments.items():
            for tail, alike in heads.items():
                spelled = any_of(_spelled(one, name) for one in alike)
                head = self._rules.terminal(f"{lead} {spelled}")
                yield f"{head} {arguments} {self._terminal(tail, name)}"

    def _calls_in_json(self, starts: list[BareStart]) -> Iterator[str]:
        """The grammar of calls that begin as bare JSON.

        Beside free text, a call's start is one terminal, so the lexer follows it as far as the
        text. Beside a JSON answer it uses JSON's own terminals, so the lexer need not choose.
        """
        signs = {",": COMMA, ":": COLON}
        for (name, arguments), (_, opening, layout) in product(self._arguments.items(), starts):
            text = opening + layout.head
            if self._shape.is_answer_free:
                start = self._rules.terminal(f"{_LEAD} {_spelled(text, name, is_loose=True)}")
            else:
                pieces = _JSON_PIECE.findall(fill(text, {"$name": name}))
                start = " ".join(signs.get(piece) or literal(piece) for piece in pieces)
            yield f"{start} {arguments} {self._terminal(layout.tail, name)}"

    def _terminal(self, text: str, name: str = "", lead: str = "") -> str:
        return self._rules.terminal(f"{lead} {_spelled(text, name)}") if text else ""


def _spelled(text: str, name: str, is_loose: bool = False) -> str:
    """A format's string in Lark. If loose, a space after a comma or colon is optional."""
    regexes = {hole: f"/{pattern}/" for hole, pattern in FREE_HOLES.items()}
    parts = HOLE.split(fill(text, {"$name": name}))
    if is_loose:
        regexes |= {", ": COMMA, ": ": COLON}
        parts = [piece for part in parts for piece in re.split("([,:] )", part)]
    return " ".join(regexes.get(part) or literal(part) for part in parts)
