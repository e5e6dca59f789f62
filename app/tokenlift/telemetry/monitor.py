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
from tokenlift.protocol.scheduling import Census
from tokenlift.telemetry import series
from tokenlift.telemetry.book import Book
from tokenlift.telemetry.counts import Counts, Scribe
from tokenlift.telemetry.history import History
from tokenlift.telemetry.receipt import Receipt, Register, tenant_label

log = logging.getLogger(__name__)

_PERIOD_S = 1.0

Sink = Callable[[Receipt, float], None]


class Cluster(Protocol):
    async def census(self, pages: Sequence[MetricsSnapshot], versions: Mapping[str, int]) -> Census:
        """Hands the Scheduler these pages, for those newer than `versions`. Raises Unavailable."""

    async def lanes(self) -> Mapping[str, Sequence[RequestTimeline]]:
        """By Decoder."""


class Monitor:
    def __init__(self, settings: Settings, model: str, sinks: Sequence[Sink] = ()) -> None:
        self.book = Book(model)
        self.history = History(settings.slo.seconds, time.monotonic())
        self.has_caught_up = False  # with what was counted before this process began
        self._counts = Counts()
        self._scribe = Scribe(self._counts, model)
        tenants = [Tenant(one.name, priority=one.priority) for one in settings.tenants]
        self._register = Register(self._counts, settings.slo, tenants or [Tenant()])
        self._sinks = [self._register.close, *sinks]
        self._schedulers_versions: Mapping[str, int] = {}

    def open(self, tenant: Tenant) -> Receipt:
        return self._register.open(tenant, time.monotonic())

    def close(self, receipt: Receipt) -> None:
        now = time.monotonic()
        for sink in self._sinks:
            sink(receipt, now)

    def note_failover(self, tenant: Tenant) -> None:
        self._counts.add(series.FAILOVERS, (tenant_label(tenant.name),))

    def take_page(self, page: MetricsSnapshot) -> None:
        self.book.merge([page], time.monotonic())

    async def refresh(self, cluster: Cluster) -> Census | None:
        """None while the Scheduler doesn't answer."""
        self.take_page(self._scribe.page(time.monotonic()))
        pages = self.book.newer_than(self._schedulers_versions)
        try:
            census = await cluster.census(pages, self.book.versions())
        except Unavailable:
            return None
        self.book.merge(census.pages, time.monotonic())
        self._schedulers_versions, self.has_caught_up = census.versions, True
        return census

    async def follow(self, cluster: Cluster) -> None:
        while True:
            try:
                census = await self.refresh(cluster)
                self.history.note(census, self.book.take_news(), time.monotonic())
            except Exception:
                log.exception("The metrics go on after an error")
            await asyncio.sleep(_PERIOD_S)
