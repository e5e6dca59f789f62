"""Turns one choice's token ids into what the client sees: reasoning, content and tool calls."""

from collections.abc import Sequence

from tokenlift.frontend.events import Delta, ScoredToken
from tokenlift.frontend.prepare import PreparedRequest
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.request import Progress
from tokenlift.text.detokenizer import Detokenizer
from tokenlift.text.phrases import Holdback, WordBan
from tokenlift.text.reply.parser import CallPiece, ReplyParser
from tokenlift.text.vocabulary import Vocabulary

_BYTES_PER_TEXT, _BYTES_PER_LOGPROB = 16, 150


def make_choices(prepared: PreparedRequest, model: ServedModel) -> list["Choice"]:
    requests = prepared.engine_requests
    n = len(requests) // len(prepared.echoes)
    prints_differently = prepared.keeps_stop or prepared.skips_special_tokens is not None
    bans = [model.output_bans(request, prints_differently) for request in requests[::n]]
    return [
        Choice(prepared, index, model.vocabulary, prepared.echoes[index // n], bans[index // n])
        for index in range(len(requests))
    ]


class Choice:
    """One of a reply's choices: the engine's progress in, deltas out."""

    def __init__(
        self,
        prepared: PreparedRequest,
        index: int,
        vocabulary: Vocabulary,
        echo: str,
        bans: Sequence[WordBan],
    ) -> None:
        self.request = prepared.engine_requests[index]
        self._index, self._vocabulary, self._echo = index, vocabulary, echo
        self._generates, self._keeps_stop = prepared.generates, prepared.keeps_stop
        self._skips_special = prepared.skips_special_tokens
        self._stop_strings = prepared.stop_strings
        self._num_output_tokens = 0
        strips_space = prepared.begins_reply and vocabulary.strips_first_space
        self._parser = OutputParser(prepared, bans, strips_space)
        self._plain = self._parser.plain_detokenizer
        # The parser needs these tags and removes them, so they print even if the request skips
        # special tokens.
        self._tags = "\0".join(prepared.constraints.shape.format.text_markers())
        # Estimates of the memory that its reply takes, until that has been sent.
        sampling = self.request.sampling
        num_logprobs = 0 if sampling.num_logprobs is None else 2 + sampling.num_logprobs
        self.bytes_per_token = _BYTES_PER_TEXT + num_logprobs * _BYTES_PER_LOGPROB
        self.first_bytes = len(echo) * (1 if echo.isascii() else len(r"\u0000"))
        self.first_bytes += self.bytes_per_token * len(self.request.prompt) * sampling.score_prompt

    def advance_by_one(self, token: int) -> Delta:
        """The short way for most steps: one token, neither first nor last, with no logprobs."""
        self._num_output_tokens += 1
        if self._plain and token not in self._vocabulary.control_tokens:
            return Delta(self._index, self._plain.push(self._vocabulary.bytes_of[token]), 1)
        self._add_token(delta := Delta(self._index, "", 1), token, None)
        return delta

    def advance(self, progress: Progress) -> list[Delta]:
        """Gives one delta for each token, so that the deltas don't depend on what was drafted."""
        first = Delta(self._index, is_first=not self._num_output_tokens)
        first.num_rejected_drafts = progress.num_rejected
        if first.is_first:
            first.num_cached_tokens = progress.num_cached_tokens
            first.text = self._echo
            if self.request.sampling.score_prompt:
                first.scored = self._scored_prompt(progress)
        if not self._generates:
            first.finish = "length"
            return [first]

        deltas = []
        for i, token in enumerate(progress.tokens):
            deltas.append(delta := Delta(self._index) if i else first)
            if progress.logprobs:
                offset = len(self._echo) + self._parser.num_characters
                delta.scored = [*delta.scored, ScoredToken(token, progress.logprobs[i], offset)]
            finish = progress.finish if i + 1 == len(progress.tokens) else None
            self._num_output_tokens += 1
            self._add_token(delta, token, finish)
            delta.num_tokens, delta.num_accepted_drafts = 1, int(i < progress.num_accepted)
            if delta.finish:
                break
        if not deltas:  # the choice ended without a token, as when the masks allow none
            self._add_token(first, None, progress.finish)
        return deltas or [first]

    def _add_token(self, delta: Delta, token: int | None, finish: str | None) -> None:
        data = b""
        if token is not None and (finish != "stop" or self._keeps_stop):
            data = self._vocabulary.bytes_of[token]
            spelling = self._vocabulary.control_tokens.get(token)
            if spelling is not None and spelling not in self._tags:
                data = self._vocabulary.printed(token, self._skips_special)
        may_stop = self._num_output_tokens > self.request.sampling.min_tokens
        was_thinking = self._parser.is_thinking
        text, delta.reasoning, delta.calls = self._parser.push(data, may_stop, finish is not None)
        delta.text += text
        delta.is_thinking = was_thinking or self._parser.is_thinking or bool(delta.reasoning)
        delta.finish = self._parser.finish_reason(finish)
        if delta.finish == "stop":
            delta.stop_string = self._parser.stop_string or self._stop_string_of(token)

    def _stop_string_of(self, token: int | None) -> str | None:
        """A stop string that spells a control token is matched by the engine, as that token."""
        spelling = None if token is None else self._vocabulary.control_tokens.get(token)
        return spelling if spelling in self._stop_strings else None

    def _scored_prompt(self, progress: Progress) -> list[ScoredToken]:
        prompt = self.request.prompt
        pieces = list(self._vocabulary.spell_out(prompt))
        if prompt[0] in self._vocabulary.control_tokens and not self._echo.startswith(
            pieces[0].decode()
        ):
            pieces[0] = b""  # a BOS that the tokenizer added is not in the echoed text
        scored, detokenizer = [], Detokenizer()
        all_logprobs = [None, *progress.prompt_logprobs]
        for token, piece, logprobs in zip(prompt, pieces, all_logprobs, strict=True):
            scored.append(ScoredToken(token, logprobs, detokenizer.num_characters))
            detokenizer.push(piece)
        return scored


class OutputParser:
    """Splits a choice's bytes into their parts, and applies stop strings and bans to those."""

    def __init__(
        self, prepared: PreparedRequest, bans: Sequence[WordBan], strips_space: bool
    ) -> None:
        shape, is_text_free = prepared.constraints.shape, prepared.constraints.is_text_free
        self._strips_space = strips_space and is_text_free
        self._reply_parser = ReplyParser(shape) if shape.needs_parser else None
        # Bans apply to the raw text and to each part. Stop strings apply to the content alone.
        stops = prepared.stop_strings if is_text_free else ()
        self._raw, self._reasoning = _TextFilter(bans), _TextFilter(bans)
        self._content = _TextFilter(bans, Detokenizer(stops, prepared.keeps_stop))
        # With nothing to parse or to stop at, this does all the work after the first token.
        is_plain = not (self._reply_parser or bans or stops)
        self.plain_detokenizer = self._content.detokenizer if is_plain else None

    @property
    def num_characters(self) -> int:
        return self._content.detokenizer.num_characters

    @property
    def is_thinking(self) -> bool:
        return self._reply_parser is not None and self._reply_parser.is_thinking

    @property
    def stop_string(self) -> str | None:
        return self._content.detokenizer.stop

    def push(
        self, data: bytes, may_stop: bool, is_last: bool
    ) -> tuple[str, str, Sequence[CallPiece]]:
        """The content, reasoning and calls that these bytes release."""
        if self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        if not (parser := self._reply_parser):
            return self._content.push(data, is_last, may_stop), "", ()
        had_calls = parser.num_calls
        parsed = parser.push(self._raw.push(data, is_last), is_last)
        reasoning = self._reasoning.push(
            parsed.reasoning.encode(), is_last or not parser.is_thinking
        )
        text = ""
        if not had_calls:
            text = self._content.push(
                parsed.content.encode(), is_last or bool(parsed.calls), may_stop
            )
        has_stopped = self._content.detokenizer.has_stopped
        return text, reasoning, () if has_stopped else parsed.calls

    def finish_reason(self, engine_finish: str | None) -> str | None:
        """A ban or a stop string can end a choice before the engine has."""
        if self._content.has_dropped or self._raw.has_dropped or self._reasoning.has_dropped:
            return "length" if engine_finish == "length" else "content_filter"
        if self._content.detokenizer.has_stopped:
            return "stop"
        if engine_finish in ("stop", "complete"):
            return "tool_calls" if self._reply_parser and self._reply_parser.num_calls else "stop"
        return engine_finish


class _TextFilter:
    """Takes bytes, and releases the text that can't be part of a stop string or a banned phrase."""

    def __init__(self, bans: Sequence[WordBan], detokenizer: Detokenizer | None = None) -> None:
        self.detokenizer = detokenizer or Detokenizer()
        self.has_dropped = False  # a banned phrase, which ends the choice
        self._holdbacks = [Holdback(*ban) for ban in bans]

    def push(self, data: bytes, is_last: bool, may_stop: bool = True) -> str:
        text = self.detokenizer.push(data, may_stop, is_last)
        for holdback in self._holdbacks:
            text = holdback.push(text, is_last or self.detokenizer.has_stopped or self.has_dropped)
            self.has_dropped |= holdback.has_dropped
        return text
