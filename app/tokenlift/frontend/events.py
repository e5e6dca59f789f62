"""What `generate` yields: `Admitted`, `Started`, the `Delta`s of all choices, then `Finished`.

A request that asks for them also gets `Notice`s, at any time before its first `Delta`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenlift.protocol.request import Logprobs
from tokenlift.text.reply.parser import CallPiece, add_piece


class Usage(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int  # of the prompt tokens
    num_output_tokens: int
    num_accepted_drafts: int
    num_rejected_drafts: int


class Notice(NamedTuple):
    """How far the request has come, in the queue or in its prefill."""

    text: str


class Admitted(NamedTuple):
    """The Scheduler has granted the request, so it will no longer be refused for overload."""

    degradation: str | None  # the breaker's action, if that changed the request's sampling


class Started(NamedTuple):
    """A Decoder has produced the reply's first token."""

    fingerprint: str
    num_prompt_tokens: int


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs | None  # a prompt's first token has none
    text_offset: int


@dataclass(slots=True)
class Delta:
    """What one token adds to one choice. A whole reply is the same deltas, joined by `extend`."""

    index: int  # of the choice: prompt by prompt, n for each
    text: str = ""
    num_tokens: int = 0
    is_first: bool = False
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    scored: Sequence[ScoredToken] = ()
    finish: str | None = None  # stop, length, tool_calls or content_filter
    stop_string: str | None = None  # the one that ended the choice
    is_thinking: bool = False  # the token belongs to the thinking, or ends it
    num_cached_tokens: int = 0
    num_accepted_drafts: int = 0
    num_rejected_drafts: int = 0
    usage: Usage | None = None  # of the whole reply so far, if the request wants running usage

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.finish = later.finish
        if later.scored:
            self.scored = scored = self.scored if isinstance(self.scored, list) else []
            scored += later.scored
        if later.calls:
            self.calls = calls = list(self.calls)
            for piece in later.calls:
                add_piece(calls, piece)


class Finished(NamedTuple):
    """Every choice has ended. This comes in the same batch as the last `Delta`."""

    usage: Usage
    timings: dict[str, float]  # queue_ms, prefill_ms and decode_ms


Event = Notice | Admitted | Started | Delta | Finished
