"""What each process has counted, and what the console shows of a request."""

from collections.abc import Mapping
from typing import NamedTuple

TIMELINE_S = 30.0  # how far back the console looks

# Names one number: its series, its labels' values, and the upper edge of its histogram bucket.
SampleKey = tuple[str, tuple[str, ...], float]


class MetricsSnapshot(NamedTuple):
    """All that one process has counted since `begun_at`."""

    source: str
    model: str
    begun_at: float
    version: int
    samples: Mapping[SampleKey, float]
    archived: tuple[str, ...] = ()  # the sources whose snapshots this one replaces


class RequestTimeline(NamedTuple):
    """A request's time in one Decoder. Each time is in seconds ago, or None if yet to come."""

    tenant: str
    num_prompt_tokens: int
    num_output_tokens: int
    sent_s: float
    row: int | None = None  # in the batch; None while it waits
    started_s: float | None = None
    first_token_s: float | None = None
    ended_s: float | None = None
