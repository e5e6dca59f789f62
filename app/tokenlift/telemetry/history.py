"""The last few minutes, second by second."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenlift.protocol import Cell, Census
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import SUM, Counts, Table

LONGEST_WINDOW_S = 300


class Reading(NamedTuple):
    """The whole server at one moment."""

    num_decoders: int
    num_waiting: int  # in the queue, or in a Decoder without a place
    num_capped: int  # of those, held by their tenants' own limits
    longest_wait_s: float  # in the queue
    num_running: int
    num_places: int
    cache_share: float
    utilization: float
    work_share: float
    one_row_s: float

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
            num_places=sum(load.num_places for load in loads),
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


def tokens_per_s(moments: Sequence[Moment], phase: str) -> float:
    cell = series.COMPUTED.name, (phase,), SUM
    seconds = sum(moment.seconds for moment in moments)
    return sum(moment.news.get(cell, 0) for moment in moments) / seconds if seconds else 0.0


class Window(NamedTuple):
    moments: list[Moment]
    table: Table

    @property
    def seconds(self) -> float:
        return sum(moment.seconds for moment in self.moments)

    @property
    def readings(self) -> list[Reading]:
        return [moment.reading for moment in self.moments if moment.reading]


class History:
    def __init__(self, slos_s: Sequence[float], now: float) -> None:
        self._slos_s = slos_s
        self._moments: deque[Moment] = deque()
        self._noted_at = now

    def note(self, census: Census | None, news: Mapping[Cell, float], now: float) -> None:
        reading = Reading.of(census) if census else None
        self._moments.append(Moment(now, now - self._noted_at, reading, news))
        self._noted_at = now
        while now - self._moments[0].at > LONGEST_WINDOW_S:
            self._moments.popleft()

    def last(self, seconds: float) -> list[Moment]:
        return [one for one in self._moments if self._noted_at - one.at + one.seconds / 2 < seconds]

    def window(self, seconds: float, tenant: str | None = None) -> Window:
        moments, counts = self.last(seconds), Counts()
        for moment in moments:
            counts.update(moment.news)
        return Window(moments, Table(counts.cells, self._slos_s, tenant))
