"""A choice's tokens as the client sees them: reasoning, content and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenlift.api.jobs import Job
from tokenlift.protocol import Request
from tokenlift.text.calls import CallParser, CallPiece
from tokenlift.text.phrases import Holdback, WordBan
from tokenlift.text.stream import TextStream
from tokenlift.text.thinking import follow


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
    def __init__(
        self, job: Job, request: Request, bans: Sequence[WordBan], strips_space: bool
    ) -> None:
        steering = job.steering
        self._thinking = request.thinking
        self._strips_space = strips_space and steering.is_text_free
        self._calls = steering.calls and CallParser(steering.calls)
        stops = job.stops if steering.is_text_free else ()
        # Calls are taken out of the answer, and stop strings are looked for in what is left.
        self._reasoning, self._answer = _Channel(bans), _Channel(bans)
        self._content = _Channel(bans, TextStream(stops, job.keeps_stop))

    @property
    def num_characters(self) -> int:
        return self._content.stream.num_characters

    def push(self, token: int | None, data: bytes, may_stop: bool, is_last: bool) -> Printed:
        if self._thinking:
            was_open = self._thinking.phase == "open"
            part, self._thinking = follow(self._thinking, token)
            if part != "answer":
                thought = data if part == "thought" else b""
                ends = is_last or (was_open and part == "tag")
                return Printed(reasoning=self._reasoning.push(thought, ends) if was_open else "")
        if self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        if not self._calls:
            return Printed(self._content.push(data, is_last, may_stop))
        had_calls = self._calls.num_calls
        text, calls = self._calls.push(self._answer.push(data, is_last), is_last)
        if not had_calls:
            text = self._content.push(text.encode(), is_last or bool(calls), may_stop)
        return Printed(text, calls=() if self._content.stream.has_stopped else calls)

    def finish_reason(self, finish: str | None) -> str | None:
        """From the engine's, if it has given one."""
        if self._content.has_dropped or self._answer.has_dropped or self._reasoning.has_dropped:
            return "length" if finish == "length" else "content_filter"
        if self._content.stream.has_stopped:
            return "stop"
        if finish in ("stop", "complete"):
            return "tool_calls" if self._calls and self._calls.num_calls else "stop"
        return finish
