"""Sends a response in pieces, and notices a client that has stopped reading them."""

import asyncio
import time
import types
from collections.abc import Awaitable, Generator, Iterable, Iterator, Mapping
from typing import Any

from starlette.types import Send

_PIECE_LENGTH = 256 << 10
_TURN_S = 0.001


class Sender:
    """Times itself with one timer, since a timeout around each token costs as much as its write."""

    def __init__(self, send_start: Send, send_body: Send, client_timeout_s: float) -> None:
        self._send_start, self._send_body, self._timeout_s = send_start, send_body, client_timeout_s
        self.written_at = time.monotonic()  # when the last write began
        self._is_writing = False
        self.is_blocked = False  # a `write_at_once` waits for room in the connection's buffer
        self._rest: asyncio.Task[None] | None = None  # of that write

    async def start(self, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send_start({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, text: str, is_last: bool = False) -> None:
        if self._rest:
            await self._rest
            self._rest = None
        self.written_at, self._is_writing = time.monotonic(), True
        await self._send_body(
            {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        )
        self._is_writing = False

    def write_at_once(self, text: str) -> None:
        """Writes from a callback. No other write may be under way, or blocked.

        ASGI's `send` seldom has to wait. So it is run here, and gets a task only if it does wait.
        """
        self.written_at = time.monotonic()
        message = {"type": "http.response.body", "body": text.encode(), "more_body": True}
        for awaited in (sending := self._send_body(message).__await__()):
            self._is_writing = self.is_blocked = True
            self._rest = asyncio.create_task(self._finish(_resume(sending, awaited)))
            break

    async def write_json(self, parts: Iterable[str], headers: Mapping[str, str]) -> None:
        """A whole response. The parts are never all joined, and others run between them."""
        headers, has_started = {**headers, "content-type": "application/json"}, False
        piece: list[str] = []
        length, paused_at = 0, time.monotonic()
        for part in _cut_long(parts):
            piece.append(part)
            if (length := length + len(part)) > _PIECE_LENGTH:
                if not has_started:
                    await self.start(headers)
                await self.write("".join(piece))
                has_started, piece, length = True, [], 0
            if time.monotonic() - paused_at > _TURN_S:
                await asyncio.sleep(0)
                paused_at = time.monotonic()
        rest = "".join(piece)
        if not has_started:
            await self.start({**headers, "content-length": str(len(rest.encode()))})
        await self.write(rest, is_last=True)

    def seconds_to_stall(self) -> float:
        """How much longer the client has, at the least, before it counts as stalled."""
        return self._timeout_s - (time.monotonic() - self.written_at) * self._is_writing

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()

    async def _finish(self, sending: Awaitable[None]) -> None:
        await sending
        self._is_writing = self.is_blocked = False


def _cut_long(parts: Iterable[str]) -> Iterator[str]:
    """The client's timeout runs for each write, so a slow reader must never get a long one."""
    for part in parts:
        for start in range(0, len(part), _PIECE_LENGTH):
            yield part[start : start + _PIECE_LENGTH]


@types.coroutine
def _resume(coroutine: Generator[Any, None, None], awaited: object) -> Generator[Any, None, None]:
    """Goes on with a coroutine that was run by hand until it waited for `awaited`."""
    yield awaited
    yield from coroutine
