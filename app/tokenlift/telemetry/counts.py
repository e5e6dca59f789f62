"""Counters and histograms as one sparse table, which adds up across processes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tokenlift.protocol.metrics import SampleKey
from tokenlift.telemetry.histogram import Histogram, edge_of
from tokenlift.telemetry.series import Series

SUM = -1.0  # stands for the bucket's edge in the key of a counter, or of a histogram's sum


class Counts:
    def __init__(self) -> None:
        self.samples: defaultdict[SampleKey, float] = defaultdict(float)

    def add(self, series: Series, labels: tuple[str, ...] = (), amount: float = 1) -> None:
        self.samples[series.name, labels, SUM] += amount

    def set(self, series: Series, labels: tuple[str, ...], value: float) -> None:
        self.samples[series.name, labels, SUM] = value

    def observe(
        self, series: Series, labels: tuple[str, ...], edges: Sequence[float], value: float
    ) -> None:
        self.samples[series.name, labels, edge_of(value, edges)] += 1
        self.add(series, labels, value)

    def add_histogram(self, series: Series, labels: tuple[str, ...], histogram: Histogram) -> None:
        for edge, count in histogram.counts.items():
            self.samples[series.name, labels, edge] += count
        self.add(series, labels, histogram.sum)

    def update(self, samples: Mapping[SampleKey, float]) -> None:
        for key, value in samples.items():
            self.samples[key] += value


class CountsView:
    """Sums samples by their labels. Given a tenant, it sees only that tenant's samples."""

    def __init__(
        self, samples: Mapping[SampleKey, float], slos_s: Sequence[float], tenant: str | None = None
    ) -> None:
        self._slos_s, self._tenant = slos_s, tenant
        self._rows = defaultdict[str, list[tuple[tuple[str, ...], float, float]]](list)
        for (name, labels, edge), value in samples.items():
            self._rows[name].append((labels, edge, value))

    def totals(self, series: Series, *by: str) -> defaultdict[tuple[str, ...], float]:
        found = defaultdict[tuple[str, ...], float](float)
        for labels, _, value in self._select(series, by):
            found[labels] += value
        return found

    def total(self, series: Series, **labels: str) -> float:
        return self.totals(series, *labels)[tuple(labels.values())]

    def histograms(self, series: Series, *by: str) -> defaultdict[tuple[str, ...], Histogram]:
        edges, is_integer = series.edges(self._slos_s), not series.is_time
        found = defaultdict[tuple[str, ...], Histogram](lambda: Histogram(edges, is_integer))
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
        indices = [series.labels.index(name) for name in by]
        is_by_tenant = series.labels[:1] == ("tenant",)
        for labels, edge, value in self._rows[series.name]:
            if self._tenant is None or (is_by_tenant and labels[0] == self._tenant):
                yield tuple([labels[index] for index in indices]), edge, value
