"""The server's last few minutes, in intervals of a second, for the console and the diagnosis."""

import statistics
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tokenlift.protocol.metrics import SampleKey
from tokenlift.protocol.scheduling import ClusterStatus
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import SUM, CountsView

LONGEST_WINDOW_S = 300
_MAX_SLIDING_SUMS = 8


class Gauges(NamedTuple):
    """The whole server at one moment."""

    num_decoders: int
    num_waiting: int  # in the queue, or in a Decoder without a batch row
    num_capped: int  # of those, held by their tenants' own limits
    longest_wait_s: float  # in the queue
    num_running: int
    num_rows: int
    cache_share: float
    utilization: float
    work_share: float
    one_row_s: float

    @property
    def has_requests(self) -> bool:
        return bool(self.num_waiting or self.num_running)

    @classmethod
    def of(cls, status: ClusterStatus) -> "Gauges":
        reports = status.reports
        loads = [report.load for report in reports]
        num_without_row = sum(load.num_waiting for load in loads)
        num_tokens = sum(load.num_cache_tokens for load in loads)
        num_free = sum(max(0, load.num_free_tokens) for load in loads)
        return cls(
            num_decoders=len(loads),
            num_waiting=status.num_waiting + num_without_row,
            num_capped=sum(queue.num_capped for queue in status.tenant_queues),
            longest_wait_s=max((max(queue.waits_s) for queue in status.tenant_queues), default=0.0),
            num_running=sum(load.num_requests for load in loads) - num_without_row,
            num_rows=sum(load.num_rows for load in loads),
            cache_share=(num_tokens - num_free) / max(1, num_tokens),
            utilization=mean([report.utilization for report in reports]),
            work_share=mean([report.work_share for report in reports]),
            one_row_s=mean([load.one_row_s for load in loads]),
        )


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else 0.0


class Interval(NamedTuple):
    """About one second: what was counted in it, and the gauges at its end."""

    at: float
    duration_s: float
    gauges: Gauges | None  # None while the Scheduler doesn't answer
    delta: Mapping[SampleKey, float]
    is_busy: bool  # a request was in the server, or something was counted
    follows_idle: bool  # no request was in the server when it began


def tokens_per_s(intervals: Sequence[Interval], phase: str) -> float:
    key = series.COMPUTED.name, (phase,), SUM
    seconds = sum(interval.duration_s for interval in intervals)
    return sum(interval.delta.get(key, 0) for interval in intervals) / seconds if seconds else 0.0


class Window(NamedTuple):
    intervals: list[Interval]
    table: CountsView

    @property
    def gauges(self) -> list[Gauges]:
        return [interval.gauges for interval in self.intervals if interval.gauges]


class BusyWindow(NamedTuple):
    """What a diagnosis looks at. Idle intervals are left out, so idle time doesn't change it."""

    intervals: list[Interval]
    table: CountsView
    earlier: list[Interval]  # the busy intervals before it, in which its requests may have waited
    latest: Interval | None  # busy or not
    reach_s: float  # how far back it reaches from now


class _SlidingSum:
    """The sum of a window's deltas. A poll pays only for the intervals that entered or left it."""

    def __init__(self) -> None:
        self._intervals: dict[float, Interval] = {}
        self._samples: dict[SampleKey, float] = {}
        self._num_terms = Counter[SampleKey]()

    def of(self, intervals: Sequence[Interval]) -> Mapping[SampleKey, float]:
        before, self._intervals = self._intervals, {interval.at: interval for interval in intervals}
        for at in before.keys() - self._intervals.keys():
            self._add(before[at], -1)
        for at in sorted(self._intervals.keys() - before.keys()):
            self._add(self._intervals[at], 1)
        return self._samples

    def _add(self, interval: Interval, sign: int) -> None:
        samples, num_terms = self._samples, self._num_terms
        for key, value in interval.delta.items():
            if count := num_terms.get(key, 0) + sign:
                samples[key], num_terms[key] = samples.get(key, 0.0) + sign * value, count
            else:
                del samples[key], num_terms[key]


class History:
    def __init__(self, slos_s: Sequence[float], now: float) -> None:
        self.noted_at = now
        self._slos_s = slos_s
        self._intervals: deque[Interval] = deque()
        self._sums: dict[Hashable, _SlidingSum] = {}

    def note(
        self, status: ClusterStatus | None, delta: Mapping[SampleKey, float], now: float
    ) -> None:
        gauges = Gauges.of(status) if status else None
        previous = self._intervals[-1].gauges if self._intervals else None
        is_busy = bool(gauges and gauges.has_requests) or any(delta.values())
        follows_idle = not (previous and previous.has_requests)
        self._intervals.append(
            Interval(now, now - self.noted_at, gauges, delta, is_busy, follows_idle)
        )
        self.noted_at = now
        needed_from = min([now - LONGEST_WINDOW_S, *(m.at for m in self._busy(LONGEST_WINDOW_S))])
        while self._intervals[0].at < needed_from:
            self._intervals.popleft()

    def last(self, seconds: float) -> list[Interval]:
        return [
            one for one in self._intervals if self.noted_at - one.at + one.duration_s / 2 < seconds
        ]

    def window(self, seconds: float, tenant: str | None = None) -> Window:
        intervals = self.last(seconds)
        return Window(intervals, self._table(seconds, intervals, tenant))

    def busy_window(self, seconds: float) -> BusyWindow:
        intervals = self._busy(seconds)
        reach_s, earlier = sum(interval.duration_s for interval in self.last(seconds)), []
        if intervals:
            reach_s = max(reach_s, self.noted_at - intervals[0].at + intervals[0].duration_s)
            earlier = [one for one in self._intervals if one.is_busy and one.at < intervals[0].at]
        table = self._table(("busy", seconds), intervals, None)
        latest = self._intervals[-1] if self._intervals else None
        return BusyWindow(intervals, table, earlier, latest, reach_s)

    def _busy(self, seconds: float) -> list[Interval]:
        """The last busy intervals, up to `seconds` of them. Empty after that much idle time.

        A run of busy intervals leaves the window whole, once its end is `seconds` before the last
        busy interval. Cut in two, an overload would show long waits without the queue behind them.
        """
        taken, taken_s, is_in_run = list[Interval](), 0.0, False
        for interval in reversed(self._intervals):
            age_s = (
                (taken[0].at if taken else self.noted_at) - interval.at + interval.duration_s / 2
            )
            is_too_old = age_s >= seconds and not (is_in_run and interval.is_busy)
            if is_too_old or (taken and taken_s + interval.duration_s / 2 >= seconds):
                break
            if is_in_run := interval.is_busy:
                taken.append(interval)
                taken_s += interval.duration_s
        return taken[::-1]

    def _table(
        self, kind: Hashable, intervals: Sequence[Interval], tenant: str | None
    ) -> CountsView:
        """Windows of one kind share a sum."""
        if kind not in self._sums and len(self._sums) >= _MAX_SLIDING_SUMS:
            self._sums.clear()
        samples = self._sums.setdefault(kind, _SlidingSum()).of(intervals)
        return CountsView(samples, self._slos_s, tenant)
