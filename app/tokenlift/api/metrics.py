"""The text of /metrics, from what the Scheduler knows of the whole server."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import Response

from tokenlift.protocol import Census


@dataclass(frozen=True)
class _Gauges:
    census: Census
    model: str

    def collect(self) -> Iterator[Metric]:
        loads = [report.load for report in self.census.reports]
        num_tokens = sum(load.num_cache_tokens for load in loads)
        num_used = num_tokens - sum(max(0, load.num_free_tokens) for load in loads)
        num_fallbacks = sum(len(report.fallbacks) for report in self.census.reports)
        for name, meaning, value in [
            ("decoders", "Decoders that take requests.", len(loads)),
            ("requests_waiting", "Choices in the Scheduler's queue.", self.census.num_waiting),
            ("requests_running", "Choices in Decoders.", sum(one.num_requests for one in loads)),
            ("kv_cache_usage_ratio", "Cache held or awaited.", num_used / max(1, num_tokens)),
            ("kernel_fallbacks", "GPU kernels that failed their check.", num_fallbacks),
        ]:
            gauge = GaugeMetricFamily(f"tokenlift_{name}", meaning, labels=["model"])
            gauge.add_metric([self.model], value)
            yield gauge


def metrics_response(census: Census, model: str) -> Response:
    return Response(generate_latest(_Gauges(census, model)), media_type=CONTENT_TYPE_LATEST)
