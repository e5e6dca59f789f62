"""The Decoder deployment: one Engine, stepping in its own thread."""

import asyncio
import gc
import logging
import os
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NoReturn

from tokenlift.config.resolve import ServerConfig
from tokenlift.deployments.calls import WrongDecoder, detach
from tokenlift.deployments.link import Channel
from tokenlift.deployments.logs import log_as_replica
from tokenlift.deployments.ray_internals import WANTED_DECODERS, own_replica_id, wait_for_death
from tokenlift.deployments.shards import Followers
from tokenlift.engine.hardware import Hardware, Share, Utilization
from tokenlift.protocol.metrics import RequestTimeline
from tokenlift.protocol.request import Request
from tokenlift.protocol.scheduling import HEARTBEAT_S, Report, StepOutput
from tokenlift.telemetry.store import Snapshotter

if TYPE_CHECKING:
    from tokenlift.engine.engine import Engine
    from tokenlift.engine.loop import Update
    from tokenlift_kernels.ops import Backend

log = logging.getLogger(__name__)

# The Scheduler's pings don't reach a draining Decoder. After this long without one, it ends its
# stream of reports, since an open call would keep Serve from stopping it.
_PING_TIMEOUT_S = 4.0


@dataclass(eq=False)
class _Watcher:
    arrived: list[str] = field(default_factory=list)
    has_update: asyncio.Event = field(default_factory=asyncio.Event)


class Decoder:
    def __init__(self, config: ServerConfig) -> None:
        # Imported here, so that torch stays out of the process that builds the application.
        from tokenlift.engine.loop import EngineLoop

        log_as_replica()
        self._id = own_replica_id()
        self._step_timeout_s = config.settings.failover.step_timeout_s
        log.info("Loading %s", config.settings.model.id)
        try:
            backend, engine = self._start(config)
        except Exception as error:
            log.error("The Decoder can't start: %s", error)
            raise
        self._channels: dict[str, Channel] = {}
        self._channel_of: dict[str, Channel] = {}  # by request
        self._held: set[str] = set()
        self._watchers: set[_Watcher] = set()
        self._hardware, self._timelines = Hardware(backend.gpu_uuid), engine.timelines
        self._snapshotter = Snapshotter(engine.metrics.counts, config.served_name)
        self._report = Report(
            self._id,
            engine.load(),
            build=config.build,
            fallbacks=backend.fallbacks,
            hardware=self._hardware.name,
            power_limit_w=self._hardware.power_limit_w,
        )
        self._num_wanted, self._since_ping_s = 0, _PING_TIMEOUT_S
        # Serve may construct a replica outside the loop that runs its methods.
        self._heartbeat_task: asyncio.Task[None] | None = None
        self._engine = EngineLoop(engine, self._publish, lambda _: _die("Its engine has failed"))
        now = time.monotonic()
        self._utilization = Utilization(Share(self._engine.busy_clock_s, now), backend.gpu_uuid)
        self._work = Share(lambda: engine.work_s, now)
        # The engine's thread needs the GIL between steps, and would wait 5 ms for it by default.
        sys.setswitchinterval(0.0005)
        gc.freeze()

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

    async def stream(
        self, channel_id: str, ingress: str, *, decoder_id: str
    ) -> AsyncIterator[StepOutput]:
        """One message a step for all requests of one Ingress. If it hangs up, they all end."""
        self._accept_call(decoder_id)
        channel = self._channels[channel_id] = Channel(self._snapshotter.snapshot(time.monotonic()))
        ingress_death = detach(wait_for_death(ingress))
        ingress_death.add_done_callback(lambda _: channel.close())
        try:
            async for output in channel.outputs():
                yield output
        finally:
            ingress_death.cancel()
            await self.cancel(channel_id, list(channel.runs), decoder_id=decoder_id)
            del self._channels[channel_id]

    async def run(self, request: Request, channel_id: str, *, decoder_id: str) -> None:
        """Lasts as long as the request, so that Serve can count, drain and cancel it."""
        self._accept_call(decoder_id)
        if not (channel := self._channels.get(channel_id)):
            raise WrongDecoder
        self._channel_of[request.id] = channel
        ending = channel.runs[request.id] = asyncio.Future[bool]()
        self._held.add(request.id)
        self._engine.submit(request)
        has_finished = False
        try:
            has_finished = await ending
        finally:
            del channel.runs[request.id], self._channel_of[request.id]
            self._held.discard(request.id)
            if not has_finished:
                self._engine.cancel(request.id)

    async def cancel(self, channel_id: str, request_ids: list[str], *, decoder_id: str) -> None:
        """Ends the calls to `run` whose cancellation Serve has lost."""
        if channel := self._channels.get(channel_id):
            for request_id in request_ids:
                channel.end(request_id, has_finished=False)

    async def ping(self, num_wanted: int, decoders_with_room: set[str]) -> str:
        """The Scheduler calls this each second, and finds new Decoders by their answers."""
        self._num_wanted, self._since_ping_s = num_wanted, 0.0
        # A spare grant must not wait here while another Decoder has a free row.
        if decoders_with_room - {self._id}:
            self._engine.requeue_waiting()
        return self._id

    async def reports(self, *, decoder_id: str) -> AsyncIterator[Report]:
        """Streams a report to the Scheduler whenever the load changes, and at each heartbeat."""
        self._accept_call(decoder_id)
        self._watchers.add(watcher := _Watcher())
        try:
            while self._since_ping_s < _PING_TIMEOUT_S:
                watcher.has_update.clear()
                arrived, watcher.arrived = tuple(watcher.arrived), []
                yield replace(self._report, arrived=arrived, held=tuple(self._held))
                await watcher.has_update.wait()
        finally:
            self._watchers.remove(watcher)

    async def timelines(self) -> tuple[str, list[RequestTimeline]]:
        return self._id, self._timelines()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {WANTED_DECODERS: self._num_wanted} if self._since_ping_s < _PING_TIMEOUT_S else {}

    def _accept_call(self, decoder_id: str) -> None:
        if decoder_id != self._id:
            raise WrongDecoder
        self._heartbeat_task = self._heartbeat_task or detach(self._heartbeat())

    async def _heartbeat(self) -> None:
        """Sends reports and metrics, and exits if a step hangs.

        A step's time is counted in heartbeats, not by the clock, so that a process that was
        suspended doesn't take its step for hung.
        """
        last_step, stuck_s = None, 0.0
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            step, now = self._engine.current_step, time.monotonic()
            stuck_s = stuck_s + HEARTBEAT_S if step is not None and step == last_step else 0.0
            last_step = step
            if stuck_s > self._step_timeout_s:
                _die(
                    f"A step has taken more than failover.step_timeout_s ({self._step_timeout_s:g})"
                )
            self._since_ping_s += HEARTBEAT_S
            report = replace(
                self._report,
                utilization=self._utilization.read(now),
                work_share=self._work.read(now),
                memory=self._hardware.memory(),
            )
            self._send_report(report, [])
            # The counts go by way of the Ingresses, which still hear from a Decoder that drains.
            snapshot = self._snapshotter.snapshot(now)
            for channel in self._channels.values():
                channel.heartbeat(snapshot)

    def _publish(self, update: "Update") -> None:
        assert self._heartbeat_task is not None  # the engine is idle until `run` has started it
        self._heartbeat_task.get_loop().call_soon_threadsafe(self._deliver, update)

    def _deliver(self, update: "Update") -> None:
        for progress in update.progress:
            if channel := self._channel_of.get(progress.request_id):
                channel.put(progress)
        if update.load:
            self._held.difference_update(update.arrived)
            self._send_report(replace(self._report, load=update.load), update.arrived)

    def _send_report(self, report: Report, arrived: list[str]) -> None:
        self._report = report
        for watcher in self._watchers:
            watcher.arrived += arrived
            watcher.has_update.set()


def _die(reason: str) -> NoReturn:
    """A broken Decoder is handled as a dead one is: its streams move, and Serve replaces it."""
    log.error("%s, so this Decoder exits.", reason)
    os._exit(1)
