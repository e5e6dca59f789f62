"""The figures of a run, from its results."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel

from tokenlift.bench.result import Outcome, Result
from tokenlift.bench.workload import Workload


class LatencyStats(BaseModel):
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


class Cost(BaseModel):
    """Each is the whole price over that quantity, so they don't add up."""

    per_hour: float
    per_request: float | None
    per_million_input_tokens: float | None
    per_million_output_tokens: float | None


class Figures(BaseModel):
    """Rates count completed requests alone. Shares are of all that were sent."""

    output_tokens_per_s: float
    input_tokens_per_s: float
    requests_per_s: float
    decode_tokens_per_s: float | None  # for one user, after the first token
    duration_s: float
    requests: dict[str, int]
    slo_met_share: float
    latency_ms: dict[str, LatencyStats | None]
    input_tokens: int
    output_tokens: int
    cache_hit_rate: float | Literal["unknown"]
    cost: Cost | None

    def p95_ms(self, latency: str) -> float | None:
        return stats.p95 if (stats := self.latency_ms[latency]) else None


def summarize(
    results: Sequence[Result], workload: Workload, price: float | None, duration_s: float = 0
) -> Figures:
    done = [result for result in results if result.outcome == "completed"]
    duration_s = duration_s or span_s(results)
    num_input = sum(num_prompt_tokens(result, workload) for result in done)
    num_output = sum(result.num_output_tokens for result in done)
    cached = [r.num_cached_tokens for r in done if r.num_cached_tokens is not None]
    decode_s = sum(result.decode_s for result in done)
    outcomes = Counter(result.outcome for result in results)
    gaps = (b - a for result in results for a, b in itertools.pairwise(result.token_times))
    return Figures(
        output_tokens_per_s=num_output / duration_s,
        input_tokens_per_s=num_input / duration_s,
        requests_per_s=len(done) / duration_s,
        decode_tokens_per_s=(num_output - len(done)) / decode_s if decode_s else None,
        duration_s=duration_s,
        requests={
            "sent": len(results),
            **{outcome: outcomes[outcome] for outcome in get_args(Outcome)},
            "degraded": sum(result.is_degraded for result in results),
        },
        slo_met_share=sum(result.meets(workload.slo) for result in results) / max(1, len(results)),
        latency_ms={
            "ttft": _latency_stats(result.ttft_s for result in results),
            "tpot": _latency_stats(result.tpot_s for result in results),
            "itl": _latency_stats(gaps),
            "e2e": _latency_stats(result.total_s for result in results),
            **{
                phase: _latency_stats((result.timings.get(f"{phase}_ms") for result in done), 1)
                for phase in ("queue", "prefill", "decode")
            },
            "send_lag": _latency_stats(result.lag_s for result in results),
        },
        input_tokens=num_input,
        output_tokens=num_output,
        cache_hit_rate=sum(cached) / num_input if cached and num_input else "unknown",
        cost=_cost(price, duration_s, len(done), num_input, num_output) if price else None,
    )


def by_group(results: Sequence[Result], workload: Workload) -> dict[str, Figures]:
    """The figures for each tenant, and for each label of a trace."""
    groups = defaultdict(list)
    for result in results:
        for kind, name in [("tenant", result.call.tenant), ("label", result.call.label)]:
            if name:
                groups[f"{kind} {name}"].append(result)
    whole_s = span_s(results)
    return {name: summarize(groups[name], workload, None, whole_s) for name in sorted(groups)}


def num_prompt_tokens(result: Result, workload: Workload) -> int:
    return result.num_prompt_tokens or result.call.prompt_tokens + workload.prefix_tokens


def span_s(results: Sequence[Result]) -> float:
    first = min((result.planned_at for result in results), default=0.0)
    return max([1e-9, *(result.ended_at - first for result in results)])


def _latency_stats(values: Iterable[float | None], scale: float = 1000) -> LatencyStats | None:
    if not (array := scale * np.fromiter((v for v in values if v is not None), float)).size:
        return None
    figures = [array.mean(), *np.percentile(array, [50, 95, 99, 100])]
    return LatencyStats(
        **{k: round(v, 3) for k, v in zip(LatencyStats.model_fields, figures, strict=True)}
    )


def _cost(price: float, duration_s: float, num_done: int, num_input: int, num_output: int) -> Cost:
    whole = price * duration_s / 3600
    return Cost(
        per_hour=price,
        per_request=whole / num_done if num_done else None,
        per_million_input_tokens=1e6 * whole / num_input if num_input else None,
        per_million_output_tokens=1e6 * whole / num_output if num_output else None,
    )
