"""Names what is wrong, the figures that show it, and the setting to try."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenlift.config.settings import Settings
from tokenlift.telemetry import series
from tokenlift.telemetry.history import BusyWindow, Gauges, Interval, mean, tokens_per_s

_MIN_QUEUED_INTERVALS = 3
_BUSY = 0.7  # utilization
_FULL = 0.85  # of the batch rows, or of the KV cache
_TOLERATED_MISSES = 0.05
_TOLERATED_PREEMPTIONS = 0.02  # for each request
_MIN_REQUESTS_FOR_A_TAIL = 20  # requests
_MORE_DECODERS = "autoscaling.max_replicas, on more devices"
_FOR_BURSTS = (
    "Bursts queue. Raise autoscaling.min_replicas, give the tenant that can't wait a higher "
    "priority, or refuse sooner with a lower scheduling.max_queue_wait_s."
)

_Mean = Callable[[Callable[[Gauges], float]], float]  # `while_active` or `while_queued`


def duration(seconds: float) -> str:
    """Formats with three significant digits, so rounding adds little to a percentile's error."""
    value, unit = (1000 * seconds, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


class Evidence:
    """The figures of one window that a diagnosis weighs.

    Means leave out the intervals without requests, so that a pause doesn't dilute an overload.
    """

    def __init__(self, window: BusyWindow, settings: Settings) -> None:
        self.window, self.table, self.settings = window, window.table, settings
        self.ttft_slo_s, self.tpot_slo_s = settings.slo.seconds
        self.queue, self.prefill, self.ttft, self.itl, self._end_to_end = map(
            self.table.histogram, series.LATENCIES
        )
        self.num_met = self.table.total(series.REQUESTS, slo="met")
        self.num_missed = self.table.total(series.REQUESTS, slo="missed")
        self.num_refused = self.table.total(series.REQUESTS, outcome="refused")
        self.active = [one for one in window.intervals if one.gauges and one.gauges.has_requests]
        self.queued = _with_a_queue(window.intervals)
        # Requests wait most of the time, and for longer than the SLO allows.
        self.has_a_standing_queue = (
            len(self.queued) >= max(_MIN_QUEUED_INTERVALS, len(self.active) / 2)
        ) and (self.num_refused > 0 or self._long_wait_s > self.ttft_slo_s)
        if not self.has_a_standing_queue and self._did_most_requests_queue:
            self.queued = _with_a_queue(self._lead_in) + self.queued
            self.has_a_standing_queue = len(self.queued) >= _MIN_QUEUED_INTERVALS

    def while_active(self, figure: Callable[[Gauges], float]) -> float:
        return _mean_over(self.active, figure)

    def while_queued(self, figure: Callable[[Gauges], float]) -> float:
        return _mean_over(self.queued, figure)

    @property
    def missed_share(self) -> float:
        return self.num_missed / max(1, self.num_met + self.num_missed)

    @property
    def one_row_s(self) -> float:
        return mean([r.one_row_s for r in _gauges_of(self.window.intervals) if r.num_decoders])

    def describe_queue(self) -> list[str]:
        counts = [gauges.num_waiting for gauges in _gauges_of(self.queued)]
        lines = [
            f"{mean(counts):.1f} requests waited on average and {max(counts)} at most, some for "
            f"{duration(self._long_wait_s)}; slo.ttft_ms is {self.settings.slo.ttft_ms:g}."
        ]
        return lines + [f"{self.num_refused:.0f} were refused."] * bool(self.num_refused)

    def describe_worst_cohort(self, latency: series.Series, share: float) -> str:
        cohorts = self.table.histograms(latency, "tenant", "prompt_length")
        (tenant, length), worst = max(cohorts.items(), key=lambda item: item[1].quantile(share))
        return (
            f"It is worst for tenant {tenant} with prompts of {length} tokens: "
            f"{duration(worst.quantile(share))} at p{100 * share:.0f}."
        )

    @property
    def _long_wait_s(self) -> float:
        return max(self.queue.quantile(0.95), *(r.longest_wait_s for r in _gauges_of(self.queued)))

    @property
    def _did_most_requests_queue(self) -> bool:
        """A request is counted as it ends, when the queue that it waited in may be long gone."""
        return self.queue.quantile(0.5) > self.ttft_slo_s and self.queue.mean > self.prefill.mean

    @property
    def _lead_in(self) -> list[Interval]:
        """The intervals before the window in which its requests may have been in the server."""
        lifetime_s = max(self.ttft.quantile(1), self._end_to_end.quantile(1))
        since = self.window.intervals[0].at - lifetime_s
        return [interval for interval in self.window.earlier if interval.at >= since]


def _gauges_of(intervals: Sequence[Interval]) -> list[Gauges]:
    return [interval.gauges for interval in intervals if interval.gauges]


def _with_a_queue(intervals: Sequence[Interval]) -> list[Interval]:
    return [interval for interval in intervals if interval.gauges and interval.gauges.num_waiting]


def _mean_over(intervals: Sequence[Interval], figure: Callable[[Gauges], float]) -> float:
    """Skips the first interval after a pause, whose utilization includes the idle time."""
    settled = [interval for interval in intervals if not interval.follows_idle]
    return mean([figure(gauges) for gauges in _gauges_of(settled or intervals)])


class Finding(NamedTuple):
    pattern: str
    title: str
    figures: list[str]
    advice: str


class Diagnosis(NamedTuple):
    summary: str
    findings: list[Finding]

    def to_json(self) -> dict[str, object]:
        return {"summary": self.summary, "findings": [one._asdict() for one in self.findings]}


def diagnose(window: BusyWindow, settings: Settings) -> Diagnosis:
    e = Evidence(window, settings)
    waiting = _cache_pressure(e) or _idle_device(e) or _saturation(e) or _long_prompts(e)
    pace = _slow_model(e) or _crowded_batch(e)
    rest = None if waiting or pace else _bad_tail(e) or _misses(e)
    findings = [one for one in (_faults(e), waiting, pace, rest) if one]
    period, num_judged = f"the last {window.reach_s:.0f} s", e.num_met + e.num_missed
    if not num_judged:
        summary = f"No request ended in {period}."
    else:
        summary = f"{e.num_met:.0f} of {num_judged:.0f} requests met the SLO in {period}."
    if num_degraded := e.table.total(series.DEGRADED):
        summary += f" The breaker degraded {num_degraded:.0f}."
    return Diagnosis(summary if findings else f"All is well. {summary}", findings)


def _faults(e: Evidence) -> Finding | None:
    last = e.window.latest.gauges if e.window.latest else None
    is_missing = last and not last.num_decoders and e.settings.autoscaling.min_replicas
    num_failed = e.table.total(series.REQUESTS, outcome="failed")
    num_moved = e.table.total(series.FAILOVERS)
    signs = {
        "The Scheduler doesn't answer.": e.window.latest and not last,
        "No Decoder is up.": is_missing,
        f"{num_failed:.0f} request(s) failed.": num_failed,
        f"{num_moved:.0f} request(s) lost their Decoder.": num_moved,
    }
    if not (figures := [sign for sign, is_seen in signs.items() if is_seen]):
        return None
    advice = "Read the deployments' logs: a replica is still starting, or has died or failed."
    return Finding("faults", "A part of the server is, or was, down", figures, advice)


def _cache_pressure(e: Evidence) -> Finding | None:
    num_preempted = e.table.total(series.PREEMPTIONS, cause="cache")
    is_preempting = num_preempted >= max(2, _TOLERATED_PREEMPTIONS * e.ttft.count)
    is_blocked = e.has_a_standing_queue and not _are_rows_full(e)
    if not (is_preempting or (is_blocked and e.while_queued(lambda r: r.cache_share) > _FULL)):
        return None
    mean_of = e.while_queued if e.has_a_standing_queue else e.while_active
    figures = [
        f"{num_preempted:.0f} preemption(s) for want of pages, while {e.ttft.count:.0f} requests "
        "ended. Each makes a stream stop and be computed again.",
        f"The cache was {mean_of(lambda r: r.cache_share):.0%} full, with "
        f"{_describe_batch(mean_of)}.",
        *(e.describe_queue() if e.has_a_standing_queue else ()),
    ]
    advice = "Raise engine.kv_cache_tokens. If there is no memory, lower engine.max_batch_size."
    return Finding("cache_pressure", "The cache is too small for the batch", figures, advice)


def _idle_device(e: Evidence) -> Finding | None:
    if not (e.has_a_standing_queue and (cause := _why_idle(e))):
        return None
    figures = [*e.describe_queue(), cause[0]]
    return Finding("idle_device", "Requests queue while the device has room", figures, cause[1])


def _why_idle(e: Evidence) -> tuple[str, str] | None:
    scheduling, engine = e.settings.scheduling, e.settings.engine
    utilization = e.while_queued(lambda r: r.utilization)
    rows = _describe_batch(e.while_queued)
    busy = f"The device was {utilization:.0%} busy, with {rows}."
    if e.while_queued(lambda r: r.num_decoders > 0) < 0.5:
        return "Most of that time, no Decoder was up.", "Raise autoscaling.min_replicas."
    if e.while_queued(lambda r: r.num_capped / r.num_waiting) > 0.5 and not _are_rows_full(e):
        advice = "Raise that tenant's max_concurrent_requests or tokens_per_minute."
        return f"Most were held by their tenant's own limits. {busy}", advice
    if utilization < _BUSY and scheduling.max_queue_delay_ms:
        return busy, f"Lower scheduling.max_queue_delay_ms from {scheduling.max_queue_delay_ms:g}."
    if scheduling.batching == "static":
        figure = "A static batch leaves its places empty until its longest member ends."
        return figure, "Set scheduling.batching to continuous."
    if utilization < _BUSY:
        return busy, "See whether the Ingress or the Scheduler has a whole core: ingress.replicas."
    # A step reads all the weights however few requests it has, and then looks busy.
    work_share = e.while_queued(lambda r: r.work_share)
    has_slack = e.itl.mean < max(e.tpot_slo_s, 1.5 * e.one_row_s)
    if _are_rows_full(e) and work_share < 0.5 and has_slack and engine.max_batch_size != "slo":
        figure = (
            f"With {rows}, only {work_share:.0%} of the device's time went to tokens. The "
            "rest went to reading weights, which a larger batch would share."
        )
        return figure, f"Raise engine.max_batch_size from {engine.num_rows}, or set it to slo."
    return None


def _saturation(e: Evidence) -> Finding | None:
    if not e.has_a_standing_queue:
        return None
    utilization = e.while_queued(lambda r: r.utilization)
    figures = [
        *e.describe_queue(),
        f"The device was {utilization:.0%} busy, with {_describe_batch(e.while_queued)}.",
        _throughput(e.queued),
    ]
    advice = f"Raise {_MORE_DECODERS}. To refuse sooner, lower scheduling.max_queue_wait_s."
    return Finding("saturation", "More is asked than the Decoders can do", figures, advice)


def _long_prompts(e: Evidence) -> Finding | None:
    queues, prefills, ttfts = (
        e.table.histograms(one, "prompt_length")
        for one in (series.QUEUE, series.PREFILL, series.TTFT)
    )
    bands = [(band,) for band in series.PROMPT_BANDS.names if (band,) in ttfts]
    if not bands or bands[-1][0] == series.PROMPT_BANDS.names[0]:
        return None
    short, long = bands[0], bands[-1]
    prefill_s = prefills[long].mean
    late = [band for band in bands if ttfts[band].mean > e.ttft_slo_s]
    if long not in late or any(prefill_s < 2 * queues[band].mean for band in bands):
        return None
    if any(prefills[band].mean < queues[band].mean for band in late):
        return None
    if short != long and prefill_s < 1.5 * prefills[short].mean:
        return None
    figures = [
        f"Prompts of {band[0]} tokens: {duration(queues[band].mean)} in the queue, and "
        f"{duration(prefills[band].mean)} of prefill."
        for band in bands
    ]
    hit_share = e.table.total(series.CACHED_TOKENS) / max(1, e.table.total(series.PROMPT_TOKENS))
    figures.append(f"{hit_share:.0%} of prompt tokens came from the prefix cache.")
    advice = "Put what prompts share at their start."
    if not e.settings.engine.prefix_cache:
        advice = "Turn engine.prefix_cache on."
    if e.table.total(series.STEP_TIME, kind="mixed") > e.table.total(
        series.STEP_TIME, kind="prefill"
    ):
        advice += " Raise slo.tpot_ms, which gives prompts more of each step."
    advice += " Otherwise it takes a faster device, or a slo.ttft_ms that fits these prompts."
    return Finding("long_prompts", "First tokens wait for prefill, not the queue", figures, advice)


def _slow_model(e: Evidence) -> Finding | None:
    if min(e.one_row_s, e.itl.mean) <= e.tpot_slo_s:
        return None
    figures = [f"A step for a single request takes {duration(e.one_row_s)}.", _describe_itl(e)]
    advice = "Give speculation.draft_model a small model, choose a smaller model.id, or raise "
    return Finding("slow_model", "The model is too slow here", figures, f"{advice}slo.tpot_ms.")


def _crowded_batch(e: Evidence) -> Finding | None:
    seconds = e.table.totals(series.STEP_TIME, "kind", "batch_size")
    counts = e.table.totals(series.STEPS, "kind", "batch_size")
    steps_s = {
        band: seconds["decode", band] / counts["decode", band]
        for band in series.BATCH_BANDS.names
        if counts["decode", band]
    }
    slowest_s = max(steps_s.values(), default=e.itl.mean)
    is_shared = e.while_active(lambda r: r.num_running / max(1, r.num_decoders)) > 2
    if e.itl.mean <= e.tpot_slo_s or slowest_s < 1.5 * e.one_row_s or not is_shared:
        return None
    by_size = {"1": e.one_row_s, **steps_s}
    figures = [
        _describe_itl(e),
        "A decoding step, by the number of its requests: "
        + ", ".join(f"{band}: {duration(step_s)}" for band, step_s in by_size.items())
        + ".",
    ]
    advice = f"Raise {_MORE_DECODERS}."
    if e.settings.engine.max_batch_size != "slo":
        advice = (
            f"Set engine.max_batch_size to slo. For those that then wait, raise {_MORE_DECODERS}."
        )
    return Finding("crowded_batch", "Tokens slow down as the batch grows", figures, advice)


def _bad_tail(e: Evidence) -> Finding | None:
    if e.ttft.count < _MIN_REQUESTS_FOR_A_TAIL or e.while_active(lambda r: r.utilization) < _BUSY:
        return None
    is_queued = e.queue.quantile(0.99) > e.prefill.quantile(0.99)
    prefills = "Some prompts take long to prefill. Put what prompts share at their start."
    stalls = "Some steps are long. Lower engine.max_step_tokens or engine.max_batch_size."
    for latency, histogram, slo_s, what, advice in [
        (
            series.TTFT,
            e.ttft,
            e.ttft_slo_s,
            "The first token",
            _FOR_BURSTS if is_queued else prefills,
        ),
        (series.ITL, e.itl, e.tpot_slo_s, "The next token", stalls),
    ]:
        p50_s, p99_s = histogram.quantile(0.5), histogram.quantile(0.99)
        if p50_s <= slo_s and p99_s > 2 * slo_s:
            figures = [
                _throughput(e.active),
                f"{what} takes {duration(p50_s)} at p50 and {duration(p99_s)} at p99; the SLO is "
                f"{duration(slo_s)}.",
                e.describe_worst_cohort(latency, 0.99),
            ]
            return Finding("bad_tail", "Throughput is high, but p99 is bad", figures, advice)
    return None


def _misses(e: Evidence) -> Finding | None:
    """The last resort: a server that misses its SLO in no known pattern is not called well."""
    num_failed = e.table.total(series.REQUESTS, outcome="failed")
    if e.missed_share <= _TOLERATED_MISSES or e.num_missed == num_failed:
        return None
    figures = [f"{e.num_refused:.0f} were refused."] * bool(e.num_refused)
    if e.ttft.count:
        figures += [
            f"The first token takes {duration(e.ttft.mean)} on average, {duration(e.queue.mean)} "
            f"of it in the queue; slo.ttft_ms is {e.settings.slo.ttft_ms:g}.",
            e.describe_worst_cohort(series.TTFT, 0.95),
            _describe_itl(e),
        ]
    figures = figures or [f"{e.num_missed:.0f} client(s) left before a first token that was late."]
    if e.ttft.mean > e.ttft_slo_s and e.queue.mean > e.prefill.mean:
        return Finding("misses", "Requests queue at times, and miss the SLO", figures, _FOR_BURSTS)
    advice = "If it goes on, look for other work on the machine, or loosen the settings under slo."
    return Finding("misses", "Requests miss the SLO, in no clear pattern", figures, advice)


def _are_rows_full(e: Evidence) -> bool:
    return e.while_queued(lambda r: r.num_running / max(1, r.num_rows)) > _FULL


def _describe_batch(mean_of: _Mean) -> str:
    running, rows = mean_of(lambda r: r.num_running), mean_of(lambda r: r.num_rows)
    return f"{running:.0f} of {rows:.0f} places taken"


def _describe_itl(e: Evidence) -> str:
    return (
        f"Tokens come {duration(e.itl.mean)} apart on average; slo.tpot_ms is "
        f"{e.settings.slo.tpot_ms:g}."
    )


def _throughput(intervals: Sequence[Interval]) -> str:
    prefill_rate, decode_rate = (tokens_per_s(intervals, phase) for phase in ("prefill", "decode"))
    return f"The Decoders read {prefill_rate:,.0f} and wrote {decode_rate:,.0f} tokens a second."
