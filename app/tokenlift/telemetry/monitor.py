"""An Ingress's knowledge of the whole server, and its own part of the counts."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tokenlift.config.settings import Settings
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot, RequestTimeline
from tokenlift.protocol.request import Tenant
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import Counts
from tokenlift.telemetry.history import History
from tokenlift.telemetry.request_stats import RequestRecorder, RequestStats, tenant_label
from tokenlift.telemetry.store import MetricsStore, Snapshotter

log = logging.getLogger(__name__)

_PERIOD_S = 1.0

Sink = Callable[[RequestStats, float], None]


class Cluster(Protocol):
    async def status(
        self, snapshots: Sequence[MetricsSnapshot], versions: Mapping[str, int]
    ) -> ClusterStatus:
        """Sends the Scheduler `snapshots`, and gets those newer than `versions` with the status.

        Raises Unavailable if the Scheduler doesn't answer.
        """

    async def timelines(self) -> Mapping[str, Sequence[RequestTimeline]]:
        """The recent requests of each Decoder, by its id."""


class Monitor:
    def __init__(self, settings: Settings, model: str, sinks: Sequence[Sink] = ()) -> None:
        self.store = MetricsStore(model)
        self.history = History(settings.slo.seconds, time.monotonic())
        self.has_caught_up = False  # with what was counted before this process began
        self._counts = Counts()
        self._snapshotter = Snapshotter(self._counts, model)
        tenants = [Tenant(one.name, priority=one.priority) for one in settings.tenants]
        self._recorder = RequestRecorder(self._counts, settings.slo, tenants or [Tenant()])
        self._sinks = [self._recorder.close, *sinks]
        self._scheduler_versions: Mapping[str, int] = {}

    def open(self, tenant: Tenant) -> RequestStats:
        return self._recorder.open(tenant, time.monotonic())

    def close(self, stats: RequestStats) -> None:
        now = time.monotonic()
        for sink in self._sinks:
            sink(stats, now)

    def note_failover(self, tenant: Tenant) -> None:
        self._counts.add(series.FAILOVERS, (tenant_label(tenant.name),))

    def merge_snapshot(self, snapshot: MetricsSnapshot) -> None:
        self.store.merge([snapshot], time.monotonic())

    async def refresh(self, cluster: Cluster) -> ClusterStatus | None:
        """Exchange snapshots with the Scheduler. Returns None if it doesn't answer."""
        self.merge_snapshot(self._snapshotter.snapshot(time.monotonic()))
        snapshots = self.store.newer_than(self._scheduler_versions)
        try:
            status = await cluster.status(snapshots, self.store.versions())
        except Unavailable:
            return None
        self.store.merge(status.snapshots, time.monotonic())
        self._scheduler_versions, self.has_caught_up = status.versions, True
        return status

    async def follow(self, cluster: Cluster) -> None:
        while True:
            try:
                status = await self.refresh(cluster)
                self.history.note(status, self.store.take_delta(), time.monotonic())
            except Exception:
                log.exception("The metrics go on after an error")
            await asyncio.sleep(_PERIOD_S)
