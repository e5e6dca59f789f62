"""A request inside the engine, and the pieces of it that a step computes."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenlift.protocol.prefix_hash import PrefixHashes
from tokenlift.protocol.request import Finish, Logprobs, Progress, Request

log = logging.getLogger(__name__)

NO_FINITE_LOGIT = "the model gave no finite logit to choose from"


class GrammarTooComplex(Exception):
    """A request's grammar needs more work for one token than is allowed."""


class SharedLexerFailed(Exception):
    """Another request with the same grammar may be the cause, so this one gets another attempt."""


def failure(request_id: str, error: Exception) -> Progress:
    """The progress of a request that has met an error. The server's own errors are logged."""
    if isinstance(error, SharedLexerFailed):
        return Progress(request_id, (), "requeued")
    if isinstance(error, GrammarTooComplex):
        return Progress(request_id, (), "error", error=str(error), is_grammars_fault=True)
    log.error("Request %s failed", request_id, exc_info=error)
    return Progress(request_id, (), "error", error=str(error) or repr(error))


class Sample(NamedTuple):
    token: int  # negative if none could be chosen
    logprobs: Logprobs | None = None
    is_dead_end: bool = False  # because none was allowed


class Constraint(Protocol):
    """A state machine over a reply's tokens."""

    @property
    def is_satisfied(self) -> bool:
        """The reply so far would be a whole one."""

    @property
    def is_complete(self) -> bool:
        """No token may follow the reply."""

    @property
    def is_ready(self) -> bool:
        """Its next mask can be had without delaying a step."""

    @property
    def may_overlap(self) -> bool:
        """Its masks are fast enough to schedule a step before the last token is known."""

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        """A bit for each token that may come next, then the same after each of the drafts.

        It may end at a draft that it forbids, since no later sample can count.
        """

    def num_allowed(self, drafts: list[int]) -> int: ...

    def forced(self) -> list[int]:
        """The next tokens, as far as it leaves no choice."""

    def advance(self, token: int) -> None: ...


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one group of the KV cache, in the order of their positions."""

    pages: list[int] = field(default_factory=list)
    num_freed: int = 0  # leading pages that have left the window; their entries are NO_PAGE
    num_sent: int = 0  # leading pages that the worker's table is known to have
    # These two are for recurrent layers, which keep only some of their pages in the cache.
    num_common: int = 0  # leading pages that other requests have had too
    latest_hash: bytes = b""  # of the last page that it has published, checkpoints aside


class Sequence:
    """A request's tokens, and a count of those whose keys and values are in the cache.

    Each step computes some of the rest. Prefill and decoding differ only in how many are left.
    """

    def __init__(
        self,
        request: Request,
        page_size: int,
        arrived_at: float,
        constraints: Iterable[Constraint] = (),
    ) -> None:
        self.request = request
        self.constraints = list(constraints)
        self.is_beam = request.search is not None  # its tokens are chosen for it, between steps
        self.arrived_at = arrived_at
        self.tokens = [*request.prompt, *request.output]
        self.max_length = len(request.prompt) + request.sampling.max_tokens
        self.num_computed = 0
        self.num_launched = 0  # computed, or part of a step in flight
        self.num_output_placeholders = 0  # tokens that steps in flight are choosing, at most
        self.num_draft_computed = 0  # in the draft model's cache
        self.num_cached = 0  # prompt tokens that another request computed
        self.was_preempted = False
        self.has_ended = False

        self.row = -1  # in the runner's state, while running
        self.tables: list[PageTable] = []  # one for each cache group, while running
        self.num_slots = 0  # leading positions that every group has given a page
        self.has_unsent_pages = False
        self.is_row_written = False

        self._page_size = page_size
        self._unverified: list[int] = []  # the drafts of its latest chunk, while that is in flight
        self._has_no_next_token = False
        self._hashes = PrefixHashes(request.cache_scope, page_size)
        self._prompt_logprobs: list[Logprobs] = []
        self._is_scoring = request.sampling.score_prompt and not request.output

    @property
    def num_unscheduled(self) -> int:
        """The tokens that no step has taken yet. The next one is sampled after the last."""
        length = len(self.tokens) + self.num_output_placeholders
        return length - self.num_launched if length < self.max_length else 0

    @property
    def num_computable(self) -> int:
        """The uncomputed tokens that have slots in the cache."""
        return min(self.num_unscheduled, self.num_slots - self.num_launched)

    @property
    def is_in_flight(self) -> bool:
        return self.num_launched > self.num_computed

    @property
    def is_ready(self) -> bool:
        return not self.constraints or all(
            one.may_overlap if self.num_output_placeholders else one.is_ready
            for one in self.constraints
        )

    @property
    def is_paused(self) -> bool:
        """A beam that waits for the others of its search."""
        return self.is_beam and self.num_computed == len(self.tokens)

    @property
    def batch_limit(self) -> float:
        """Finite while its request is in quarantine. A beam's lasts, since it sends no tokens."""
        if quarantine := self.request.quarantine:
            num_output_tokens = len(self.tokens) - len(self.request.prompt)
            if self.is_beam or num_output_tokens < quarantine.cleared_at:
                return quarantine.batch_limit
        return math.inf

    @property
    def num_reusable_pages(self) -> int:
        """Logits are not in the cache, so positions that must yield them are always computed."""
        reusable = len(self._prompt_logprobs) if self._is_scoring else len(self.tokens) - 1
        return reusable // self._page_size

    def prefix_hash(self, page_index: int) -> bytes:
        return self._hashes.of_block(page_index, self.tokens)

    def skip_to(self, position: int) -> None:
        """The tokens before this position were found in the prefix cache."""
        if not self.was_preempted:
            self.num_cached += position - self.num_computed
        self.num_computed = self.num_launched = position

    def inherit(self, parent: "Sequence") -> None:
        self._hashes = parent._hashes.copy()
        self.num_computed = self.num_launched = parent.num_computed

    def num_logits(self, count: int) -> int:
        """How many of the next `count` tokens, from the last, must yield logits."""
        if self._is_scoring:
            return max(0, min(count, self.num_launched + count - len(self._prompt_logprobs)))
        return int(count == self.num_unscheduled)

    def launch(self, count: int) -> "Chunk":
        samples_token, is_first = count == self.num_unscheduled, not self.is_row_written
        num_logits = self.num_logits(count) if self._is_scoring else int(samples_token)
        chunk = Chunk(self, self.row, self.num_launched, count, num_logits, samples_token, is_first)
        self.num_launched += count
        self.num_output_placeholders += samples_token and not self.is_beam
        self.is_row_written = True
        if self._unverified:
            chunk.unverified, self._unverified = self._unverified, []
        return chunk

    def add_drafts(self, chunk: "Chunk", guess: list[int], count: int) -> None:
        """`guess` goes on from the last token that the host has seen.

        If the step in flight rejects drafts, an earlier part of the guess gives this chunk's. With
        no guess, a draft model leaves the drafts on the device, and the host reads them later.
        """
        length = chunk.num_unseen + count
        chunk.guess = (guess + guess[-1:] * length)[:length]  # any token will do where it has none
        chunk.drafts = self._unverified = chunk.guess[-count:] or [-1] * count
        chunk.count += count
        chunk.num_logits += count
        self.num_launched += count
        self.num_output_placeholders += count

    def settle(self, chunk: "Chunk") -> None:
        """Moves a chunk to where the device has put it, now that the one before is committed."""
        end = len(chunk.guess) - (chunk.start - self.num_computed)
        chunk.start, chunk.unverified = self.num_computed, []
        if chunk.guess:
            chunk.drafts = chunk.guess[end - len(chunk.drafts) : end]
        self._unverified = chunk.drafts

    def withdraw(self, chunk: "Chunk") -> None:
        """Undo the last launch."""
        self.num_launched = chunk.start
        self.num_output_placeholders -= len(chunk.drafts) + (
            chunk.samples_token and not self.is_beam
        )
        self.is_row_written, self._unverified = not chunk.is_first, chunk.unverified

    def advance(self, chunk: "Chunk", samples: list[Sample]) -> Progress | None:
        """Take in a computed chunk's samples."""
        if self._has_no_next_token:
            raise ArithmeticError(NO_FINITE_LOGIT)
        if num_scored := len(samples) - chunk.samples_token - len(chunk.drafts):
            self._prompt_logprobs += [one.logprobs for one in samples[:num_scored] if one.logprobs]
        if not chunk.samples_token:
            return None
        if self.is_beam:
            (token, logprobs, _), name = samples[-1], self.request.id
            return Progress(name, [token], None, [logprobs] if logprobs else [])
        offset = len(self.tokens) - len(self.request.prompt)
        chosen, finish = self._accept(samples[num_scored:], chunk.drafts)
        tokens = [sample.token for sample in chosen]
        self.num_output_placeholders -= 1
        num_accepted = 0
        if chunk.drafts:
            num_accepted = sum(a == b for a, b in zip(tokens, chunk.drafts, strict=False))
            self._roll_back(chunk)
        prompt_logprobs, self._prompt_logprobs, self._is_scoring = self._prompt_logprobs, [], False
        return Progress(
            self.request.id,
            tokens,
            finish,
            [sample.logprobs for sample in chosen if sample.logprobs],
            prompt_logprobs,
            self.num_cached,
            num_accepted=num_accepted,
            num_rejected=len(chunk.drafts) - num_accepted,
            offset=offset,
        )

    def _roll_back(self, chunk: "Chunk") -> None:
        """Takes back what was computed for rejected drafts."""
        num_unused = self.num_computed + 1 - len(self.tokens)
        self.num_computed -= num_unused
        self.num_launched -= num_unused
        self.num_output_placeholders -= len(chunk.drafts)
        self._unverified = []

    def _accept(
        self, samples: list[Sample], drafts: list[int]
    ) -> tuple[list[Sample], Finish | None]:
        """A sample counts only if every draft before it equals the sample at its position."""
        for count, sample in enumerate(samples, 1):
            if sample.is_dead_end:
                is_whole = any(constraint.is_satisfied for constraint in self.constraints)
                return samples[: count - 1], "complete" if is_whole else "content_filter"
            if sample.token < 0:  # the tokens before it are sent, and the next step fails it
                self._has_no_next_token = True
                return samples[: count - 1], None
            self.tokens.append(sample.token)
            if sample.token in self.request.sampling.stop_tokens:
                return samples[:count], "stop"
            for constraint in self.constraints:
                constraint.advance(sample.token)
                if constraint.is_complete:
                    return samples[:count], "complete"
            if len(self.tokens) >= self.max_length:
                return samples[:count], "length"
            if drafts[count - 1 : count] != [sample.token]:
                break
        return samples[:count], None


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    row: int
    start: int
    count: int
    num_logits: int
    samples_token: bool  # it reaches the sequence's last token
    is_first: bool  # since admission, so the runner must write the row's tokens and sampling rules
    drafts: list[int] = field(default_factory=list)  # its last tokens, which are only guesses
    # The drafts of the chunk before, if that is still in flight. `start` takes them for accepted.
    unverified: list[int] = field(default_factory=list)
    guess: list[int] = field(default_factory=list)  # for its unseen tokens, then for its drafts

    @property
    def num_unseen(self) -> int:
        """The tokens before its drafts that the step in flight has yet to give the host."""
        return max(0, self.start + self.count - len(self.drafts) - len(self.sequence.tokens))

    @property
    def is_known(self) -> bool:
        """The host has all of its tokens when it is launched."""
        return not self.num_unseen and len(self.guess) == len(self.drafts)

    @property
    def may_draft(self) -> bool:
        """It decodes one token, and is neither a beam's nor the first chunk since admission."""
        sequence = self.sequence
        is_last = self.samples_token and self.count == 1
        is_decoding = not self.is_first and self.start >= len(sequence.request.prompt)
        return is_last and is_decoding and not sequence.is_beam

    @property
    def is_before_first_token(self) -> bool:
        sequence = self.sequence
        return self.start < len(sequence.request.prompt) == len(sequence.tokens)

    @property
    def needs_masks(self) -> bool:
        return (
            self.samples_token and bool(self.sequence.constraints) and not self.sequence.has_ended
        )


Batch = list[Chunk]
# For each chunk of a batch: its samples, or why its request can't go on.
Outcomes = list[list[Sample] | Exception]
