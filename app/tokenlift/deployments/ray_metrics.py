"""Repeats the main series to Ray's own exporter, which feeds its dashboard."""

import math

from ray.serve import metrics

from tokenlift.config.settings import Settings
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry import series
from tokenlift.telemetry.exposition import status_gauges
from tokenlift.telemetry.request_stats import RequestStats, tenant_label


class RayCounters:
    def __init__(self, settings: Settings) -> None:
        def counter(one: series.Series, *labels: str) -> metrics.Counter:
            name = f"tokenlift_{one.name.removesuffix('_total')}"
            return metrics.Counter(name, one.description, ("tenant", *labels))  # type: ignore[arg-type]

        self._requests = counter(series.REQUESTS, "outcome")
        self._prompt_tokens = counter(series.PROMPT_TOKENS)
        self._output_tokens = counter(series.OUTPUT_TOKENS)
        edges = [edge for edge in series.TTFT.edges(settings.slo.seconds) if edge < math.inf]
        name = f"tokenlift_{series.TTFT.name}"
        self._ttft = metrics.Histogram(name, series.TTFT.description, edges, ("tenant",))

    def count(self, stats: RequestStats, now: float) -> None:
        tags = {"tenant": tenant_label(stats.tenant.name)}
        self._requests.inc(1, {**tags, "outcome": stats.outcome})
        if stats.first_token_at is not None:
            self._ttft.observe(stats.ttft_s(now), tags)
        if stats.tokens.prompt:  # Ray refuses a zero
            self._prompt_tokens.inc(stats.tokens.prompt, tags)
        if stats.tokens.output:
            self._output_tokens.inc(stats.tokens.output, tags)


class RayGauges:
    def __init__(self) -> None:
        self._gauges = {
            name: metrics.Gauge(f"tokenlift_{name}", description)
            for name, description, _ in status_gauges(ClusterStatus(0, ()))
        }

    def set(self, status: ClusterStatus) -> None:
        for name, _, value in status_gauges(status):
            self._gauges[name].set(value)
