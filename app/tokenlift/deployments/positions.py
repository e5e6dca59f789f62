"""Tells the requests that asked for it where they stand in the queue, with one call for all."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenlift.deployments.calls import detach
from tokenlift.protocol.errors import Unavailable

_PERIOD_S = 0.5
_LEAST_WAIT_S = 0.25  # most requests have started by then


@dataclass
class _Follower:
    tell: Callable[[int], object]
    since: float
    is_granted: bool = False  # so it waits in a Decoder, for the next place


class Positions:
    def __init__(self, ask: Callable[[list[str]], Awaitable[dict[str, int]]]) -> None:
        self._ask = ask
        self._followers: dict[str, _Follower] = {}
        self._polling: asyncio.Task[None] | None = None

    def follow(self, request_id: str, tell: Callable[[int], object]) -> None:
        self._followers[request_id] = _Follower(tell, time.monotonic())
        if self._polling is None or self._polling.done():
            self._polling = detach(self._poll())

    def note_grant(self, request_id: str) -> None:
        if follower := self._followers.get(request_id):
            follower.is_granted = True

    def drop(self, request_id: str) -> None:
        self._followers.pop(request_id, None)

    async def _poll(self) -> None:
        while self._followers:
            await asyncio.sleep(_PERIOD_S)
            positions = {}
            if queued := [name for name, one in self._followers.items() if not one.is_granted]:
                with contextlib.suppress(Unavailable):
                    positions = await self._ask(queued)
            for name, one in self._followers.items():
                position = 1 if one.is_granted else positions.get(name)
                if position and time.monotonic() - one.since > _LEAST_WAIT_S:
                    one.tell(position)
