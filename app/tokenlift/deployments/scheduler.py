"""The Scheduler deployment: the queue, fed with each Decoder's load. No stream passes through it.

It also holds what all Ingresses share: the merged metrics, and the stored responses.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.calls import call, detach
from tokenlift.deployments.link import Address, Link, Listener
from tokenlift.deployments.logs import log_as_replica
from tokenlift.deployments.messages import Advice, Answer, Cancel, Question, Rejection, Whereabouts
from tokenlift.deployments.ray_internals import own_node
from tokenlift.deployments.ray_metrics import RayGauges
from tokenlift.deployments.response_store import ResponseStore
from tokenlift.deployments.startup import announce, start_failure
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.scheduling import HEARTBEAT_S, Build, ClusterStatus, Report, Ticket
from tokenlift.scheduling.queue import Queue, Rejections
from tokenlift.telemetry.store import MetricsStore

log = logging.getLogger(__name__)

_TICK_S = 0.25
_ADVICE_S = 1.0
_PUBLISH_S = 2.0
_WAKE_TIMEOUT_S = 5.0


class Scheduler:
    async def __init__(self, config: ServerConfig, decoder: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        log_as_replica()
        log.info("The Scheduler has started")
        self._settings = config.settings
        self._decoder = decoder
        self._queue = Queue(config.settings)
        self._ingresses: set[Link] = set()
        self._ingress_of: dict[str, Link] = {}  # by queued request
        self._decoders: dict[Link, Whereabouts] = {}
        self._tripped: set[str] = set()
        self._store, self._ray_gauges = MetricsStore(config.served_name), RayGauges()
        self._responses = ResponseStore(config.settings.stored_responses)
        self._answers: dict[str, Callable[..., object]] = {
            "readiness": self._readiness,
            "status": self._exchange_snapshots,
            "positions": lambda request_ids: self._queue.positions(set(request_ids)),
            "whereabouts": self._whereabouts,
            **self._responses.answers,
        }
        self._listener = Listener(self._serve, config.settings.failover.silence_timeout_s)
        await self._listener.start(own_node()[0])
        jobs = (
            (self._tick, _TICK_S),
            (self._advise_decoders, _ADVICE_S),
            (self._wake_a_decoder, _TICK_S),
            (self._publish, _PUBLISH_S),
            (self._poll_start_failure, _ADVICE_S),
        )
        self._background = [detach(announce(config)), *(detach(_repeat(*job)) for job in jobs)]

    async def address(self) -> Address:
        """The one call that it takes through Ray. Ingresses and Decoders then open a link."""
        return self._listener.address

    async def _serve(self, link: Link) -> None:
        await link.read(partial(self._receive, link))
        self._ingresses.discard(link)
        for request_id in [name for name, one in self._ingress_of.items() if one is link]:
            self._cancel(request_id)
        self._forget_decoder(link)

    def _receive(
        self, link: Link, message: Ticket | Report | Cancel | Question | Whereabouts
    ) -> None:
        match message:
            case Ticket():
                self._queue.withdraw(message.request_id)  # it may have come over an earlier link
                self._ingress_of[message.request_id] = link
                self._reject(self._queue.add(message, time.monotonic()))
                self._grant()
            case Report():
                self._queue.update(message)
                self._grant()
            case Cancel():
                self._cancel(message.request_id)
            case Question():
                self._ingresses.add(link)
                link.send(Answer(message.number, self._answers[message.topic](*message.args)))
            case Whereabouts():
                for earlier, known in list(self._decoders.items()):
                    if known == message:
                        earlier.close("has linked again")
                        self._forget_decoder(earlier)
                self._decoders[link] = message
                log.info("Decoder %s takes requests", message.decoder_id)

    def _forget_decoder(self, link: Link) -> None:
        if known := self._decoders.pop(link, None):
            log.info("Decoder %s takes no more requests: it %s", known.decoder_id, link.ending)
            self._queue.remove_decoder(known.decoder_id)

    def _cancel(self, request_id: str) -> None:
        self._ingress_of.pop(request_id, None)
        self._queue.cancel(request_id)

    def _grant(self) -> None:
        for grant in self._queue.grant(time.monotonic()):
            self._ingress_of.pop(grant.request_id).send(grant)

    def _reject(self, rejections: Rejections) -> None:
        for request_id, error in rejections.items():
            self._ingress_of.pop(request_id).send(Rejection(request_id, error))

    def _readiness(self, build: Build) -> Unavailable | None:
        if any(c.report.build.weights == build.weights for c in self._queue.decoders.values()):
            return None
        if self._queue.start_failure:
            return Unavailable("No Decoder can start; the server's log has the cause.")
        if self._settings.autoscaling.min_replicas > 0:  # with 0, only a request starts one
            return Unavailable("No Decoder is up yet.")
        return None

    def _exchange_snapshots(
        self, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        self._store.merge(snapshots, now := time.monotonic())
        return self._status(now)._replace(
            snapshots=self._store.newer_than(versions), versions=self._store.versions()
        )

    def _whereabouts(self, decoder_id: str) -> Whereabouts | None:
        return next((one for one in self._decoders.values() if one.decoder_id == decoder_id), None)

    def _status(self, now: float) -> ClusterStatus:
        return self._queue.status(now)._replace(num_ingresses=len(self._ingresses))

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
        self._responses.expire()

    async def _advise_decoders(self) -> None:
        with_room = self._queue.decoders_with_room()
        for link, (name, _, _) in self._decoders.items():
            link.send(Advice(self._queue.demand.num_wanted, bool(with_room - {name})))
            if link.silent_s <= HEARTBEAT_S and (capacity := self._queue.decoders.get(name)):
                capacity.is_suspect = False

    async def _wake_a_decoder(self) -> None:
        """Serve scales up from zero only when a call waits in a handle, so this makes one."""
        if len(self._queue) and not self._decoders and not self._settings.autoscaling.min_replicas:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(call(self._decoder.wake), _WAKE_TIMEOUT_S)

    async def _poll_start_failure(self) -> None:
        if not self._queue.decoders:
            failure = await start_failure()
            self._queue.start_failure = None if self._queue.decoders else failure


async def _repeat(job: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        try:
            await job()
        except Exception:
            log.exception("The Scheduler goes on after an error")
        await asyncio.sleep(pause_s)
