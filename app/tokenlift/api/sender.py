"""Sends a response in pieces, and notices a client that has stopped reading them."""

import asyncio
import time
from collections.abc import Iterable, Mapping

from starlette.types import Send

_PIECE_LENGTH = 256 << 10
_TURN_S = 0.001


class Sender:
    """Times itself with one timer, since a timeout around each token costs as much as its write."""

    def __init__(self, send: Send, client_timeout_s: float) -> None:
        self._send, self._timeout_s = send, client_timeout_s
        self.written_at = time.monotonic()  # when the last write began
        self._is_writing = False

    async def start(self, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, text: str, is_last: bool = False) -> None:
        self.written_at, self._is_writing = time.monotonic(), True
        await self._send(
            {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        )
        self._is_writing = False

    async def write_json(self, parts: Iterable[str], headers: Mapping[str, str]) -> None:
        """A whole response. The parts are never all joined, and others run between them."""
        headers, has_started = {**headers, "content-type": "application/json"}, False
        piece: list[str] = []
        length, paused_at = 0, time.monotonic()
        for part in parts:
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
