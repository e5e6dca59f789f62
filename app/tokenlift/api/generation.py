"""Runs a job's choices side by side, and collects their pieces for one reader."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from tokenlift.api.choice import Choice, Delta
from tokenlift.api.jobs import Job
from tokenlift.api.served import ServedModel
from tokenlift.protocol.errors import Refused
from tokenlift.protocol.request import Progress, Request
from tokenlift.telemetry.monitor import Cluster
from tokenlift.telemetry.request_stats import RequestStats
from tokenlift.text.reply.grammar import with_thinking


class Decoders(Cluster, Protocol):
    async def run(
        self,
        request: Request,
        admitted: Callable[[bool], Request],
        take: Callable[[Progress], bool],
    ) -> None:
        """Queue a request, then pass its progress to `take` until that returns true.

        `admitted` is told whether the grant is a degraded one, and gives the request to run.
        Cancelling the call cancels the request, wherever it is.
        """

    async def check_ready(self) -> None:
        """Raises Unavailable unless a request would be served."""


class Generation:
    """Use as a context manager: leaving it cancels whatever still runs.

    The first choice queues by itself. Its grant admits the others and settles their mode, so that
    a reply is neither refused nor degraded in part.
    """

    def __init__(
        self, job: Job, receipt: RequestStats, model: ServedModel, decoders: Decoders
    ) -> None:
        self.degradation: str | None = None
        self.numerics: str | None = None  # of the Decoder that began the reply
        self.notice = ""  # the latest word of how far it has come, for a stream that asks
        self._wants_notices = job.body.stream and job.body.stream_options.include_progress
        self._receipt = receipt
        self._tenant = tenant = receipt.tenant
        self._decoders = decoders
        self._refusals = model.refusals
        self._breaker = model.plan.settings.breaker
        self._may_degrade = (
            job.requests[0].sampling.temperature > self._breaker.degraded_temperature
            and job.body.seed is None
            and job.body.n == 1
            and not tenant.is_breaker_exempt
        )
        self._source, self._grammars, self._grammar = job.steering.grammar, model.grammars, ""
        self._shape, self._token_of = job.steering.shape, model.added_token_of
        n, search = job.body.n, job.requests[0].search
        is_reprinted = job.keeps_stop or job.skips_special is not None
        bans = [model.held_bans(request, is_reprinted) for request in job.requests[::n]]
        choices = [Choice(job, i, model.vocabulary, bans[i // n]) for i in range(len(job.requests))]
        # One request yields one choice, or all of a beam search's.
        size = n if search else 1
        groups = [choices[first : first + size] for first in range(0, len(choices), size)]
        self._first_group, self._unstarted = groups[0], iter(groups)
        self._num_unfinished = len(groups)
        # More at once would only take other clients' room in the queue.
        num_rows = model.plan.settings.engine.num_rows
        self._width = min(len(groups), num_rows // (search.width if search else 1))
        self._workers: list[asyncio.Task[None]] = []
        self._deltas: list[Delta] = []
        self._is_admitted = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> "Generation":
        self._workers = [asyncio.create_task(self._work())]
        return self

    def __exit__(self, *exception: object) -> None:
        # A cancelled task keeps its frames, and they keep this: dropping it leaves no cycle.
        while self._workers:
            self._workers.pop().cancel()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()
        self.__exit__()  # or other choices' pieces could keep the error waiting

    @property
    def is_over(self) -> bool:
        return self._num_unfinished == 0 and not self._deltas

    async def admission(self) -> None:
        """Wait until a choice has a place, or there is a notice; raises if the job is refused."""
        while not (self._is_admitted or self.notice):
            await self._change()

    async def next_deltas(self, last_notice: str = "") -> list[Delta]:
        """All that came since the last call, which may be only a new notice.

        A failure is raised after what came before it.
        """
        while not self._deltas and self.notice == last_notice:
            await self._change()
        deltas, self._deltas = self._deltas, []
        return deltas

    async def _change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()

    async def _work(self) -> None:
        try:
            if self._source and not self._grammar:
                self._grammar = await self._grammars.compile(self._source, self._tenant)
                if not self._shape.tools:
                    self._grammar = with_thinking(self._grammar, self._shape, self._token_of)
            for group in self._unstarted:
                admitted, take = partial(self._admit, group[0]), partial(self._take, group)
                await self._run(self._request_of(group[0]), admitted, take)
        except Exception as error:
            self.fail(error)

    async def _run(
        self,
        request: Request,
        admitted: Callable[[bool], Request],
        take: Callable[[Progress], bool],
    ) -> None:
        try:
            await self._decoders.run(request, admitted, take)
        except asyncio.CancelledError:
            self._refusals.forget()
            raise
        except Refused as refusal:
            self._refusals.note(self._tenant.name, refusal, time.monotonic())
            raise

    def _request_of(self, choice: Choice) -> Request:
        sampling = choice.request.sampling
        if self.degradation:
            sampling = replace(sampling, temperature=self._breaker.degraded_temperature)
        return replace(
            choice.request,
            sampling=sampling,
            grammar=self._grammar,
            tenant=self._tenant,
            may_degrade=self._may_degrade and not self._is_admitted,
            num_followers=0 if self._is_admitted else self._width - 1,
            is_admitted=self._is_admitted,
            wants_notices=self._wants_notices,
        )

    def _admit(self, choice: Choice, is_degraded: bool) -> Request:
        if not self._is_admitted:
            self._is_admitted = True
            self.degradation = self._breaker.action if is_degraded else None
            self._receipt.is_degraded = is_degraded
            self._workers += [asyncio.create_task(self._work()) for _ in range(self._width - 1)]
            self._changed.set()
        return self._request_of(choice)

    def _take(self, group: list[Choice], progress: Progress) -> bool:
        self._changed.set()
        if progress.notice:
            if self._receipt.first_token_at is None and group is self._first_group:
                self.notice = progress.notice
            return False
        if self.numerics is None:
            self.numerics = progress.numerics
        now = time.monotonic()
        for choice, own in zip(group, progress.beams or [progress], strict=False):
            self._deltas += (deltas := choice.advance(own))
            count = len(deltas) if deltas[0].num_tokens else 0
            self._receipt.note_tokens(deltas[0].index, count, progress.prefill_s, now)
        has_finished = self._deltas[-1].finish is not None
        self._num_unfinished -= has_finished
        return has_finished
