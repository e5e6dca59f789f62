"""A choice's tokens as the client sees them: reasoning, content and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenlift.api.jobs import Job
from tokenlift.text.phrases import Holdback, WordBan
from tokenlift.text.reply.parser import CallPiece, ReplyParser
from tokenlift.text.stream import TextStream


class Printed(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()


class _Channel:
    """Bytes in, and the text out that is safe from stop strings and from bans."""

    def __init__(self, bans: Sequence[WordBan], stream: TextStream | None = None) -> None:
        self.stream = stream or TextStream()
        self.has_dropped = False
        self._holdbacks = [Holdback(*ban) for ban in bans]

    def push(self, data: bytes, is_last: bool, may_stop: bool = True) -> str:
        text = self.stream.push(data, may_stop, is_last)
        for holdback in self._holdbacks:
            text = holdback.push(text, is_last or self.stream.has_stopped or self.has_dropped)
            self.has_dropped |= holdback.has_dropped
        return text


class Printer:
    def __init__(self, job: Job, bans: Sequence[WordBan], strips_space: bool) -> None:
        steering = job.steering
        self._strips_space = strips_space and steering.is_text_free
        self._parser = ReplyParser(steering.shape) if steering.shape.needs_parser else None
        stops = job.stops if steering.is_text_free else ()
        # Thinking and calls are taken out, and stop strings are looked for in the rest.
        self._whole, self._reasoning = _Channel(bans), _Channel(bans)
        self._content = _Channel(bans, TextStream(stops, job.keeps_stop))

    @property
    def num_characters(self) -> int:
        return self._content.stream.num_characters

    def push(self, data: bytes, may_stop: bool, is_last: bool) -> Printed:
        if self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        if not (parser := self._parser):
            return Printed(self._content.push(data, is_last, may_stop))
        had_calls = parser.num_calls
        parsed = parser.push(self._whole.push(data, is_last), is_last)
        reasoning = self._reasoning.push(
            parsed.reasoning.encode(), is_last or not parser.is_thinking
        )
        text = ""
        if not had_calls:
            text = self._content.push(
                parsed.content.encode(), is_last or bool(parsed.calls), may_stop
            )
        return Printed(text, reasoning, () if self._content.stream.has_stopped else parsed.calls)

    def finish_reason(self, finish: str | None) -> str | None:
        """From the engine's, if it has given one."""
        if self._content.has_dropped or self._whole.has_dropped or self._reasoning.has_dropped:
            return "length" if finish == "length" else "content_filter"
        if self._content.stream.has_stopped:
            return "stop"
        if finish in ("stop", "complete"):
            return "tool_calls" if self._parser and self._parser.num_calls else "stop"
        return finish
