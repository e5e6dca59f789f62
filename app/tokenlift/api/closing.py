"""An orderly stop: new requests are refused, and those in progress get time to finish."""

import asyncio
import contextlib
from collections.abc import Iterator

from tokenlift.protocol.errors import Unavailable

_ERROR_GRACE_S = 2.0  # for sending an error to each request that didn't finish in time


class Closing:
    def __init__(self) -> None:
        self.has_begun = False
        self.error = Unavailable("The server is shutting down.")
        self._in_progress: set[asyncio.Future[Exception]] = set()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    async def close(self, grace_s: float) -> None:
        """Refuses new requests. Those that don't finish within `grace_s` end with an error."""
        self.has_begun = True
        await self._wait_until_empty(grace_s)
        for interruption in self._in_progress:
            if not interruption.done():
                interruption.set_result(self.error)
        await self._wait_until_empty(_ERROR_GRACE_S)

    @contextlib.contextmanager
    def watch(self, interruption: asyncio.Future[Exception]) -> Iterator[None]:
        """Counts a request as in progress. The future gets the error with which it must end."""
        self._in_progress.add(interruption)
        self._is_empty.clear()
        try:
            yield
        finally:
            self._in_progress.remove(interruption)
            if not self._in_progress:
                self._is_empty.set()

    async def _wait_until_empty(self, limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), limit_s)
