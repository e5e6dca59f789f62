"""What Responses and Messages share: a reply of blocks, which are thinking, text and calls."""

import base64
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenlift.api.dialects.base import Json, ReplyWriter
from tokenlift.frontend.events import Admitted, Delta, Event, Finished, Started, Usage
from tokenlift.frontend.request import Message

BlockKind = Literal["thinking", "text", "call"]

_THINKING_PREFIX = "tokenlift."


def encode_thinking(text: str) -> str:
    """For the opaque field in which a client hands thinking back. Nothing is encrypted."""
    return _THINKING_PREFIX + base64.b64encode(text.encode()).decode()


def decode_thinking(opaque: str) -> str:
    """Empty if the field is from another server."""
    if not opaque.startswith(_THINKING_PREFIX):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_THINKING_PREFIX), validate=True).decode()
    except ValueError:
        return ""


def joined_turn(pieces: Sequence[Message]) -> Message:
    """An earlier turn of the assistant, from a message for each of its blocks."""
    texts = [piece.content for piece in pieces if piece.content is not None]
    return Message(
        "assistant",
        "\n".join(texts) if texts else None,
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
    )


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ReplyWriter):
    """Sorts a reply's deltas into blocks, and tells its subclass as each opens, grows and closes.

    A whole reply takes the same steps, and only makes no frames, so the two can't differ.
    """

    def __init__(self, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self._frames: list[str] = []
        self._block: Block | None = None
        self._extensions: Json = {}  # Tokenlift's own fields of the reply
        self._usage = Usage(0, 0, 0, 0, 0)
        self._num_tokens = self._num_thinking_tokens = 0
        self._last_delta = Delta(0)

    def frames(self, events: list[Event]) -> str:
        for event in events:
            if isinstance(event, Delta):
                self._add_delta(event)
            elif isinstance(event, Admitted):
                if event.degradation:
                    self._extensions["degraded"] = event.degradation
                self._on_admitted()
            elif isinstance(event, Started):
                self._extensions["system_fingerprint"] = event.fingerprint
                self._usage = self._usage._replace(num_prompt_tokens=event.num_prompt_tokens)
            elif isinstance(event, Finished):
                self._usage, self._extensions["timings"] = event
                self._close(self._block or self._begin("text"), is_whole=not self._is_cut_short)
        return self._take_frames()

    def add(self, events: list[Event]) -> None:
        self.frames(events)

    def _on_admitted(self) -> None:
        """The request has left the queue."""

    def _on_first_token(self) -> None:
        """The prompt's usage is known from here on."""

    def _text_of(self, piece: str) -> str:
        """What the open block gains from a piece that the model wrote."""
        return piece

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _emit_piece(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block, is_whole: bool) -> None: ...

    @property
    def _is_cut_short(self) -> bool:
        return self._last_delta.finish in ("length", "content_filter")

    def _take_frames(self) -> str:
        frames, self._frames = self._frames, []
        return "".join(frames)

    def _add_delta(self, delta: Delta) -> None:
        self._last_delta = delta
        self._num_tokens += delta.num_tokens
        if delta.is_thinking:  # thinking comes first, so its opening tag has been counted
            self._num_thinking_tokens = self._num_tokens
        if delta.is_first:
            self._usage = self._usage._replace(num_cached_tokens=delta.num_cached_tokens)
            self._on_first_token()
        if delta.reasoning:
            self._add_piece("thinking", delta.reasoning)
        if delta.text:
            self._add_piece("text", delta.text)
        for piece in delta.calls:
            if piece.name is not None:
                self._begin("call", piece.name)
            if piece.arguments:
                self._add_piece("call", piece.arguments)

    def _add_piece(self, kind: BlockKind, piece: str) -> None:
        block = self._block if self._block and self._block.kind == kind else self._begin(kind)
        block.pieces.append(piece := self._text_of(piece))
        if piece and self.is_streamed:
            self._emit_piece(block, piece)

    def _begin(self, kind: BlockKind, tool_name: str = "") -> Block:
        if last := self._block:
            self._close(last, is_whole=True)
        block = self._block = Block(last.index + 1 if last else 0, kind, tool_name)
        self._open(block)
        return block
