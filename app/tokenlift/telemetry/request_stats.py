"""One request's statistics: its timings, its tokens, and how it ended."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from tokenlift.config.settings import SloSettings
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import Counts
from tokenlift.telemetry.histogram import Histogram

Outcome = Literal["completed", "refused", "cancelled", "failed", "invalid"]
Verdict = Literal["met", "missed", "none"]
_VERDICTS: dict[Outcome, tuple[Verdict, ...]] = {
    "completed": ("met", "missed"),
    "refused": ("missed",),
    "failed": ("missed",),
    "cancelled": ("missed", "none"),
    "invalid": ("none",),
}


def tenant_label(name: str) -> str:
    return name or "default"


@dataclass
class TokenCounts:
    prompt: int = 0  # of the prompts whose prefill was finished
    cached: int = 0
    output: int = 0
    accepted: int = 0
    rejected: int = 0


@dataclass
class RequestStats:
    tenant: Tenant
    arrived_at: float
    itl: Histogram
    id: str | None = None
    outcome: Outcome = "cancelled"  # until it ends in another way
    error_code: str | None = None
    is_degraded: bool = False
    tokens: TokenCounts = field(default_factory=TokenCounts)
    longest_prompt: int = 0
    prefill_s: float = 0.0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    _choices: dict[int, tuple[float, int]] = field(
        default_factory=dict
    )  # last token's time, length

    def note_tokens(self, choice: int, count: int, prefill_s: float, now: float) -> None:
        """Tokens that arrive together have an inter-token latency of 0, as they do for a client."""
        if self.first_token_at is None:
            self.first_token_at, self.prefill_s = now, min(prefill_s, now - self.arrived_at)
        previous_at, length = self._choices.get(choice, (now, 0))
        if length and count:
            self.itl.observe(now - previous_at)
        if count > 1:
            self.itl.observe(0.0, count - 1)
        self._choices[choice], self.last_token_at = (now, length + count), now

    def ttft_s(self, now: float) -> float:
        return (now if self.first_token_at is None else self.first_token_at) - self.arrived_at

    def timings(self, now: float) -> dict[str, float]:
        """The three phases, which add up to the time from its arrival to its last token."""
        decode_s = 0.0 if self.first_token_at is None else self.last_token_at - self.first_token_at
        seconds = self.ttft_s(now) - self.prefill_s, self.prefill_s, decode_s
        names = "queue_ms", "prefill_ms", "decode_ms"
        return {name: round(1000 * s, 1) for name, s in zip(names, seconds, strict=True)}

    def verdict(self, slo: SloSettings, now: float) -> Verdict:
        """A client that left counts as a miss if the server had been late by then."""
        ttft_s, tpot_s = slo.seconds
        is_late = self.ttft_s(now) > ttft_s or self.itl.mean > tpot_s
        possible = _VERDICTS[self.outcome]
        return next((one for one in possible if (one == "missed") == is_late), possible[0])

    @property
    def cohort(self) -> tuple[str, ...]:
        longest_output = max((length for _, length in self._choices.values()), default=0)
        return (
            *_tenant_labels(self.tenant),
            series.PROMPT_BANDS.of(self.longest_prompt),
            series.OUTPUT_BANDS.of(longest_output),
        )


class RequestRecorder:
    """Opens each request's statistics, and adds them to the counts when it ends."""

    def __init__(self, counts: Counts, slo: SloSettings, tenants: Iterable[Tenant]) -> None:
        self._counts, self._slo = counts, slo
        self._edges = {one.name: one.edges(slo.seconds) for one in series.LATENCIES}
        # Each counter starts at 0, because Prometheus sees no increase in a counter's first value.
        for tenant in tenants:
            self._count_tokens(tenant, TokenCounts(), is_degraded=False)
            counts.add(series.FAILOVERS, (tenant_label(tenant.name),), 0)
            for outcome, verdicts in _VERDICTS.items():
                for verdict in verdicts:
                    counts.add(series.REQUESTS, (*_tenant_labels(tenant), outcome, verdict), 0)

    def open(self, tenant: Tenant, now: float) -> RequestStats:
        return RequestStats(tenant, now, Histogram(self._edges[series.ITL.name]))

    def close(self, stats: RequestStats, now: float) -> None:
        ending = stats.outcome, stats.verdict(self._slo, now)
        self._counts.add(series.REQUESTS, (*_tenant_labels(stats.tenant), *ending))
        self._count_tokens(stats.tenant, stats.tokens, stats.is_degraded)
        if stats.first_token_at is None:
            return
        cohort, ttft_s = stats.cohort, stats.ttft_s(now)
        times = [
            (series.QUEUE, ttft_s - stats.prefill_s),
            (series.PREFILL, stats.prefill_s),
            (series.TTFT, ttft_s),
        ]
        if stats.outcome == "completed":
            times.append((series.END_TO_END, stats.last_token_at - stats.arrived_at))
        for one, seconds in times:
            self._counts.observe(one, cohort, self._edges[one.name], seconds)
        self._counts.add_histogram(series.ITL, cohort, stats.itl)

    def _count_tokens(self, tenant: Tenant, tokens: TokenCounts, is_degraded: bool) -> None:
        name, add = tenant_label(tenant.name), self._counts.add
        add(series.DEGRADED, (name,), is_degraded)
        add(series.PROMPT_TOKENS, (name,), tokens.prompt)
        add(series.CACHED_TOKENS, (name,), tokens.cached)
        add(series.OUTPUT_TOKENS, (name,), tokens.output)
        add(series.DRAFT_TOKENS, (name, "accepted"), tokens.accepted)
        add(series.DRAFT_TOKENS, (name, "rejected"), tokens.rejected)


def _tenant_labels(tenant: Tenant) -> tuple[str, str]:
    return tenant_label(tenant.name), str(tenant.priority)
