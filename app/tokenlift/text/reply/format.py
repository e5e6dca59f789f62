"""A model's reply format, as data. The parser and the grammar are both made from it.

Its strings may have holes: `$name` for a tool's name, `$key` for an argument's, and `$id` and
`$index` for what a model writes to tell its calls apart.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenlift.text.schema.merging import type_of
from tokenlift.text.schema.notation import JSON, Notation

HOLE = re.compile(r"(\$(?:name|key|id|index))")
FREE_HOLES = {"$id": "[A-Za-z0-9_-]{1,64}", "$index": "[0-9]{1,4}"}  # as regexes
TAG = re.compile(r"<[^<>\s$]+>|\[/?[A-Z][A-Z_ ]*\]")

# Where the prompt leaves a reply: before or inside its thinking, after it, or inside its answer.
Position = Literal["start", "in_thought", "after_thought", "in_answer"]


class Call(NamedTuple):
    name: str
    arguments: Any


class Thought(NamedTuple):
    opening: str
    closing: str
    gap: str = "\n"  # between the closing and the answer
    lead: str = ""  # whitespace that the template puts before the opening


@dataclass(frozen=True)
class Tags:
    """A tag for each argument. A string stands in it as it is, and another value in `notation`."""

    openings: Mapping[str, str] = field(hash=False)  # by the value's JSON type
    closing: str
    gap: str = ""  # whitespace that may stand between the tags
    wrapper: tuple[str, str] | None = None  # may stand around a string, as CDATA does

    @property
    def says_type(self) -> bool:
        return self.openings["string"] != self.openings["integer"]


class Layout(NamedTuple):
    """What stands before and after one call's arguments."""

    head: str
    tail: str = ""


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening call (separator call)* closing`, and a call is `head arguments tail`."""

    openings: tuple[str, ...]
    layouts: tuple[Layout, ...]
    separator: str | None  # None if a turn has one call at most
    closing: str = ""
    after_text: tuple[str, ...] = ()  # the openings of calls that follow an answer's text
    notation: Notation = JSON
    arguments: Tags | Literal["object", "keywords"] = "object"  # {"a": 1}, or (a=1)

    def write(self, calls: list[Call], is_after_text: bool = False) -> str:
        opening = (self.after_text if is_after_text else self.openings)[0]
        (head, tail), text = self.layouts[0], ""
        for index, (name, arguments) in enumerate(calls):
            holes = {"$name": name, "$index": str(index), "$id": f"call{index:05}"}
            before = opening if index == 0 else self.separator or opening
            text += (
                fill(before + head, holes) + self._write_arguments(arguments) + fill(tail, holes)
            )
        return text + fill(self.closing, holes)

    def _write_arguments(self, arguments: Any) -> str:
        write, tags = self.notation.write, self.arguments
        if not isinstance(arguments, dict):  # a client may replay anything
            return arguments if isinstance(arguments, str) else json.dumps(arguments)
        if isinstance(tags, Tags):
            return "".join(
                tags.gap
                + fill(tags.openings[type_of(value)], {"$key": key})
                + (value if isinstance(value, str) else write(value))
                + tags.closing
                for key, value in arguments.items()
            )
        if tags == "keywords":
            return f"({', '.join(f'{key}={write(value)}' for key, value in arguments.items())})"
        return write(arguments)


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is a thought, an answer and calls, in that order. Any of them may be missing."""

    name: str = "none"  # names the syntax of its calls
    thought: Thought | None = None
    answer_openings: tuple[str, ...] = ()
    answer_closing: str = ""
    calls: CallFormat | None = None
    ends: tuple[str, ...] = ()  # the tokens that end a turn

    @property
    def has_channels(self) -> bool:
        """Whether each part of a reply begins by saying what it is."""
        return bool(self.answer_openings) and "" not in self.answer_openings

    def text_markers(self) -> Iterator[str]:
        """The strings that stand around the thinking and around the answer."""
        yield from self.thought or ()
        yield from (*self.answer_openings, self.answer_closing)

    def markers(self) -> Iterator[str]:
        yield from self.text_markers()
        if calls := self.calls:
            yield from (*calls.openings, *calls.after_text, calls.separator or "", calls.closing)
            yield from (text for layout in calls.layouts for text in layout)
            yield calls.notation.quote
            if isinstance(calls.arguments, Tags):
                yield from (*calls.arguments.openings.values(), calls.arguments.closing)

    def position_after(self, prompt_end: str) -> Position:
        """Where a new reply starts. A template may open the thinking, or close it to skip it."""
        end = prompt_end.rstrip()
        if end.endswith(tuple(filter(None, map(str.rstrip, self.answer_openings)))):
            return "in_answer"
        if not (thought := self.thought):
            return "start"
        if end.endswith(thought.closing):
            # Between channels, the closing is also what ends the user's message.
            before = end.removesuffix(thought.closing).rstrip()
            if not self.has_channels or before.endswith(thought.opening):
                return "after_thought"
        return "in_thought" if end.endswith(thought.opening) else "start"

    def position_within(self, begun: str) -> Position:
        """Where a continued reply starts. `begun` is the part of it that the prompt has."""
        if self.thought and begun.rfind(self.thought.opening) > begun.rfind(self.thought.closing):
            return "in_thought"
        return "in_answer"


def fill(text: str, holes: Mapping[str, str]) -> str:
    return HOLE.sub(lambda hole: holes.get(hole[0], hole[0]), text)


def marker_of(opening: str) -> str:
    """The start of a call's opening that tells it from plain text. Empty for bare JSON."""
    if tag := TAG.match(opening):
        return tag[0]
    start = HOLE.split(opening)[0].strip()
    return "" if start.startswith(("{", "[")) else start
