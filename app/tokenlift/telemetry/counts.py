"""Counters and histograms as one sparse table, which adds up across processes."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tokenlift.protocol.metrics import Cell, MetricsSnapshot
from tokenlift.telemetry.histogram import Histogram, edge_of
from tokenlift.telemetry.series import Series

SUM = -1.0  # in place of a bucket's edge: a counter's value, or the sum of a histogram's
QUIET_S = 600.0  # a page that stays the same for this long is never changed again


class Counts:
    def __init__(self) -> None:
        self.cells: defaultdict[Cell, float] = defaultdict(float)

    def add(self, series: Series, labels: tuple[str, ...] = (), amount: float = 1) -> None:
        self.cells[series.name, labels, SUM] += amount

    def set(self, series: Series, labels: tuple[str, ...], value: float) -> None:
        self.cells[series.name, labels, SUM] = value

    def observe(
        self, series: Series, labels: tuple[str, ...], edges: Sequence[float], value: float
    ) -> None:
        self.cells[series.name, labels, edge_of(value, edges)] += 1
        self.add(series, labels, value)

    def add_histogram(self, series: Series, labels: tuple[str, ...], histogram: Histogram) -> None:
        for edge, count in histogram.counts.items():
            self.cells[series.name, labels, edge] += count
        self.add(series, labels, histogram.sum)

    def update(self, cells: Mapping[Cell, float]) -> None:
        for cell, value in cells.items():
            self.cells[cell] += value


def growth(before: Mapping[Cell, float], after: Mapping[Cell, float]) -> dict[Cell, float]:
    return {c: value - before.get(c, 0) for c, value in after.items() if value != before.get(c)}


class Table:
    """Cells, arranged for reading. With a tenant, only those that have its name."""

    def __init__(
        self, cells: Mapping[Cell, float], slos_s: Sequence[float], tenant: str | None = None
    ) -> None:
        self._slos_s, self._tenant = slos_s, tenant
        self._rows = defaultdict[str, list[tuple[tuple[str, ...], float, float]]](list)
        for (name, labels, edge), value in cells.items():
            self._rows[name].append((labels, edge, value))

    def totals(self, series: Series, *by: str) -> defaultdict[tuple[str, ...], float]:
        found = defaultdict[tuple[str, ...], float](float)
        for labels, _, value in self._select(series, by):
            found[labels] += value
        return found

    def total(self, series: Series, **labels: str) -> float:
        return self.totals(series, *labels)[tuple(labels.values())]

    def histograms(self, series: Series, *by: str) -> defaultdict[tuple[str, ...], Histogram]:
        edges, is_whole = series.edges(self._slos_s), not series.is_time
        found = defaultdict[tuple[str, ...], Histogram](lambda: Histogram(edges, is_whole))
        for labels, edge, value in self._select(series, by):
            if edge == SUM:
                found[labels].sum += value
            else:
                found[labels].counts[edge] += value
        return found

    def histogram(self, series: Series) -> Histogram:
        return self.histograms(series)[()]

    def _select(
        self, series: Series, by: Sequence[str]
    ) -> Iterator[tuple[tuple[str, ...], float, float]]:
        places = [series.labels.index(name) for name in by]
        is_by_tenant = series.labels[:1] == ("tenant",)
        for labels, edge, value in self._rows[series.name]:
            if self._tenant is None or (is_by_tenant and labels[0] == self._tenant):
                yield tuple([labels[place] for place in places]), edge, value


class Scribe:
    """Makes pages of one process's counts, which another thread may be adding to."""

    def __init__(self, counts: Counts, model: str) -> None:
        self._counts, self._model = counts, model
        self._seen: dict[Cell, float] = {}
        self._closed, self._changed_at, self._page = self._seen, 0.0, self._blank()

    def page(self, now: float) -> MetricsSnapshot:
        """Call it every few seconds at least."""
        if (cells := dict(self._counts.cells)) != self._seen:
            self._seen, self._changed_at = cells, now
            version = self._page.version + 1
            self._page = self._page._replace(version=version, cells=growth(self._closed, cells))
        elif self._page.version and now - self._changed_at > QUIET_S:
            self._closed, self._page = self._seen, self._blank()
        return self._page

    def _blank(self) -> MetricsSnapshot:
        return MetricsSnapshot(secrets.token_hex(8), self._model, time.time(), 0, {})
