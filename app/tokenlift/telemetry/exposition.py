"""Counts and gauges in Prometheus's text format."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tokenlift.config.resolve import ServerConfig
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import CountsView
from tokenlift.telemetry.history import Gauges, Interval, tokens_per_s
from tokenlift.telemetry.server_info import server_facts

# Kubernetes' inference gateway reads these gauges under vLLM's names.
_ALIASES = {
    "requests_waiting": "vllm:num_requests_waiting",
    "requests_running": "vllm:num_requests_running",
    "kv_cache_usage_ratio": "vllm:kv_cache_usage_perc",
}
# Percentiles can't be added up, so there is a series for each split that the dashboard shows.
_SPLITS: dict[series.Series, list[tuple[str, ...]]] = {
    one: [(), ("tenant",)] for one in series.LATENCIES
}
_SPLITS[series.TTFT] += [("prompt_length",), ("tenant", "prompt_length")]
_SPLITS[series.END_TO_END] += [("output_length",), ("tenant", "output_length")]


def counts_text(table: CountsView, model: str) -> bytes:
    return generate_latest(_Families([_family(one, table, model) for one in series.ALL]))


def percentiles_text(recent: CountsView, model: str) -> bytes:
    """Percentiles as gauges, since Prometheus could only interpolate in the wide `le` buckets."""
    histograms = (one for one in series.ALL if one.buckets)
    return generate_latest(_Families([_percentiles(one, recent, model) for one in histograms]))


def gauges_text(
    status: ClusterStatus | None, recent: Sequence[Interval], config: ServerConfig
) -> bytes:
    return generate_latest(_Families(_gauges(status, recent, config)))


def status_gauges(status: ClusterStatus) -> list[tuple[str, str, float]]:
    """Each gauge's name, description and value."""
    reports, gauges = status.reports, Gauges.of(status)
    return [
        ("decoders", "Decoders that take requests.", len(reports)),
        ("ingresses", "Ingresses that the Scheduler hears from.", status.num_ingresses),
        ("requests_waiting", "Choices in the Scheduler's queue.", status.num_waiting),
        ("requests_running", "Choices in Decoders.", sum(r.load.num_requests for r in reports)),
        ("batch_places", "Places that the Decoders offer now.", gauges.num_rows),
        ("kv_cache_usage_ratio", "Cache held or awaited.", gauges.cache_share),
        ("kv_cache_tokens", "The caches' size.", sum(r.load.num_cache_tokens for r in reports)),
        ("device_utilization_ratio", "The Decoders' mean.", gauges.utilization),
        ("device_memory_used_bytes", "The Decoders' sum.", sum(r.memory.used for r in reports)),
        ("device_memory_size_bytes", "The Decoders' sum.", sum(r.memory.size for r in reports)),
        ("breakers_tripped", "Decoders whose breaker has tripped.", len(status.tripped)),
        ("kernel_fallbacks", "GPU kernels that failed.", sum(len(r.fallbacks) for r in reports)),
    ]


@dataclass(frozen=True)
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _family(one: series.Series, table: CountsView, model: str) -> Metric:
    name, labels = f"tokenlift_{one.name}", ["model", *one.labels]
    if not one.buckets:
        counter = CounterMetricFamily(name, one.description, labels=labels)
        for values, total in table.totals(one, *one.labels).items():
            counter.add_metric([model, *values], total)
        return counter
    family = HistogramMetricFamily(name, one.description, labels=labels)
    for values, histogram in table.histograms(one, *one.labels).items():
        edges, counts = (
            map(floatToGoString, histogram.edges),
            itertools.accumulate(histogram.published_counts()),
        )
        family.add_metric([model, *values], list(zip(edges, counts, strict=True)), histogram.sum)
    return family


def _percentiles(one: series.Series, table: CountsView, model: str) -> Metric:
    description = f"{one.description} Percentiles of the last minute."
    family = GaugeMetricFamily(f"tokenlift_recent_{one.name}", description)
    for by in _SPLITS.get(one, [()]):
        for values, histogram in table.histograms(one, *by).items():
            labels = {"model": model, **dict(zip(by, values, strict=True))}
            for share in series.QUANTILES if histogram.count else ():
                own = {**labels, "percentile": f"{100 * share:.0f}"}
                family.add_sample(family.name, own, histogram.quantile(share))
    return family


def _gauges(
    status: ClusterStatus | None, recent: Sequence[Interval], config: ServerConfig
) -> Iterator[Metric]:
    model, settings = config.served_name, config.settings
    scheduling, (ttft_s, tpot_s) = settings.scheduling, settings.slo.seconds

    def gauge(name: str, description: str, rows: Iterable[tuple[dict[str, str], float]]) -> Metric:
        family = GaugeMetricFamily(f"tokenlift_{name}", description)
        for labels, value in rows:
            family.add_sample(family.name, {"model": model, **labels}, value)
        return family

    for name, description, value in [
        *(status_gauges(status) if status else ()),
        ("scheduler_up", "Whether the Scheduler answers.", status is not None),
        ("max_batch_size", "The most places in one Decoder.", settings.engine.num_rows),
        ("max_queue_delay_seconds", "As set.", scheduling.max_queue_delay_ms / 1000),
        ("slo_ttft_seconds", "As set.", ttft_s),
        ("slo_tpot_seconds", "As set.", tpot_s),
    ]:
        yield gauge(name, description, [({}, value)])
        if name in _ALIASES:
            alias = GaugeMetricFamily(_ALIASES[name], description, labels=["model_name"])
            alias.add_metric([model], value)
            yield alias
    sizes = sorted(set(scheduling.preferred_batch_sizes))
    yield gauge("preferred_batch_size", "As set.", [({"size": str(n)}, n) for n in sizes])
    rates = [({"phase": phase}, tokens_per_s(recent, phase)) for phase in ("prefill", "decode")]
    yield gauge("throughput_tokens", "Tokens a second, over the last ten.", rates)
    known = server_facts(config, status)
    facts = {
        "version": known["runtime_version"],
        "dtype": known["precision"],
        "quantization": known["quantization"],
        "device": settings.engine.device,
        "hardware": known["hardware"] or "unknown",
    }
    yield gauge("info", "Facts to join on the model.", [(facts, 1)])
