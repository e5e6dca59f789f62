"""Decides when a Decoder is saturated, so that new sampled requests are degraded."""

from tokenlift.config.settings import BreakerSettings
from tokenlift.scheduling.smoothing import Smoothed

_RESET_SHARE = 0.8  # of the threshold


class Breaker:
    def __init__(self, settings: BreakerSettings) -> None:
        self.is_tripped = False
        self._settings = settings
        self._signal = Smoothed()
        self._saturated_since: float | None = None

    def observe(self, utilization: float, fullness: float, now: float) -> None:
        """Utilization alone reads near 1 for a single stream, however much room is left."""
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
