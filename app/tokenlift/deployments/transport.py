"""Takes a request from the queue to its end, through as many Decoders as that needs."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.calls import call, detach
from tokenlift.deployments.link import Ending, Link, Take
from tokenlift.deployments.ray_internals import broadcast, own_actor_name
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot, RequestTimeline
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import ClusterStatus, Grant, Ticket
from tokenlift.scheduling.prefixes import prefix_hashes
from tokenlift.telemetry.monitor import Monitor

log = logging.getLogger(__name__)


_DEATHS_BEFORE_ALONE = 2  # a request that was on this many dying Decoders then runs alone
_MAX_MISSES = 30  # grants in a row whose Decoder could not be reached
_RETRY_PAUSE_S = 0.25
_ASK_TIMEOUT_S = 2.0
_TIMELINES_TIMEOUT_S = 0.5
_POSITION_POLL_S = 0.5
_POSITION_AFTER_S = 0.25  # a request that waits less than this is told no position


class Transport:
    def __init__(
        self,
        config: ServerConfig,
        scheduler: DeploymentHandle[Any],
        decoder: DeploymentHandle[Any],
        monitor: Monitor,
    ) -> None:
        self._monitor = monitor
        self._positions = _QueuePositions(partial(_ask, scheduler.positions))
        self._config = config
        self._name = own_actor_name()
        self._scheduler = scheduler
        self._decoder = decoder
        self._links: dict[str, Link] = {}

    async def run(self, request: Request, admitted: Callable[[bool], Request], take: Take) -> None:
        if not request.wants_notices:
            return await self._run_attempts(request, admitted, take)
        first_id = f"{request.id}.0"

        def take_from_decoder(progress: Progress) -> bool:
            self._positions.unsubscribe(first_id)
            return take(progress)

        def notify(position: int) -> None:
            take(Progress(first_id, (), notice=f"queued, position {position}"))

        self._positions.subscribe(first_id, notify)
        try:
            await self._run_attempts(request, admitted, take_from_decoder)
        finally:
            self._positions.unsubscribe(first_id)

    async def _run_attempts(
        self, request: Request, admitted: Callable[[bool], Request], take: Take
    ) -> None:
        """Preemption, draining and failover all requeue the request, with its output so far."""
        name, output = request.id, list[int]()

        def keep(progress: Progress) -> bool:
            output.extend(progress.tokens)
            return take(progress)

        num_deaths, num_misses, suspect = 0, 0, None
        for attempt in itertools.count():
            # Each attempt has its own id, because a Decoder may still hold the last one.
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

            suspect = None if ending is Ending.REQUEUED else grant.decoder_id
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
        if error := await _ask(self._scheduler.check_ready, self._config.build):
            raise error

    async def status(
        self, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        status: ClusterStatus = await _ask(self._scheduler.status, self._name, snapshots, versions)
        return status

    async def timelines(self) -> dict[str, list[RequestTimeline]]:
        return dict(
            await detach(broadcast(self._decoder, "timelines", timeout_s=_TIMELINES_TIMEOUT_S))
        )

    def _ticket(self, request: Request, is_resumed: bool, suspect: str | None) -> Ticket:
        sampling, tokens = request.sampling, [*request.prompt, *request.output]
        least = sampling.min_tokens if sampling.stop_tokens else sampling.max_tokens
        reuses = self._config.settings.engine.prefix_cache and not sampling.score_prompt
        return Ticket(
            request.id,
            num_tokens=len(tokens),
            min_new_tokens=max(1, least - len(request.output)),
            max_new_tokens=sampling.max_tokens - len(request.output),
            prefix=prefix_hashes(tokens, request.cache_scope) if reuses else (),
            tenant=request.tenant,
            build=self._config.build,
            may_degrade=request.may_degrade,
            num_followers=request.num_followers,
            is_admitted=request.is_admitted,
            is_resumed=is_resumed,
            is_alone=request.is_alone,
            suspect=suspect,
            beam_width=request.search.width if request.search else 0,
        )

    async def _acquire(self, ticket: Ticket) -> Grant:
        """Waits for a grant. If the Scheduler dies, the retries rebuild its successor's queue."""
        started_at = time.monotonic()
        # The Scheduler keeps the deadlines. This one is for a Scheduler that never comes back.
        timeout_s = (
            ticket.tenant.max_wait_s + self._config.settings.autoscaling.start_timeout_s + 30
        )
        try:
            async with asyncio.timeout(None if ticket.is_admitted else timeout_s):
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
            silence_s = self._config.settings.failover.silence_timeout_s
            link = Link(self._decoder, decoder_id, silence_s, self._monitor.merge_snapshot)
            self._links[decoder_id] = link
        return link


async def _ask(method: DeploymentHandle[Any], *args: object) -> Any:
    try:
        return await asyncio.wait_for(detach(call(method, *args)), _ASK_TIMEOUT_S)
    except Exception:
        raise Unavailable("The Scheduler doesn't answer.") from None


@dataclass
class _Subscriber:
    notify: Callable[[int], object]
    since: float
    is_granted: bool = False  # if so, it waits in a Decoder for the next free row


class _QueuePositions:
    """Tells the requests that asked for it their position in the queue, with one call for all."""

    def __init__(self, ask: Callable[[list[str]], Awaitable[dict[str, int]]]) -> None:
        self._ask = ask
        self._subscribers: dict[str, _Subscriber] = {}
        self._polling: asyncio.Task[None] | None = None

    def subscribe(self, request_id: str, notify: Callable[[int], object]) -> None:
        self._subscribers[request_id] = _Subscriber(notify, time.monotonic())
        if self._polling is None or self._polling.done():
            self._polling = detach(self._poll())

    def note_grant(self, request_id: str) -> None:
        if subscriber := self._subscribers.get(request_id):
            subscriber.is_granted = True

    def unsubscribe(self, request_id: str) -> None:
        self._subscribers.pop(request_id, None)

    async def _poll(self) -> None:
        while self._subscribers:
            await asyncio.sleep(_POSITION_POLL_S)
            positions = {}
            if queued := [name for name, one in self._subscribers.items() if not one.is_granted]:
                with contextlib.suppress(Unavailable):
                    positions = await self._ask(queued)
            for name, one in self._subscribers.items():
                position = 1 if one.is_granted else positions.get(name)
                if position and time.monotonic() - one.since > _POSITION_AFTER_S:
                    one.notify(position)
