"""The Decoder deployment: one Engine, stepping in its own thread."""

import asyncio
import gc
import logging
import os
import sys
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments import ray_internals
from tokenlift.deployments.calls import call, detach
from tokenlift.deployments.link import Link, Listener
from tokenlift.deployments.logs import log_as_replica
from tokenlift.deployments.messages import Advice, Cancel, Whereabouts
from tokenlift.deployments.scheduler_client import link_to_scheduler
from tokenlift.deployments.shards import Followers
from tokenlift.engine.hardware import Hardware, Share, Utilization
from tokenlift.models.torchless import import_tokenizers
from tokenlift.protocol.metrics import MetricsSnapshot, RequestTimeline
from tokenlift.protocol.request import Request
from tokenlift.protocol.scheduling import HEARTBEAT_S, Report
from tokenlift.starting import long_lived_objects, release_freed_memory
from tokenlift.telemetry.store import Snapshotter

if TYPE_CHECKING:
    from tokenlift.engine.engine import Engine
    from tokenlift.engine.loop import Update
    from tokenlift_kernels.ops import Backend

log = logging.getLogger(__name__)

INGRESS_SILENCE_S = 30.0  # an Ingress that is silent for this long is taken for dead


class _Open(NamedTuple):
    """A request that the Decoder has taken."""

    ingress: Link
    since: float


class Decoder:
    async def __init__(self, config: ServerConfig) -> None:  # type: ignore[misc]
        # Imported here, so that torch stays out of the process that builds the application.
        with long_lived_objects():
            _import_transformers(config)
            from tokenlift.engine.loop import SWITCH_INTERVAL_S, EngineLoop

        log_as_replica()
        self._id, self._replica = ray_internals.own_replica_id(), ray_internals.OwnReplica()
        self._failover = config.settings.failover
        log.info("Loading %s", config.settings.model.id)
        try:
            backend, engine = self._start(config)
        except Exception as error:
            log.error("The Decoder can't start: %s", error)
            raise
        self._open: dict[str, _Open] = {}
        self._held: set[str] = set()  # those that no load counts yet
        self._sent_snapshots: dict[Link, MetricsSnapshot | None] = {}  # by Ingress
        self._scheduler: Link | None = None
        self._advice: Advice | None = None
        self._hardware, self._timelines = Hardware(backend.gpu_uuid), engine.timelines
        self._snapshotter = Snapshotter(engine.metrics.counts, config.served_name)
        self._report = Report(
            self._id,
            engine.load(),
            build=config.build,
            numerics=backend.numerics,
            fallbacks=backend.fallbacks,
            hardware=self._hardware.name,
            power_limit_w=self._hardware.power_limit_w,
        )
        loop = asyncio.get_running_loop()
        self._engine = EngineLoop(
            engine,
            publish=lambda update: loop.call_soon_threadsafe(self._deliver, update),
            crash=lambda _: _die("Its engine has failed"),
        )
        now = time.monotonic()
        self._utilization = Utilization(Share(self._engine.busy_clock_s, now), backend.gpu_uuid)
        self._work = Share(lambda: engine.work_s, now)
        self._listener = Listener(self._serve_ingress, INGRESS_SILENCE_S)
        host, node_port = ray_internals.own_node()
        await self._listener.start(host)
        whereabouts = Whereabouts(self._id, self._listener.address, node_port)
        self._background = detach(self._heartbeat()), detach(self._follow_scheduler(whereabouts))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()
        release_freed_memory()

    def _start(self, config: ServerConfig) -> tuple["Backend", "Engine"]:
        from tokenlift.engine.start import start_engine
        from tokenlift.models.shards import Shards

        if config.num_shards == 1:
            return (backend := self.make_backend(config)), start_engine(config, backend)
        self._followers = followers = Followers(config, _die)
        try:
            backend = self.make_backend(config)
            shards = Shards(0, config.num_shards, followers.rendezvous, backend.torch_device)
            return backend, start_engine(config, backend, shards=shards)
        finally:
            followers.remove_rendezvous()

    def make_backend(self, config: ServerConfig) -> "Backend":
        from tokenlift.engine.start import backend_for

        return backend_for(config)

    async def wake(self) -> None:
        """Does nothing. While this call waits for a Decoder, Serve scales up from zero."""

    async def timelines(self) -> tuple[str, list[RequestTimeline]]:
        return self._id, self._timelines()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {ray_internals.WANTED_DECODERS: self._advice.num_wanted} if self._advice else {}

    async def _serve_ingress(self, ingress: Link) -> None:
        """When an Ingress hangs up or dies, all its requests end."""
        self._sent_snapshots[ingress] = None
        await ingress.read(partial(self._receive, ingress))
        del self._sent_snapshots[ingress]
        for request_id in [name for name, one in self._open.items() if one.ingress is ingress]:
            self._cancel(request_id)

    def _receive(self, ingress: Link, message: Request | Cancel) -> None:
        if isinstance(message, Cancel):
            self._cancel(message.request_id)
        else:
            self._replica.begin_request()
            self._open[message.id] = _Open(ingress, time.monotonic())
            self._held.add(message.id)
            self._engine.submit(message)

    def _cancel(self, request_id: str) -> None:
        if request_id in self._open:
            self._engine.cancel(request_id)
            self._held.discard(request_id)
            self._end(request_id)

    def _end(self, request_id: str, has_failed: bool = False) -> None:
        self._replica.end_request(time.monotonic() - self._open.pop(request_id).since, has_failed)

    def _deliver(self, update: "Update") -> None:
        for progress in update.progress:
            if one := self._open.get(progress.request_id):
                one.ingress.send(progress)
                if progress.finish:
                    self._end(progress.request_id, has_failed=progress.finish == "error")
        if update.load:
            self._held.difference_update(update.arrived)
            self._send_report(tuple(update.arrived), load=update.load)

    async def _follow_scheduler(self, whereabouts: Whereabouts) -> None:
        """Keeps a link to the Scheduler, whichever that is, until this Decoder drains."""
        find = partial(call, ray_internals.sibling("Scheduler").address)
        while not self._replica.is_draining:
            self._scheduler = await link_to_scheduler(find, self._failover.silence_timeout_s)
            if not self._leave_if_draining():
                self._scheduler.send(whereabouts)
                self._send_report()
                await self._scheduler.read(self._take_advice)
            self._advice = None

    def _take_advice(self, advice: Advice) -> None:
        self._advice = advice
        if advice.has_room_elsewhere:
            self._engine.requeue_waiting()

    def _leave_if_draining(self) -> bool:
        """A Decoder that drains is granted no more requests, and finishes those granted so far.

        It can't send back one that is still on its way: the client has its 200 already, and after
        a change of model no other Decoder could run it.
        """
        if (is_draining := self._replica.is_draining) and self._scheduler:
            self._scheduler.close("drains")
        return is_draining

    def _send_report(self, arrived: tuple[str, ...] = (), **changes: Any) -> None:
        self._report = replace(self._report, arrived=arrived, held=tuple(self._held), **changes)
        if self._scheduler:
            self._scheduler.send(self._report)

    async def _heartbeat(self) -> None:
        """Sends reports and metrics, and exits if a step hangs.

        A step's time is counted in heartbeats, not by the clock, so that a process that was
        suspended doesn't take its step for hung.
        """
        last_step, stuck_s, limit_s = None, 0.0, self._failover.step_timeout_s
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            step, now = self._engine.current_step, time.monotonic()
            stuck_s = stuck_s + HEARTBEAT_S if step is not None and step == last_step else 0.0
            last_step = step
            if stuck_s > limit_s:
                _die(f"A step has taken more than failover.step_timeout_s ({limit_s:g})")
            self._leave_if_draining()
            self._send_report(
                utilization=self._utilization.read(now),
                work_share=self._work.read(now),
                memory=self._hardware.memory(),
            )
            # The counts go by way of the Ingresses, which still hear from a Decoder that drains.
            snapshot = self._snapshotter.snapshot(now)
            for ingress, sent in self._sent_snapshots.items():
                if sent is not snapshot:
                    ingress.send(snapshot)
                    self._sent_snapshots[ingress] = snapshot


def _import_transformers(config: ServerConfig) -> None:
    """Unless a model runs on its modules, only its tokenizers are needed, which load faster."""
    if not any(spec and spec.why_fallback for spec in (config.model, config.draft_model)):
        import_tokenizers()


def _die(reason: str) -> NoReturn:
    """A broken Decoder is handled as a dead one is: its streams move, and Serve replaces it."""
    log.error("%s, so this Decoder exits.", reason)
    os._exit(1)
