"""The figures of one window that a diagnosis weighs."""

from collections.abc import Callable

from tokenlift.config import Settings
from tokenlift.telemetry import series
from tokenlift.telemetry.history import Reading, Window, mean

_LEAST_QUEUED_READINGS = 3


def duration(seconds: float) -> str:
    """With three significant digits, so that rounding adds little to a percentile's error."""
    value, unit = (1000 * seconds, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


class Evidence:
    """Means leave out the moments without requests, so that a pause hides nothing."""

    def __init__(self, window: Window, settings: Settings) -> None:
        self.window, self.table, self.settings = window, window.table, settings
        self.ttft_slo_s, self.tpot_slo_s = settings.slo.seconds
        self.queue, self.ttft, self.gaps = map(
            self.table.histogram, (series.QUEUE, series.TTFT, series.GAPS)
        )
        self.num_met = self.table.total(series.REQUESTS, slo="met")
        self.num_missed = self.table.total(series.REQUESTS, slo="missed")
        self.num_refused = self.table.total(series.REQUESTS, outcome="refused")
        self.active = [r for r in window.readings if r.num_waiting or r.num_running]
        self.queued = [reading for reading in self.active if reading.num_waiting]

    def while_active(self, figure: Callable[[Reading], float]) -> float:
        return mean([figure(reading) for reading in self.active])

    def while_queued(self, figure: Callable[[Reading], float]) -> float:
        return mean([figure(reading) for reading in self.queued])

    @property
    def missed_share(self) -> float:
        return self.num_missed / max(1, self.num_met + self.num_missed)

    @property
    def one_row_s(self) -> float:
        return mean([r.one_row_s for r in self.window.readings if r.num_decoders])

    @property
    def has_a_standing_queue(self) -> bool:
        """Requests wait most of the time, and for longer than the SLO allows."""
        if len(self.queued) < max(_LEAST_QUEUED_READINGS, len(self.active) / 2):
            return False
        return bool(self.num_refused) or self._long_wait_s > self.ttft_slo_s

    def describe_queue(self) -> list[str]:
        counts = [reading.num_waiting for reading in self.queued]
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
        return max(self.queue.quantile(0.95), *(r.longest_wait_s for r in self.queued))
