"""Server-sent events: their frames, and the response that carries them."""

import asyncio
from collections.abc import Mapping

from starlette.types import Send

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ClientStalled(Exception):
    """The client has stopped reading, or its connection is broken."""


def data_frame(data: str) -> str:
    return f"data: {data}\n\n"


def comment_frame(text: str) -> str:
    return f": {text}\n\n"


class EventStream:
    def __init__(self, send: Send, client_timeout_s: float) -> None:
        self._send, self._timeout_s = send, client_timeout_s

    async def start(self, extra_headers: Mapping[str, str]) -> None:
        headers = [(k.encode(), v.encode()) for k, v in {**_HEADERS, **extra_headers}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, frames: str, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": frames.encode(), "more_body": not is_last}
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._send(message)
        except (TimeoutError, OSError):
            raise ClientStalled from None
