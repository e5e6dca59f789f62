"""The Scheduler deployment: the queue, fed with each Decoder's load. No token passes through it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.calls import call, detach, listen
from tokenlift.deployments.logs import log_as_replica
from tokenlift.deployments.ray_internals import broadcast, wait_for_death
from tokenlift.deployments.ray_metrics import RayGauges
from tokenlift.deployments.startup import announce, start_failure
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.scheduling import Build, ClusterStatus, Grant, Ticket
from tokenlift.scheduling.queue import Queue, Rejections
from tokenlift.telemetry.store import MetricsStore

log = logging.getLogger(__name__)

_TICK_S = 0.25
_PING_S = 1.0
_PUBLISH_S = 2.0
_INGRESS_SILENCE_S = 3.0

# Errors are returned: Serve logs a traceback for each that is raised, and refusals come in floods.
_Answer = Grant | Refused | Unavailable


class Scheduler:
    async def __init__(self, config: ServerConfig, decoder: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        log_as_replica()
        log.info("The Scheduler has started")
        self._settings = config.settings
        self._decoder = decoder
        self._queue = Queue(config.settings)
        self._waiters: dict[str, asyncio.Future[_Answer]] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._ingress_watchers: dict[str, asyncio.Task[None]] = {}
        self._tripped: set[str] = set()
        self._store, self._ray_gauges = MetricsStore(config.served_name), RayGauges()
        self._ingress_seen_at: dict[str, float] = {}  # by Ingress
        jobs = (
            self._tick,
            self._ping_decoders,
            self._wake_a_decoder,
            self._publish,
            self._poll_start_failure,
        )
        self._background = [detach(announce(config)), *(detach(_repeat(job)) for job in jobs)]

    async def acquire(self, ticket: Ticket, ingress: str) -> _Answer:
        """Queue a request, and wait until it is granted a batch row or rejected."""
        self._reject({ticket.request_id: Unavailable("The request was queued again.")})
        waiter = self._waiters[ticket.request_id] = asyncio.Future[_Answer]()
        try:
            self._reject(self._queue.add(ticket, time.monotonic()))
            self._grant()
            if not waiter.done():
                endings: list[asyncio.Future[Any]] = [waiter, self._watch_ingress(ingress)]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            return waiter.result() if waiter.done() else Unavailable("Its Ingress has died.")
        finally:
            if self._waiters.get(ticket.request_id) is waiter:
                del self._waiters[ticket.request_id]
                self._queue.withdraw(ticket.request_id)

    async def check_ready(self, build: Build) -> Unavailable | None:
        if any(c.report.build.weights == build.weights for c in self._queue.decoders.values()):
            return None
        if self._queue.start_failure:
            return Unavailable("No Decoder can start; the server's log has the cause.")
        if self._settings.autoscaling.min_replicas > 0:  # with 0, only a request starts one
            return Unavailable("No Decoder is up yet.")
        return None

    async def status(
        self, ingress: str, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        now = self._ingress_seen_at[ingress] = time.monotonic()
        self._store.merge(snapshots, now)
        return self._status(now)._replace(
            snapshots=self._store.newer_than(versions), versions=self._store.versions()
        )

    async def positions(self, request_ids: list[str]) -> dict[str, int]:
        return self._queue.positions(set(request_ids))

    def _status(self, now: float) -> ClusterStatus:
        self._ingress_seen_at = {
            n: at for n, at in self._ingress_seen_at.items() if now - at < _INGRESS_SILENCE_S
        }
        return self._queue.status(now)._replace(num_ingresses=len(self._ingress_seen_at))

    def _watch_ingress(self, ingress: str) -> asyncio.Task[None]:
        if ingress not in self._ingress_watchers:
            self._ingress_watchers[ingress] = detach(wait_for_death(ingress))
            self._ingress_watchers[ingress].add_done_callback(
                lambda _: self._ingress_watchers.pop(ingress)
            )
        return self._ingress_watchers[ingress]

    def _grant(self) -> None:
        for grant in self._queue.grant(time.monotonic()):
            if not (waiter := self._waiters[grant.request_id]).done():
                waiter.set_result(grant)

    def _reject(self, rejections: Rejections) -> None:
        for request_id, error in rejections.items():
            self._queue.withdraw(request_id)
            if (waiter := self._waiters.get(request_id)) and not waiter.done():
                waiter.set_result(error)

    async def _tick(self) -> None:
        self._reject(self._queue.tick(time.monotonic()))
        self._grant()
        tripped = {name for name, one in self._queue.decoders.items() if one.breaker.is_tripped}
        for name in tripped ^ self._tripped:
            log.info("The breaker of Decoder %s %s", name, "trips" if name in tripped else "resets")
        self._tripped = tripped

    async def _publish(self) -> None:
        self._ray_gauges.set(self._status(now := time.monotonic()))
        self._store.archive(now)
        await asyncio.sleep(_PUBLISH_S)

    async def _ping_decoders(self) -> None:
        args = self._queue.demand.num_wanted, self._queue.decoders_with_room()
        for name in await broadcast(self._decoder, "ping", *args, timeout_s=_PING_S):
            if name not in self._watchers:
                self._watchers[name] = detach(self._watch(name))
            elif capacity := self._queue.decoders.get(name):
                capacity.is_suspect = False
        if self._watchers:
            await asyncio.sleep(_PING_S - _TICK_S)

    async def _wake_a_decoder(self) -> None:
        """Serve scales up from zero only when a call waits in a handle, so this makes one."""
        if len(self._queue) and not self._watchers and not self._settings.autoscaling.min_replicas:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(call(self._decoder.ping, 1, set()), 5 * _PING_S)

    async def _poll_start_failure(self) -> None:
        if not self._queue.decoders:
            failure = await start_failure()
            self._queue.start_failure = None if self._queue.decoders else failure
        await asyncio.sleep(_PING_S)

    async def _watch(self, decoder_id: str) -> None:
        """Follow one Decoder's load until it dies, drains or falls silent."""
        silence_s, loop = self._settings.failover.silence_timeout_s, asyncio.get_running_loop()
        reason = "it drains"
        try:
            async with asyncio.timeout(silence_s) as deadline:
                async for report in listen(self._decoder, decoder_id, "reports"):
                    deadline.reschedule(loop.time() + silence_s)
                    if decoder_id not in self._queue.decoders:
                        log.info("Decoder %s takes requests", decoder_id)
                    self._queue.update(report)
                    self._grant()
        except Exception as error:
            reason = type(error).__name__
        finally:
            log.info("Decoder %s takes no more requests (%s)", decoder_id, reason)
            self._queue.remove_decoder(decoder_id)
            del self._watchers[decoder_id]


async def _repeat(job: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await job()
        except Exception:
            log.exception("The Scheduler goes on after an error")
        await asyncio.sleep(_TICK_S)
