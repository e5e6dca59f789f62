"""One choice of a reply: token ids in, text and a finish reason out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenlift.api.errors import ApiError
from tokenlift.api.jobs import Job
from tokenlift.api.printer import Printer
from tokenlift.protocol.request import Logprobs, Progress
from tokenlift.text.phrases import WordBan
from tokenlift.text.reply.parser import CallPiece, add_piece
from tokenlift.text.stream import TextStream
from tokenlift.text.vocabulary import Vocabulary


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None  # a prompt's first token has none
    text_offset: int


@dataclass(slots=True)
class Delta:
    """A piece of a choice. Streamed or not, a reply is made of the same pieces."""

    index: int
    is_first: bool = False
    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    scored: list[Scored] = field(default_factory=list)
    finish: str | None = None
    num_tokens: int = 0
    num_cached_tokens: int = 0
    num_accepted: int = 0  # drafts
    num_rejected: int = 0

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.scored += later.scored
        self.finish = later.finish
        if later.calls:
            self.calls = calls = list(self.calls)
            for piece in later.calls:
                add_piece(calls, piece)


class Choice:
    def __init__(self, job: Job, index: int, vocabulary: Vocabulary, bans: list[WordBan]) -> None:
        self.request = job.requests[index]
        self.output: list[int] = []
        self._index = index
        self._generates = job.generates
        self._echo = job.echoes[index // job.body.n] if job.echoes else ""
        self._vocabulary = vocabulary
        self._keeps_stop, self._skips_special = job.keeps_stop, job.skips_special
        strips_space = job.begins_reply and vocabulary.strips_first_space
        self._printer = Printer(job, bans, strips_space)
        # The parser needs these tags, and takes them out, whatever the request has printed.
        self._tags = "\0".join(job.steering.shape.format.text_markers())

    def advance(self, progress: Progress) -> list[Delta]:
        """A piece for each token, so that the pieces don't depend on what was drafted."""
        if progress.finish == "error":
            message = f"The request failed: {progress.error}."
            raise ApiError(message, status=500, code="generation_failed")
        first = Delta(self._index, is_first=not self.output, num_rejected=progress.num_rejected)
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
                offset = len(self._echo) + self._printer.num_characters
                delta.scored.append(Scored(token, progress.logprobs[i], offset))
            finish = progress.finish if i + 1 == len(progress.tokens) else None
            self.output.append(token)
            self._print(delta, token, finish)
            delta.num_tokens, delta.num_accepted = 1, int(i < progress.num_accepted)
            if delta.finish:
                break
        if not deltas:  # no token was left
            self._print(first, None, progress.finish)
        return deltas or [first]

    def _print(self, delta: Delta, token: int | None, finish: str | None) -> None:
        data = b""
        if token is not None and (finish != "stop" or self._keeps_stop):
            spelling = self._vocabulary.control_tokens.get(token)
            is_tag = spelling is not None and spelling in self._tags
            data = self._vocabulary.printed(token, None if is_tag else self._skips_special)
        may_stop = len(self.output) > self.request.sampling.min_tokens
        text, delta.reasoning, delta.calls = self._printer.push(
            data, may_stop, is_last=finish is not None
        )
        delta.text += text
        delta.finish = self._printer.finish_reason(finish)

    def _scored_prompt(self, progress: Progress) -> list[Scored]:
        prompt = self.request.prompt
        pieces = self._vocabulary.spell_out(prompt)
        if prompt[0] in self._vocabulary.control_tokens and not self._echo.startswith(
            pieces[0].decode()
        ):
            pieces[0] = b""  # a BOS that the tokenizer added is not in the echoed text
        scored, text = [], TextStream()
        all_logprobs = [None, *progress.prompt_logprobs]
        for token, piece, logprobs in zip(prompt, pieces, all_logprobs, strict=True):
            scored.append(Scored(token, logprobs, text.num_characters))
            text.push(piece)
        return scored
