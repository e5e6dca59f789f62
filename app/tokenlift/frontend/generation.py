"""Runs a request's choices side by side, and yields what happens to them as events."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, Self

from tokenlift.frontend.errors import RequestError, as_request_error
from tokenlift.frontend.events import Admitted, Delta, Event, Finished, Notice, Started, Usage
from tokenlift.frontend.grammars import GrammarSource
from tokenlift.frontend.memory import BYTES_PER_TOKEN, SMALL_BYTES, Claim
from tokenlift.frontend.output import Choice, make_choices
from tokenlift.frontend.prepare import PreparedRequest, prepare
from tokenlift.frontend.request import GenerationRequest
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import Refused
from tokenlift.protocol.request import Progress, Request
from tokenlift.telemetry.monitor import Cluster
from tokenlift.telemetry.request_stats import RequestStats, TokenCounts
from tokenlift.text.reply.grammar import with_thinking

_CHOICE_BYTES, _FRAME_BYTES = 4096, 600  # the memory of a choice's parser, and of an unsent frame


class Take(Protocol):
    def __call__(self, progress: Progress, is_behind: bool = False) -> bool:
        """`is_behind` says that several steps' progress has piled up, and is passed on in a row."""


class Decoders(Cluster, Protocol):
    async def run(
        self,
        request: Request,
        admitted: Callable[[bool], Request],
        take: Take,
    ) -> None:
        """Queue a request, then pass its progress to `take` until that returns true.

        `admitted` is told whether the grant is a degraded one, and gives the request to run.
        Cancelling the call cancels the request, wherever it is.
        """

    async def check_ready(self) -> None:
        """Raises Unavailable unless a request would be served."""


def generate(
    request: GenerationRequest,
    model: ServedModel,
    decoders: Decoders,
    stats: RequestStats,
    claim: Claim | None = None,
) -> "Generation":
    """Checks and tokenizes a request, and returns the stream of its events.

    Tokenizing blocks, so call this in a worker thread. Then read the events on the event loop:

        with await asyncio.to_thread(generate, request, model, decoders, stats) as generation:
            async for events in generation:
                ...

    Both steps raise RequestError. The reply's tokens, timings and completion are recorded in
    `stats`. The caller records an error there, and closes it. `claim` is kept at the size of the
    prompts, and of the reply as far as the caller holds it.
    """
    return Generation(request, prepare(request, model), model, decoders, stats, claim)


class Generation:
    """Entering it queues the request, and leaving it cancels whatever still runs.

    Each step of the iteration gives all the events since the last step. A reader can time a step
    out and then go on reading, or have `wake_reader` end it with no events.

    Waking the reader's task for each token is costly. So a reader can set `shortcut`: while it
    waits, that is offered the plain deltas, and those that it accepts are not yielded.

    The first choice queues by itself. Its grant admits the others and decides whether they are
    degraded, so a reply is never refused or degraded in part.
    """

    def __init__(
        self,
        request: GenerationRequest,
        prepared: PreparedRequest,
        model: ServedModel,
        decoders: Decoders,
        stats: RequestStats,
        claim: Claim | None,
    ) -> None:
        self.is_finished = False  # the reader has been given `Finished`
        self.shortcut: Callable[[Delta], bool] | None = None
        self.num_read_bytes = 0  # what the reader holds: a stream's last batch, or else all
        self._num_unread_bytes = 0
        self._claim, self._is_streamed = claim, request.is_streamed
        self._model, self._decoders, self._stats = model, decoders, stats
        self._constraints, self._grammar = prepared.constraints, ""
        self._usage = _UsageCounter(prepared.engine_requests, request.n)
        self._wants_running_usage = request.wants_running_usage
        first = prepared.engine_requests[0]
        self._breaker = model.config.settings.breaker
        self._may_degrade = (
            first.sampling.temperature > self._breaker.degraded_temperature
            and request.sampling.seed is None
            and request.n == 1
            and not stats.tenant.is_breaker_exempt
        )
        # A group is the choices that one engine request yields: one, or all n of a beam search.
        choices, size = make_choices(prepared, model), request.n if first.search else 1
        groups = [choices[start : start + size] for start in range(0, len(choices), size)]
        self._prompt_bytes = _prompt_bytes(prepared)
        self._reserved_bytes = _certain_reply_bytes(choices, request.is_streamed)
        self._bytes_per_token = choices[0].bytes_per_token + request.is_streamed * _FRAME_BYTES
        self._first_group, self._unstarted = groups[0], iter(groups)
        self._num_unfinished = len(groups)
        # More groups at once than one batch holds would only crowd other clients out of the queue.
        num_rows = model.config.settings.engine.num_rows
        rows_per_group = first.search.width if first.search else 1
        self._num_workers = min(len(groups), num_rows // rows_per_group)
        self._workers: list[asyncio.Task[None]] = []
        self._is_admitted = self._is_degraded = self._has_started = False
        # What the reader has not been given yet. Of several notices, it gets only the latest.
        self._events: list[Event] = []
        self._deltas: list[Delta] = []
        self._notice = self._given_notice = ""
        self._error: Exception | None = None
        self._reader: asyncio.Future[bool] | None = None  # while it waits

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._workers = [self._loop.create_task(self._work())]
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel_workers()
        self.shortcut = None  # it refers to the reader, which refers to this object
        self._usage.record_in(self._stats)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        """A failure is raised only after the events that came before it have been read."""
        if self.is_finished:
            raise StopAsyncIteration
        if self._is_streamed:
            self.num_read_bytes = 0
        while not (self._deltas or self._events or self._notice != self._given_notice):
            if self._error:
                raise self._error
            self._reader = self._loop.create_future()
            if not await self._reader:
                return []
        self.num_read_bytes += self._num_unread_bytes
        self._num_unread_bytes = 0
        for delta in self._deltas:
            self._usage.count(delta)
            if self._wants_running_usage:
                delta.usage = self._usage.total()
        events, self._events = self._events, []
        events += self._deltas
        self._deltas.clear()
        if self._notice != self._given_notice:
            self._given_notice = self._notice
            events.insert(0, Notice(self._notice))
        if self._num_unfinished == 0:
            self.is_finished, self._stats.outcome = True, "completed"
            events.append(Finished(self._usage.total(), self._stats.timings(time.monotonic())))
        return events

    def abort(self, error: Exception) -> None:
        """Cancels the request, and has the reader raise `error`."""
        self._error = self._error or error
        self.wake_reader(has_news=True)
        self._cancel_workers()  # otherwise new deltas could keep the reader from seeing the error

    def wake_reader(self, has_news: bool = False) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(has_news)

    def _reserve(self, reply_bytes: int) -> None:
        """A small reply is free, so that no ordinary request fails for memory once it has begun."""
        self._reserved_bytes = max(reply_bytes, SMALL_BYTES)
        if self._claim:
            self._claim.resize(self._prompt_bytes + self._reserved_bytes - SMALL_BYTES)

    def _cancel_workers(self) -> None:
        # A cancelled task keeps its frames, which refer to this object. Dropping the task avoids
        # a reference cycle.
        while self._workers:
            self._workers.pop().cancel()

    async def _work(self) -> None:
        """Runs one group after another, for as long as any has not been started."""
        try:
            if not self._is_admitted:
                self._reserve(self._reserved_bytes)
            if (source := self._constraints.grammar) and not self._grammar:
                self._grammar = await self._model.grammars.compile(source, self._stats.tenant)
                if not (shape := self._constraints.shape).tools:
                    self._grammar = with_thinking(self._grammar, shape, self._model.added_token_of)
            for group in self._unstarted:
                await self._run(group)
        except Exception as error:
            self.abort(as_request_error(error))

    async def _run(self, group: list[Choice]) -> None:
        admitted, take = partial(self._admit, group[0]), partial(self._take, group)
        try:
            await self._decoders.run(self._request_of(group[0]), admitted, take)
        except asyncio.CancelledError:
            self._model.refusals.forget()
            raise
        except Refused as refusal:
            self._model.refusals.note(self._stats.tenant.name, refusal, time.monotonic())
            raise

    def _request_of(self, choice: Choice) -> Request:
        sampling = choice.request.sampling
        if self._is_degraded:
            sampling = replace(sampling, temperature=self._breaker.degraded_temperature)
        return replace(
            choice.request,
            sampling=sampling,
            grammar=self._grammar,
            tenant=self._stats.tenant,
            may_degrade=self._may_degrade and not self._is_admitted,
            num_followers=0 if self._is_admitted else self._num_workers - 1,
            is_admitted=self._is_admitted,
        )

    def _admit(self, choice: Choice, is_degraded: bool) -> Request:
        if not self._is_admitted:
            self._is_admitted = True
            self._is_degraded = self._stats.is_degraded = is_degraded
            self._events.append(Admitted(self._breaker.action if is_degraded else None))
            self._workers += [
                asyncio.create_task(self._work()) for _ in range(self._num_workers - 1)
            ]
            self.wake_reader(has_news=True)
        return self._request_of(choice)

    def _take(self, group: list[Choice], progress: Progress, is_behind: bool = False) -> bool:
        """Turns a step's progress into deltas, and says whether the group has finished."""
        choice, tokens = group[0], progress.tokens
        is_special = progress.finish or progress.logprobs or progress.num_rejected
        if len(tokens) == 1 and progress.offset and not (is_special or progress.num_accepted):
            delta = choice.advance_by_one(tokens[0])
            self._stats.note_tokens(delta.index, 1, 0.0, time.monotonic())
            is_plain = not (is_behind or delta.finish or self._wants_running_usage)
            is_awaited = self._reader and not self._reader.done()  # so all before it has been read
            if is_plain and is_awaited and self.shortcut and self.shortcut(delta):
                self._usage.num_output_tokens += 1
                return False
            self._deltas.append(delta)
            self._num_unread_bytes += self._bytes_per_token
        elif progress.notice:
            if self._stats.first_token_at is None and group is self._first_group:
                self._notice = progress.notice
                self.wake_reader(has_news=True)
            return False
        else:
            self._advance(group, progress)
        self.wake_reader(has_news=True)
        if (num_bytes := self.num_read_bytes + self._num_unread_bytes) > self._reserved_bytes:
            self._reserve(num_bytes)
        if self._deltas[-1].finish is None:
            return False
        self._num_unfinished -= 1
        return True

    def _advance(self, group: list[Choice], progress: Progress) -> None:
        if progress.finish == "error":
            raise _error_of(progress, self._constraints.grammar)
        if not self._has_started:
            self._has_started = True
            fingerprint = self._model.fingerprint(progress.numerics)
            self._events.append(Started(fingerprint, self._usage.total().num_prompt_tokens))
        now = time.monotonic()
        for choice, own in zip(group, progress.beams or [progress], strict=False):
            self._deltas += (deltas := choice.advance(own))
            count = len(deltas) if deltas[0].num_tokens else 0
            self._stats.note_tokens(deltas[0].index, count, progress.prefill_s, now)
            self._num_unread_bytes += count * self._bytes_per_token
            self._num_unread_bytes += deltas[0].is_first * choice.first_bytes


def _error_of(progress: Progress, source: GrammarSource | None) -> RequestError:
    if source and progress.is_grammars_fault:
        message = f"{source.field} is too complex to enforce ({progress.error}). Simplify it."
        return RequestError(message, source.field)
    return RequestError(f"The request failed: {progress.error}.", kind="generation_failed")


def _prompt_bytes(prepared: PreparedRequest) -> int:
    """What a request holds from its start to its end."""
    requests, source = prepared.engine_requests, prepared.constraints.grammar
    prompts = requests[:: len(requests) // len(prepared.echoes)]
    texts = [*prepared.echoes, *prepared.stop_strings, source.text if source else ""]
    texts += requests[0].ban.phrases if requests[0].ban else ()
    num_items = sum(len(one.prompt) for one in prompts) + sum(map(len, texts))
    return BYTES_PER_TOKEN * num_items + _CHOICE_BYTES * len(requests)


def _certain_reply_bytes(choices: list[Choice], is_streamed: bool) -> int:
    """The least that the reply will hold at one time, which is reserved before any work is done."""
    if is_streamed:
        return max(choice.first_bytes for choice in choices)
    return sum(c.first_bytes + c.request.sampling.least_tokens * c.bytes_per_token for c in choices)


class _UsageCounter:
    """Counts the tokens of the deltas that the reader has been given."""

    def __init__(self, engine_requests: list[Request], n: int) -> None:
        self._n = n
        self._prompt_lengths = [len(request.prompt) for request in engine_requests[::n]]
        self._num_prompt_tokens = sum(self._prompt_lengths)
        self.num_output_tokens = self._num_accepted = self._num_rejected = 0
        self._cached_by_prompt: dict[int, int] = {}

    def count(self, delta: Delta) -> None:
        self.num_output_tokens += delta.num_tokens
        self._num_accepted += delta.num_accepted_drafts
        self._num_rejected += delta.num_rejected_drafts
        if delta.is_first:
            # A prompt is charged once. Its later choices hit the pages that its first one filled,
            # which saves the client nothing, so the smallest hit is the one that counts.
            prompt, cached = delta.index // self._n, delta.num_cached_tokens
            self._cached_by_prompt[prompt] = min(cached, self._cached_by_prompt.get(prompt, cached))

    def total(self) -> Usage:
        return Usage(
            self._num_prompt_tokens,
            sum(self._cached_by_prompt.values()),
            self.num_output_tokens,
            self._num_accepted,
            self._num_rejected,
        )

    def record_in(self, stats: RequestStats) -> None:
        """The metrics count only the prompts whose prefill has finished."""
        stats.longest_prompt = max(self._prompt_lengths)
        stats.tokens = TokenCounts(
            sum(self._prompt_lengths[prompt] for prompt in self._cached_by_prompt),
            sum(self._cached_by_prompt.values()),
            self.num_output_tokens,
            self._num_accepted,
            self._num_rejected,
        )
