"""What one request's reply may consist of. Its grammar and its parser both follow this."""

from dataclasses import dataclass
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
    is_answer_free: bool = True  # otherwise a grammar holds it, and all of its text counts
    # A model that has its tools' results goes on with prose, and a JSON schema rules that out. Left
    # with `{` or another call, it calls again for ever. So it may write a word, which is dropped.
    drops_first_word: bool = False

    @property
    def calls(self) -> CallFormat | None:
        return self.format.calls if self.tools else None

    @property
    def thought(self) -> Thought | None:
        """Unless the prompt has left it behind."""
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
        """Of calls that come first in what is generated, or first after the thought."""
        if not self.calls:
            return ()
        is_after_text = self.position == "in_answer" and self.calls.after_text
        return self.calls.after_text if is_after_text else self.calls.openings

    @property
    def bare_starts(self) -> list[BareStart]:
        """In channels, or beside a JSON answer, a sign is all that comes before the arguments."""
        found = []
        for opening in self.call_openings:
            if self.calls and (self.has_channels or not marker_of(opening)):
                for layout in self.calls.layouts:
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
