"""Every counter and histogram, and the cohorts by which they are split."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple


class Series(NamedTuple):
    """Each label's values come from the settings or from a fixed list, never from a request."""

    name: str
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()  # a histogram's `le` buckets

    @property
    def is_time(self) -> bool:
        return self.name.endswith("_seconds")

    def edges(self, slos_s: Sequence[float] = ()) -> tuple[float, ...]:
        extra = slos_s if self.is_time else ()
        return tuple(sorted({*self.buckets, *extra, math.inf}))


def _log_buckets(least: float, most: float) -> tuple[float, ...]:
    steps = (round(n * 10.0**power, 6) for power in range(-3, 3) for n in (1, 1.5, 2, 3, 5, 7))
    return tuple(edge for edge in steps if least <= edge <= most)


def _powers_of_two(most: int) -> tuple[float, ...]:
    return tuple(float(1 << power) for power in range(most.bit_length()))


class Bands:
    """Ranges of whole numbers, as label values: `1-64`, `65-512`, `513+`."""

    def __init__(self, *ends: int) -> None:
        self._ends = ends
        starts = [1, *(end + 1 for end in ends)]
        closed = (f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=False))
        self.names = [*closed, f"{starts[-1]}+"]

    def of(self, count: int) -> str:
        return self.names[bisect.bisect_left(self._ends, count)]


PROMPT_BANDS = Bands(128, 512, 2048, 8192)
OUTPUT_BANDS = Bands(64, 512)
BATCH_BANDS = Bands(1, 2, 4, 8, 16, 32, 64, 128)

QUANTILES = (0.5, 0.95, 0.99)  # the percentiles that are shown

_TENANT = ("tenant",)
COHORT = ("tenant", "priority", "prompt_length", "output_length")
_WAITS = _log_buckets(0.01, 300)

QUEUE = Series("queue_seconds", "From a request's arrival to its prefill.", COHORT, _WAITS)
PREFILL = Series("prefill_seconds", "From the start of prefill to the first token.", COHORT, _WAITS)
TTFT = Series("time_to_first_token_seconds", "Queue and prefill together.", COHORT, _WAITS)
ITL = Series("inter_token_latency_seconds", "Between two tokens.", COHORT, _log_buckets(0.002, 10))
END_TO_END = Series("request_duration_seconds", "From arrival to completion.", COHORT, _WAITS)
LATENCIES = (QUEUE, PREFILL, TTFT, ITL, END_TO_END)

REQUESTS = Series(
    "requests_total", "Requests that have ended.", ("tenant", "priority", "outcome", "slo")
)
DEGRADED = Series("degraded_requests_total", "Requests that the breaker degraded.", _TENANT)
PROMPT_TOKENS = Series("prompt_tokens_total", "Prompt tokens of ended requests.", _TENANT)
CACHED_TOKENS = Series("cached_tokens_total", "Prompt tokens found in the prefix cache.", _TENANT)
OUTPUT_TOKENS = Series("output_tokens_total", "Output tokens of ended requests.", _TENANT)
DRAFT_TOKENS = Series("draft_tokens_total", "Guesses that were checked.", ("tenant", "verdict"))
FAILOVERS = Series("failovers_total", "Choices that lost their Decoder.", _TENANT)

STEP_REQUESTS = Series("batch_size", "Requests in a step.", (), _powers_of_two(256))
STEP_TOKENS = Series("step_tokens", "Tokens in a step.", (), _powers_of_two(4096))
STEPS = Series("steps_total", "Forward passes.", ("kind", "batch_size"))
STEP_TIME = Series("step_seconds_total", "Time in forward passes.", ("kind", "batch_size"))
COMPUTED = Series("computed_tokens_total", "Tokens read, or written, by Decoders.", ("phase",))
PREEMPTIONS = Series("preemptions_total", "Requests that lost their place.", ("cause",))

ALL = [value for value in list(globals().values()) if isinstance(value, Series)]
