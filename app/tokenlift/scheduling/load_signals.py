"""The two answers to load that lasts: degrade new requests, and ask for more Decoders.

Both follow a moving average, so that a short burst sets off neither.
"""

import math

from tokenlift.config.settings import BreakerSettings

_TIME_CONSTANT_S = 2.0


class _MovingAverage:
    """An exponential average over time. Samples come unevenly, and each holds until the next."""

    def __init__(self) -> None:
        self.value = 0.0
        self._sample = 0.0
        self._sampled_at = -math.inf

    def update(self, sample: float, now: float) -> float:
        kept = math.exp((self._sampled_at - now) / _TIME_CONSTANT_S)
        self.value = self._sample + (self.value - self._sample) * kept
        self._sample, self._sampled_at = sample, now
        return self.value


_RESET_SHARE = 0.8  # a tripped breaker resets below this share of its threshold


class Breaker:
    """Trips while one Decoder is saturated. New sampled requests on it are then degraded."""

    def __init__(self, settings: BreakerSettings) -> None:
        self.is_tripped = False
        self._settings = settings
        self._signal = _MovingAverage()
        self._saturated_since: float | None = None

    def observe(self, utilization: float, fullness: float, now: float) -> None:
        """`fullness` weights the utilization, which is near 1 even for a single stream."""
        weight = fullness if self._settings.signal == "weighted" else 1.0
        signal = self._signal.update(utilization * weight, now)
        limit = self._settings.threshold * (_RESET_SHARE if self.is_tripped else 1.0)
        if not (self._settings.enabled and signal > limit):
            self.is_tripped, self._saturated_since = False, None
            return
        if self._saturated_since is None:
            self._saturated_since = now
        # A burst fills a Decoder too, and is over before degrading anything could help.
        self.is_tripped = now - self._saturated_since >= self._settings.delay_s


# A Decoder is removed only if the others would be at most this full. If they were fuller, a queue
# would form and bring it back.
_MAX_FULLNESS = 0.7
# Demand stays above zero for this long after a request, because the autoscaler only samples it.
_LAST_USE_S = 2.0


class Demand:
    """How many Decoders the load calls for. Serve's autoscaler adds the delays and the bounds."""

    def __init__(self, target_queue_depth: float) -> None:
        self.num_wanted = 1
        self._target = target_queue_depth
        self._depth = _MovingAverage()
        self._running = _MovingAverage()
        self._used_at = -math.inf

    def note_use(self, now: float) -> None:
        self._used_at = now

    def observe(self, queue_depth: int, shares: list[float], now: float) -> None:
        """`shares` has, for each Decoder, how much of it the running work takes."""
        if queue_depth or any(shares):
            self.note_use(now)
        depth = self._depth.update(queue_depth, now)
        running = self._running.update(sum(shares), now)
        needed = len(shares) if depth >= 1 else min(len(shares), math.ceil(running / _MAX_FULLNESS))
        # The average lags behind the queue. Taking the smaller adds no Decoder for a past burst.
        for_queue = math.ceil(min(depth, queue_depth) / self._target)
        self.num_wanted = max(1, needed, for_queue) if now - self._used_at < _LAST_USE_S else 0
