"""Splits a reply into its thinking, its content and its tool calls, as it arrives.

The model's CallFormat says how it writes a call. In the Hermes format, for example:

    <tool_call>\\n    {"name": "$name", "arguments":    {"city": "Oslo"}    }\\n</tool_call>
    an opening       a layout's head                   the arguments       its tail

`$name` is a hole, which matches the name of any tool of the request. A format may put it in the
tail instead. A format with no opening marker has "bare starts": text that is a sign of a call.

Each method is a generator, a `Reading`, that yields when it needs more text than has arrived.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenlift.text.reply.arguments import read_arguments
from tokenlift.text.reply.format import CallFormat, Thought, marker_of
from tokenlift.text.reply.scanner import Pattern, Reading, Scanner, compiled, one_of
from tokenlift.text.reply.shape import ReplyShape

_LEAD = r"\s{0,4}"  # before a tag that begins a part
_NEWLINES = r"\n{0,4}"
_NEVER = compiled("(?!)")  # to take all text, until the reply ends
_WORD = compiled(r"[\p{L}*#]*\s*")


class CallPiece(NamedTuple):
    number: int  # of the call in its reply
    name: str | None  # set only in a call's first piece
    arguments: str


def add_piece(calls: list[CallPiece], piece: CallPiece) -> None:
    if piece.name is None and calls:  # the piece continues the last call
        last = calls.pop()
        piece = last._replace(arguments=last.arguments + piece.arguments)
    calls.append(piece)


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)

    def extend(self, later: "Parsed") -> None:
        self.reasoning += later.reasoning
        self.content += later.content
        for piece in later.calls:
            add_piece(self.calls, piece)


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.num_calls = 0
        self.is_thinking = False
        self._shape = shape
        self._tools = {tool.name: tool for tool in shape.tools}
        self._holes = {"$name": f"(?P<name>{one_of(self._tools)})"}
        self._scanner, self._parsed = Scanner(), Parsed()
        self._reading = self._reply()

    def push(self, text: str, is_last: bool = False) -> Parsed:
        self._scanner.text += text
        self._scanner.has_ended = is_last
        next(self._reading, None)
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    def _reply(self) -> Reading[None]:
        shape, scanner = self._shape, self._scanner
        has_thought = shape.position == "after_thought"
        if shape.thought:
            has_thought = yield from self._thought(shape.thought)
        if (yield from self._starts_calls()):
            return (yield from self._calls(shape.call_openings))
        opened = shape.answer_openings and (yield from self._take(_LEAD, shape.answer_openings))
        if shape.is_answer_free and has_thought and not opened:
            yield from scanner.take(compiled(_NEWLINES))
        if shape.drops_first_word:
            yield from scanner.take(_WORD)
        if not shape.is_answer_free:
            yield from scanner.take_until(_NEVER, self._add_content)
        elif (yield from self._text()):
            assert shape.calls
            yield from self._calls(shape.calls.after_text)

    def _thought(self, thought: Thought) -> Reading[bool]:
        """Reads the thinking, and says whether there was any. A model may write only its end."""
        shape, scanner = self._shape, self._scanner
        is_open = shape.position == "in_thought"
        if not is_open and not (yield from scanner.peek(self._pattern(_LEAD, thought[:2]))):
            return False
        closing = self._pattern(_NEWLINES, [thought.closing])
        while is_open or (yield from self._take(_LEAD, [thought.opening])):
            self.is_thinking = True
            yield from scanner.take(compiled(_NEWLINES))
            yield from scanner.take_until(closing, self._add_reasoning)
            self.is_thinking = is_open = False
            if not shape.has_channels:  # with channels, one thought may follow another
                break
            yield from scanner.take(closing)
        yield from self._take(_LEAD, [thought.closing] * (not shape.has_channels))
        if not shape.is_answer_free:
            yield from self._take("", [thought.gap])
        return True

    def _starts_calls(self) -> Reading[bool]:
        shape = self._shape
        if not shape.calls or shape.is_call_required:
            return shape.is_call_required
        signs = [one_of((start.sign for start in shape.bare_starts), self._holes)]
        if not shape.has_channels:
            signs.append(one_of(filter(None, map(marker_of, shape.call_openings))))
        return bool((yield from self._scanner.peek(compiled(f"{_LEAD}(?:{'|'.join(signs)})"))))

    def _text(self) -> Reading[bool]:
        """Reads the answer, and says whether calls follow it."""
        shape, scanner = self._shape, self._scanner
        markers, closing = shape.markers_in_text, shape.format.answer_closing
        stop = self._pattern(_NEWLINES, filter(None, [*markers, closing]))
        after_text = [opening for openings in markers.values() for opening in openings]
        heads = [layout.head for layout in shape.calls.layouts] if shape.calls else []
        call = compiled(_NEWLINES + one_of(after_text, self._holes) + one_of(heads, self._holes))
        while (yield from scanner.take_until(stop, self._add_content)):
            if (yield from scanner.peek(call)):
                return True
            if not (closing and (yield from self._take(_NEWLINES, [closing]))):
                return True  # the calls were cut short
        return False

    def _calls(self, openings: Iterable[str]) -> Reading[None]:
        form = self._shape.calls
        assert form
        before = _LEAD + one_of(openings, self._holes)
        while (yield from self._call(form, before)) and form.separator is not None:
            before = one_of([form.separator], self._holes)
        yield from self._scanner.take_until(_NEVER, lambda _: None)

    def _call(self, form: CallFormat, before: str) -> Reading[bool]:
        heads = one_of((layout.head for layout in form.layouts), self._holes)
        yield from self._scanner.peek(pattern := compiled(before + heads))
        if self._scanner.is_cut_short(pattern):  # one tool's name may be the start of another's
            return False
        if not (head := (yield from self._scanner.take(pattern))):
            return False
        name, held = head.groupdict().get("name"), list[str]()
        if name:
            self._begin_call(name)
        emit = self._add_arguments if name else held.append
        if not (yield from read_arguments(self._scanner, form, self._tools.get(name or ""), emit)):
            return False
        tails = one_of((layout.tail for layout in form.layouts), self._holes)
        tail = yield from self._scanner.take(compiled(tails))
        if tail and not name:
            self._begin_call(tail["name"])
            self._add_arguments("".join(held))
        return bool(tail)

    def _pattern(self, lead: str, texts: Iterable[str]) -> Pattern:
        return compiled(lead + one_of(texts))

    def _take(self, lead: str, texts: Iterable[str]) -> Reading[bool]:
        return bool((yield from self._scanner.take(self._pattern(lead, texts))))

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parsed.content += text

    def _begin_call(self, name: str) -> None:
        add_piece(self._parsed.calls, CallPiece(self.num_calls, name, ""))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            add_piece(self._parsed.calls, CallPiece(self.num_calls - 1, None, text))
