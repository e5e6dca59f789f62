"""Lets a request that arrives cut short the time that drafts add to a step."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tokenlift_kernels.state import State


class Doorbell:
    """Any thread rings. The engine's thread listens, and answers by taking the request in."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._waiting: set[str] = set()
        self._listens_until = 0.0

    def ring(self, request_id: str) -> None:
        with self._lock:
            self._waiting.add(request_id)
            if time.monotonic() < self._listens_until:
                self._state.abandon[0] = True

    def answer(self, request_id: str) -> None:
        with self._lock:
            self._waiting.discard(request_id)

    @contextlib.contextmanager
    def listening(self, seconds: float) -> Iterator[None]:
        """A pass in this block is abandoned if a request waits, or comes within that time."""
        with self._lock:
            self._listens_until = time.monotonic() + seconds
            self._state.abandon[0] = bool(seconds and self._waiting)
        try:
            yield
        finally:
            with self._lock:
                self._listens_until = 0.0
                self._state.abandon[0] = False
