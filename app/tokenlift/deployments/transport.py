"""Takes a request from the queue to its end, through as many Decoders as that needs."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.config.resolve import Plan
from tokenlift.deployments.calls import ask_each, call, detach, own_actor_name
from tokenlift.deployments.link import Ending, Link, Take
from tokenlift.deployments.positions import Positions
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot, RequestTimeline
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import ClusterStatus, Grant, Ticket
from tokenlift.scheduling.prefixes import prefix_hashes
from tokenlift.telemetry.monitor import Monitor

log = logging.getLogger(__name__)

_DEATHS_BEFORE_ALONE = 2
_MAX_MISSES = 30  # in a row
_RETRY_PAUSE_S = 0.25
_ASK_TIMEOUT_S = 2.0
_TIMELINES_TIMEOUT_S = 0.5


class Transport:
    def __init__(
        self,
        plan: Plan,
        scheduler: DeploymentHandle[Any],
        decoder: DeploymentHandle[Any],
        monitor: Monitor,
    ) -> None:
        self._monitor = monitor
        self._positions = Positions(partial(_ask, scheduler.positions))
        self._plan = plan
        self._name = own_actor_name()
        self._scheduler = scheduler
        self._decoder = decoder
        self._links: dict[str, Link] = {}

    async def run(self, request: Request, admitted: Callable[[bool], Request], take: Take) -> None:
        if not request.wants_notices:
            return await self._carry(request, admitted, take)
        first_id = f"{request.id}.0"

        def take_from_decoder(progress: Progress) -> bool:
            self._positions.drop(first_id)
            return take(progress)

        def tell(position: int) -> None:
            take(Progress(first_id, (), notice=f"queued, position {position}"))

        self._positions.follow(first_id, tell)
        try:
            await self._carry(request, admitted, take_from_decoder)
        finally:
            self._positions.drop(first_id)

    async def _carry(
        self, request: Request, admitted: Callable[[bool], Request], take: Take
    ) -> None:
        """One path serves eviction, draining and failover: queue again, with the output so far."""
        name, output = request.id, list[int]()

        def keep(progress: Progress) -> bool:
            output.extend(progress.tokens)
            return take(progress)

        num_deaths, num_misses, suspect = 0, 0, None
        for attempt in itertools.count():
            # An id of its own, because a Decoder may still hold the last attempt.
            request = replace(request, id=f"{name}.{attempt}", output=tuple(output))
            asked_at = time.monotonic()
            grant = await detach(self._acquire(self._ticket(request, attempt > 0, suspect)))
            self._positions.note_grant(grant.request_id)
            request = admitted(grant.is_degraded) if attempt == 0 else request
            request = replace(
                request,
                id=grant.request_id,
                priority=grant.priority,
                waited_s=time.monotonic() - asked_at,
            )
            ending = await self._link_to(grant.decoder_id).run(request, keep)
            if ending in (Ending.FINISHED, Ending.DROPPED):
                return

            suspect = None if ending is Ending.EVICTED else grant.decoder_id
            num_misses = num_misses + 1 if ending is Ending.MISSED else 0
            if ending is Ending.LOST:
                num_deaths += 1
                self._monitor.note_failover(request.tenant)
            if num_misses > _MAX_MISSES:
                raise Unavailable("No Decoder could be reached. Send the request again.")
            if num_deaths > _DEATHS_BEFORE_ALONE:
                message = "Three Decoders died under this request, the last with no other on it"
                keep(Progress(name, (), "error", error=message))
                return
            request = replace(request, is_alone=num_deaths == _DEATHS_BEFORE_ALONE)

    async def check_ready(self) -> None:
        if error := await _ask(self._scheduler.check_ready, self._plan.build):
            raise error

    async def status(
        self, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        status: ClusterStatus = await _ask(self._scheduler.status, self._name, snapshots, versions)
        return status

    async def timelines(self) -> dict[str, list[RequestTimeline]]:
        return dict(
            await detach(ask_each(self._decoder, "timelines", timeout_s=_TIMELINES_TIMEOUT_S))
        )

    def _ticket(self, request: Request, is_resumed: bool, suspect: str | None) -> Ticket:
        sampling, tokens = request.sampling, [*request.prompt, *request.output]
        least = sampling.min_tokens if sampling.stop_tokens else sampling.max_tokens
        reuses = self._plan.settings.engine.prefix_cache and not sampling.score_prompt
        return Ticket(
            request.id,
            num_tokens=len(tokens),
            min_new_tokens=max(1, least - len(request.output)),
            max_new_tokens=sampling.max_tokens - len(request.output),
            prefix=prefix_hashes(tokens, request.cache_scope) if reuses else (),
            tenant=request.tenant,
            build=self._plan.build,
            may_degrade=request.may_degrade,
            num_followers=request.num_followers,
            is_admitted=request.is_admitted,
            is_resumed=is_resumed,
            is_alone=request.is_alone,
            suspect=suspect,
            beam_width=request.search.width if request.search else 0,
        )

    async def _acquire(self, ticket: Ticket) -> Grant:
        """A new Scheduler's queue is made of the tickets that were waiting at the last one."""
        started_at = time.monotonic()
        # The Scheduler keeps the deadlines. This one is for a Scheduler that never comes back.
        patience_s = ticket.tenant.max_wait_s + self._plan.settings.autoscaling.start_timeout_s + 30
        try:
            async with asyncio.timeout(None if ticket.is_admitted else patience_s):
                while True:
                    try:
                        answer: Grant | Exception = await call(
                            self._scheduler.acquire, ticket, self._name
                        )
                        break
                    except Exception as error:
                        log.debug("Asking the Scheduler again after %r", error)
                    await asyncio.sleep(_RETRY_PAUSE_S)
                    ticket = replace(ticket, waited_s=time.monotonic() - started_at, suspect=None)
        except TimeoutError:
            raise Unavailable("The Scheduler doesn't answer. Send the request again.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _link_to(self, decoder_id: str) -> Link:
        link = self._links.get(decoder_id)
        if link is None or not link.is_open:
            self._links = {name: other for name, other in self._links.items() if other.is_open}
            silence_s = self._plan.settings.failover.silence_timeout_s
            link = Link(self._decoder, decoder_id, silence_s, self._monitor.merge_snapshot)
            self._links[decoder_id] = link
        return link


async def _ask(method: DeploymentHandle[Any], *args: object) -> Any:
    try:
        return await asyncio.wait_for(detach(call(method, *args)), _ASK_TIMEOUT_S)
    except Exception:
        raise Unavailable("The Scheduler doesn't answer.") from None
