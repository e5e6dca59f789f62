"""What one request's reply may consist of. Its grammar and its parser are both built from this."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenlift.text.reply.format import (
    CallFormat,
    Layout,
    Position,
    ReplyFormat,
    Thought,
    marker_of,
)
from tokenlift.text.reply.tools import Tool
from tokenlift.text.schema.branches import Schema
from tokenlift.text.schema.keywords import NOTHING, Node


class BareStart(NamedTuple):
    """A way to begin calls that has no marker. Its `sign` commits the reply to a call."""

    sign: str
    opening: str
    layout: Layout


@dataclass(frozen=True)
class ReplyShape:
    format: ReplyFormat
    position: Position = "start"
    tools: tuple[Tool, ...] = ()
    is_call_required: bool = False
    is_parallel: bool = True
    is_answer_free: bool = True  # if not, a grammar constrains it and none of it is trimmed
    # A model that has its tools' results goes on with prose, and a JSON schema rules that out. Left
    # with `{` or another call, it calls again for ever. So it may write a word, which is dropped.
    drops_first_word: bool = False
    # Beside a JSON answer, calls can't begin bare in these layouts: an answer may begin so too.
    ambiguous_layouts: tuple[Layout, ...] = ()

    @property
    def calls(self) -> CallFormat | None:
        return self.format.calls if self.tools else None

    @property
    def thought(self) -> Thought | None:
        """The thinking tags, or None if the prompt already ends past the thinking."""
        return self.format.thought if self.position in ("start", "in_thought") else None

    @property
    def answer_openings(self) -> list[str]:
        return (
            [] if self.position == "in_answer" else list(filter(None, self.format.answer_openings))
        )

    @property
    def needs_parser(self) -> bool:
        has_tags = self.answer_openings or self.format.answer_closing
        return bool(self.calls or self.thought or has_tags or self.position == "after_thought")

    @property
    def has_channels(self) -> bool:
        return self.format.has_channels and self.position != "in_answer"

    @property
    def call_openings(self) -> tuple[str, ...]:
        """The openings of calls that begin the output, or that directly follow the thinking."""
        if not self.calls:
            return ()
        is_after_text = self.position == "in_answer" and self.calls.after_text
        return self.calls.after_text if is_after_text else self.calls.openings

    @property
    def bare_starts(self) -> list[BareStart]:
        """A sign usually ends just after the tool's name.

        With channels, or beside a JSON answer, it is all the text before the arguments.
        """
        found = []
        for opening in self.call_openings:
            if self.calls and (self.has_channels or not marker_of(opening)):
                for layout in self.calls.layouts:
                    if layout in self.ambiguous_layouts and is_like_json(opening + layout.head):
                        continue
                    sign = opening + layout.head
                    before, name, after = sign.partition("$name")
                    if self.is_answer_free and not self.has_channels:
                        sign = before + name + after[:1]
                    found.append(BareStart(sign, opening, layout))
        return found

    @property
    def markers_in_text(self) -> dict[str, list[str]]:
        """Each marker that ends the answer's text for calls, with the openings that it begins."""
        found: dict[str, list[str]] = {}
        for opening in self.calls.after_text if self.calls else ():
            found.setdefault(marker_of(opening), []).append(opening)
        return found


def is_like_json(start: str) -> bool:
    return start.startswith(("{", "["))


def beside_json(shape: ReplyShape, answer: Schema, has_results: bool) -> ReplyShape:
    """The shape of a reply that is either calls or an answer that follows the schema."""
    assert shape.calls
    found = answer.branches(answer.root)
    starts = [(o + one.head, one) for o in shape.call_openings for one in shape.calls.layouts]
    ambiguous = [
        layout
        for start, layout in starts
        if is_like_json(start) and any(_may_begin(branch, start) for branch in found)
    ]
    # A first word is dropped only before a bracket, since a bare `true` could be the answer.
    is_bracketed = {branch["type"] for branch in found} <= {"object", "array"}
    return replace(
        shape,
        is_answer_free=False,
        drops_first_word=is_bracketed and has_results and not shape.is_call_required,
        ambiguous_layouts=() if shape.is_call_required else tuple(ambiguous),
    )


def _may_begin(branch: Node, start: str) -> bool:
    """Whether a value of the branch, with its properties in order, may have the keys of `start`."""
    if branch["type"] != ("object" if start[0] == "{" else "array"):
        return False
    if branch["type"] == "array" or branch.keys() & {"patternProperties", "allOf"}:
        return True
    listed, required = list(branch.get("properties", ())), branch.get("required", ())
    listed += [key for key in required if key not in listed]
    for key in re.findall(r'"([^"]*)":', start):
        if key not in listed and branch.get("additionalProperties") == NOTHING:
            return False
        count = listed.index(key) if key in listed else len(listed)
        if any(skipped in required for skipped in listed[:count]):
            return False
        listed = listed[count + 1 :]
    return True
