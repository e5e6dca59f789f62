"""Tells the requests that asked for it their position in the queue, with one question for all."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenlift.deployments.calls import detach
from tokenlift.protocol.errors import Unavailable

_POSITION_POLL_S = 0.5
_POSITION_AFTER_S = 0.25  # a request that waits less than this is told no position


@dataclass
class _Subscriber:
    notify: Callable[[int], object]
    since: float
    is_granted: bool = False  # if so, it waits in a Decoder for the next free row


class QueuePositions:
    def __init__(self, ask: Callable[[list[str]], Awaitable[dict[str, int]]]) -> None:
        self._ask = ask
        self._subscribers: dict[str, _Subscriber] = {}
        self._polling: asyncio.Task[None] | None = None

    def subscribe(self, request_id: str, notify: Callable[[int], object]) -> None:
        self._subscribers[request_id] = _Subscriber(notify, time.monotonic())
        if self._polling is None or self._polling.done():
            self._polling = detach(self._poll())

    def note_grant(self, request_id: str) -> None:
        if subscriber := self._subscribers.get(request_id):
            subscriber.is_granted = True

    def unsubscribe(self, request_id: str) -> None:
        self._subscribers.pop(request_id, None)

    async def _poll(self) -> None:
        while self._subscribers:
            await asyncio.sleep(_POSITION_POLL_S)
            positions = {}
            if queued := [name for name, one in self._subscribers.items() if not one.is_granted]:
                with contextlib.suppress(Unavailable):
                    positions = await self._ask(queued)
            for name, one in self._subscribers.items():
                position = 1 if one.is_granted else positions.get(name)
                if position and time.monotonic() - one.since > _POSITION_AFTER_S:
                    one.notify(position)
