"""What the console shows, as JSON. A tenant that is no operator sees only its own requests."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenlift.config.resolve import ServerConfig
from tokenlift.protocol.metrics import RequestTimeline
from tokenlift.protocol.scheduling import ClusterStatus, Report
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import CountsView
from tokenlift.telemetry.diagnosis import Diagnosis
from tokenlift.telemetry.histogram import Histogram
from tokenlift.telemetry.history import Gauges, Window, tokens_per_s
from tokenlift.telemetry.request_stats import tenant_label

Json = dict[str, Any]

_BANDS = [*series.PROMPT_BANDS.names, *series.OUTPUT_BANDS.names]
_ORDERS: dict[str, Callable[[str], Any]] = {"tenant": str, "priority": int}
_SMOOTHED_INTERVALS = 3  # a Decoder's snapshots don't arrive in step with the intervals


def console_state(
    config: ServerConfig,
    status: ClusterStatus | None,
    timelines: Mapping[str, Sequence[RequestTimeline]],
    window: Window,
    by: str,
    tenant: str | None,
    diagnosis: Diagnosis | None = None,
) -> Json:
    """`window` has been narrowed to `tenant` already."""

    def is_shown(name: str) -> bool:
        return tenant in (None, tenant_label(name))

    table, status = window.table, status or ClusterStatus(0, ())
    return {
        "model": config.served_name,
        "tenant": tenant,
        "slo": dict(zip(("ttft", "gap"), config.settings.slo.seconds, strict=True)),
        "diagnosis": diagnosis.to_json() if diagnosis else None,
        "now": Gauges.of(status)._asdict(),
        "num_ingresses": status.num_ingresses,
        "trends": _trends(window),
        "outcomes": {key[0]: n for key, n in table.totals(series.REQUESTS, "outcome").items()},
        "verdicts": {key[0]: n for key, n in table.totals(series.REQUESTS, "slo").items()},
        "prompt_tokens": table.total(series.PROMPT_TOKENS),
        "cached_tokens": table.total(series.CACHED_TOKENS),
        "degraded": table.total(series.DEGRADED),
        "cohorts": _cohorts(table, by),
        "queue": [
            {"tenant": tenant_label(queue.tenant), "size": queue.size, "waits_s": queue.waits_s}
            for queue in status.tenant_queues
            if is_shown(queue.tenant)
        ],
        "timeline_fields": RequestTimeline._fields,
        "decoders": [
            {
                **_decoder(report),
                "is_tripped": report.decoder_id in status.tripped,
                "timelines": [
                    one for one in timelines.get(report.decoder_id, ()) if is_shown(one.tenant)
                ],
            }
            for report in sorted(status.reports, key=lambda report: report.decoder_id)
        ],
    }


def _decoder(report: Report) -> Json:
    gauges = Gauges.of(ClusterStatus(0, (report,)))
    return {
        "id": report.decoder_id,
        "hardware": report.hardware,
        "memory_bytes": report.memory.used,
        **gauges._asdict(),
    }


def _trends(window: Window) -> dict[str, list[float]]:
    intervals, gauges = window.intervals, window.gauges
    runs = [
        intervals[max(0, end - _SMOOTHED_INTERVALS) : end] for end in range(1, len(intervals) + 1)
    ]
    return {
        "decode": [round(tokens_per_s(run, "decode")) for run in runs],
        "prefill": [round(tokens_per_s(run, "prefill")) for run in runs],
        "running": [one.num_running for one in gauges],
        "waiting": [one.num_waiting for one in gauges],
        "cache": [round(one.cache_share, 3) for one in gauges],
    }


def _cohorts(table: CountsView, by: str) -> list[Json]:
    queue, prefill, ttft, itl, total = (table.histograms(one, by) for one in series.LATENCIES)
    order = _ORDERS.get(by, _BANDS.index)
    return [
        {
            "name": key[0],
            "count": ttft[key].count,
            "ttft": _percentiles(ttft[key]),
            "gap": _percentiles(itl[key]),
            "total": _percentiles(total[key]),
            "means": {
                "queued": queue[key].mean,
                "prefill": prefill[key].mean,
                "decode": itl[key].sum / ttft[key].count,
            },
        }
        for key in sorted(ttft, key=lambda key: order(key[0]))
    ]


def _percentiles(histogram: Histogram) -> list[float] | None:
    return [histogram.quantile(share) for share in series.QUANTILES] if histogram.count else None
