"""An orderly stop: new requests are refused, and those in progress get time to finish."""

import asyncio
import contextlib

from tokenlift.protocol.errors import Unavailable

_ERROR_GRACE_S = 2.0  # for sending an error to each request that didn't finish in time


class Closing:
    """Each request runs inside `with closing:`, which counts it as in progress."""

    def __init__(self) -> None:
        self.has_begun = False
        self.time_is_up = asyncio.Event()
        self.error = Unavailable("The server is shutting down.")
        self._num_in_progress = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    async def close(self, grace_s: float) -> None:
        """Refuses new requests. Those that don't finish within `grace_s` end with an error."""
        self.has_begun = True
        await self._wait_until_empty(grace_s)
        self.time_is_up.set()
        await self._wait_until_empty(_ERROR_GRACE_S)

    def __enter__(self) -> None:
        self._num_in_progress += 1
        self._is_empty.clear()

    def __exit__(self, *exception: object) -> None:
        self._num_in_progress -= 1
        if self._num_in_progress == 0:
            self._is_empty.set()

    async def _wait_until_empty(self, limit_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), limit_s)
