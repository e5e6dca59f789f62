"""The figures of one window that a diagnosis weighs."""

from collections.abc import Callable, Sequence

from tokenlift.config.settings import Settings
from tokenlift.telemetry import series
from tokenlift.telemetry.history import BusyWindow, Moment, Reading, mean

_LEAST_QUEUED_READINGS = 3


def duration(seconds: float) -> str:
    """With three significant digits, so that rounding adds little to a percentile's error."""
    value, unit = (1000 * seconds, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


class Evidence:
    """Means leave out the moments without requests, so that a pause hides nothing."""

    def __init__(self, window: BusyWindow, settings: Settings) -> None:
        self.window, self.table, self.settings = window, window.table, settings
        self.ttft_slo_s, self.tpot_slo_s = settings.slo.seconds
        self.queue, self.prefill, self.ttft, self.gaps, self._end_to_end = map(
            self.table.histogram, series.LATENCIES
        )
        self.num_met = self.table.total(series.REQUESTS, slo="met")
        self.num_missed = self.table.total(series.REQUESTS, slo="missed")
        self.num_refused = self.table.total(series.REQUESTS, outcome="refused")
        self.active = [one for one in window.moments if one.reading and one.reading.has_requests]
        self.queued = _with_a_queue(window.moments)
        # Requests wait most of the time, and for longer than the SLO allows.
        self.has_a_standing_queue = (
            len(self.queued) >= max(_LEAST_QUEUED_READINGS, len(self.active) / 2)
        ) and (self.num_refused > 0 or self._long_wait_s > self.ttft_slo_s)
        if not self.has_a_standing_queue and self._did_most_requests_queue:
            self.queued = _with_a_queue(self._lead_in) + self.queued
            self.has_a_standing_queue = len(self.queued) >= _LEAST_QUEUED_READINGS

    def while_active(self, figure: Callable[[Reading], float]) -> float:
        return _mean_over(self.active, figure)

    def while_queued(self, figure: Callable[[Reading], float]) -> float:
        return _mean_over(self.queued, figure)

    @property
    def missed_share(self) -> float:
        return self.num_missed / max(1, self.num_met + self.num_missed)

    @property
    def one_row_s(self) -> float:
        return mean([r.one_row_s for r in _readings(self.window.moments) if r.num_decoders])

    def describe_queue(self) -> list[str]:
        counts = [reading.num_waiting for reading in _readings(self.queued)]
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
        return max(self.queue.quantile(0.95), *(r.longest_wait_s for r in _readings(self.queued)))

    @property
    def _did_most_requests_queue(self) -> bool:
        """A request is counted as it ends, when the queue that it waited in may be long gone."""
        return self.queue.quantile(0.5) > self.ttft_slo_s and self.queue.mean > self.prefill.mean

    @property
    def _lead_in(self) -> list[Moment]:
        """The moments before the window in which its requests may have been in the server."""
        lifetime_s = max(self.ttft.quantile(1), self._end_to_end.quantile(1))
        since = self.window.moments[0].at - lifetime_s
        return [moment for moment in self.window.earlier if moment.at >= since]


def _readings(moments: Sequence[Moment]) -> list[Reading]:
    return [moment.reading for moment in moments if moment.reading]


def _with_a_queue(moments: Sequence[Moment]) -> list[Moment]:
    return [moment for moment in moments if moment.reading and moment.reading.num_waiting]


def _mean_over(moments: Sequence[Moment], figure: Callable[[Reading], float]) -> float:
    """A reading's utilization is of the time before it, so the first after a pause is too low."""
    settled = [moment for moment in moments if not moment.follows_idle]
    return mean([figure(reading) for reading in _readings(settled or moments)])
