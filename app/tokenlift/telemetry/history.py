"""The last few minutes, second by second."""

import statistics
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tokenlift.protocol.metrics import Cell
from tokenlift.protocol.scheduling import Census
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import SUM, Table

LONGEST_WINDOW_S = 300
_MAX_SLIDING_SUMS = 8


class Reading(NamedTuple):
    """The whole server at one moment."""

    num_decoders: int
    num_waiting: int  # in the queue, or in a Decoder without a place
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
    def of(cls, census: Census) -> "Reading":
        reports = census.reports
        loads = [report.load for report in reports]
        num_placeless = sum(load.num_waiting for load in loads)
        num_tokens = sum(load.num_cache_tokens for load in loads)
        num_free = sum(max(0, load.num_free_tokens) for load in loads)
        return cls(
            num_decoders=len(loads),
            num_waiting=census.num_waiting + num_placeless,
            num_capped=sum(line.num_capped for line in census.lines),
            longest_wait_s=max((max(line.waits_s) for line in census.lines), default=0.0),
            num_running=sum(load.num_requests for load in loads) - num_placeless,
            num_rows=sum(load.num_rows for load in loads),
            cache_share=(num_tokens - num_free) / max(1, num_tokens),
            utilization=mean([report.utilization for report in reports]),
            work_share=mean([report.work_share for report in reports]),
            one_row_s=mean([load.one_row_s for load in loads]),
        )


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else 0.0


class Moment(NamedTuple):
    at: float
    seconds: float  # since the one before
    reading: Reading | None  # None while the Scheduler doesn't answer
    news: Mapping[Cell, float]
    is_busy: bool  # a request was in the server, or something was counted
    follows_idle: bool  # the reading before this one had no request


def tokens_per_s(moments: Sequence[Moment], phase: str) -> float:
    cell = series.COMPUTED.name, (phase,), SUM
    seconds = sum(moment.seconds for moment in moments)
    return sum(moment.news.get(cell, 0) for moment in moments) / seconds if seconds else 0.0


class Window(NamedTuple):
    moments: list[Moment]
    table: Table

    @property
    def readings(self) -> list[Reading]:
        return [moment.reading for moment in self.moments if moment.reading]


class BusyWindow(NamedTuple):
    """What a diagnosis looks at. It has no idle moments, and stays the same while they pass."""

    moments: list[Moment]
    table: Table
    earlier: list[Moment]  # busy ones too, in which its first requests may have waited
    latest: Moment | None  # busy or not
    seconds: float  # how far back it reaches from now


class _SlidingSum:
    """The news of a window. A poll pays only for the moments that have entered or left it."""

    def __init__(self) -> None:
        self._moments: dict[float, Moment] = {}
        self._cells: dict[Cell, float] = {}
        self._num_terms = Counter[Cell]()

    def of(self, moments: Sequence[Moment]) -> Mapping[Cell, float]:
        before, self._moments = self._moments, {moment.at: moment for moment in moments}
        for at in before.keys() - self._moments.keys():
            self._add(before[at], -1)
        for at in sorted(self._moments.keys() - before.keys()):
            self._add(self._moments[at], 1)
        return self._cells

    def _add(self, moment: Moment, sign: int) -> None:
        cells, num_terms = self._cells, self._num_terms
        for cell, value in moment.news.items():
            if count := num_terms.get(cell, 0) + sign:
                cells[cell], num_terms[cell] = cells.get(cell, 0.0) + sign * value, count
            else:
                del cells[cell], num_terms[cell]


class History:
    def __init__(self, slos_s: Sequence[float], now: float) -> None:
        self.noted_at = now
        self._slos_s = slos_s
        self._moments: deque[Moment] = deque()
        self._sums: dict[Hashable, _SlidingSum] = {}

    def note(self, census: Census | None, news: Mapping[Cell, float], now: float) -> None:
        reading = Reading.of(census) if census else None
        previous = self._moments[-1].reading if self._moments else None
        is_busy = bool(reading and reading.has_requests) or any(news.values())
        follows_idle = not (previous and previous.has_requests)
        self._moments.append(Moment(now, now - self.noted_at, reading, news, is_busy, follows_idle))
        self.noted_at = now
        needed_from = min([now - LONGEST_WINDOW_S, *(m.at for m in self._busy(LONGEST_WINDOW_S))])
        while self._moments[0].at < needed_from:
            self._moments.popleft()

    def last(self, seconds: float) -> list[Moment]:
        return [one for one in self._moments if self.noted_at - one.at + one.seconds / 2 < seconds]

    def window(self, seconds: float, tenant: str | None = None) -> Window:
        moments = self.last(seconds)
        return Window(moments, self._table(seconds, moments, tenant))

    def busy_window(self, seconds: float) -> BusyWindow:
        moments = self._busy(seconds)
        reach_s, earlier = sum(moment.seconds for moment in self.last(seconds)), []
        if moments:
            reach_s = max(reach_s, self.noted_at - moments[0].at + moments[0].seconds)
            earlier = [one for one in self._moments if one.is_busy and one.at < moments[0].at]
        table = self._table(("busy", seconds), moments, None)
        latest = self._moments[-1] if self._moments else None
        return BusyWindow(moments, table, earlier, latest, reach_s)

    def _busy(self, seconds: float) -> list[Moment]:
        """The last busy moments, up to `seconds` of them. Empty after as many idle ones.

        A run of busy moments leaves the window whole, once its end is `seconds` before the last
        busy moment. Cut in two, an overload would show long waits and not the queue behind them.
        """
        taken, taken_s, is_in_run = list[Moment](), 0.0, False
        for moment in reversed(self._moments):
            age_s = (taken[0].at if taken else self.noted_at) - moment.at + moment.seconds / 2
            is_too_old = age_s >= seconds and not (is_in_run and moment.is_busy)
            if is_too_old or (taken and taken_s + moment.seconds / 2 >= seconds):
                break
            if is_in_run := moment.is_busy:
                taken.append(moment)
                taken_s += moment.seconds
        return taken[::-1]

    def _table(self, kind: Hashable, moments: Sequence[Moment], tenant: str | None) -> Table:
        """Windows of one kind share a sum."""
        if kind not in self._sums and len(self._sums) >= _MAX_SLIDING_SUMS:
            self._sums.clear()
        cells = self._sums.setdefault(kind, _SlidingSum()).of(moments)
        return Table(cells, self._slos_s, tenant)
