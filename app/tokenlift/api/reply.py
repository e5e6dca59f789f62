"""Sends a generation's reply, streamed or whole, for as long as its client is there to read it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tokenlift.api import sse
from tokenlift.api.dialects.base import ReplyWriter
from tokenlift.api.errors import as_api_error
from tokenlift.api.exchange import Exchange
from tokenlift.frontend.events import Admitted, Delta, Event
from tokenlift.frontend.generation import Generation
from tokenlift.frontend.memory import SMALL_BYTES
from tokenlift.telemetry.request_stats import RequestStats

_REPLY_BYTES_PER_BODY_BYTE = 32  # writing this much of a reply takes as long as reading one byte
_Result = TypeVar("_Result")


class Reply:
    def __init__(
        self, generation: Generation, writer: ReplyWriter, stats: RequestStats, exchange: Exchange
    ) -> None:
        self._generation, self._writer, self._stats = generation, writer, stats
        self._exchange, self._sender = exchange, exchange.sender
        self._keep_alive: asyncio.TimerHandle | None = None
        stats.id = writer.id

    async def send(self, keep_alive_s: float) -> None:
        """Ends early if the client leaves, its key is revoked, or the server must stop.

        An error is raised only while no status has been sent.
        """
        self._exchange.interruption.add_done_callback(self._abort)
        try:
            with self._generation:
                await self._exchange.while_wanted(self._answer(keep_alive_s))
        finally:
            self._exchange.interruption.remove_done_callback(self._abort)
            if self._keep_alive:
                self._keep_alive.cancel()

    def _abort(self, interruption: asyncio.Future[Exception]) -> None:
        self._generation.abort(interruption.result())

    async def _answer(self, keep_alive_s: float) -> None:
        """The status waits for the first events, so that a refused stream gets a 429, not a 200."""
        events = await anext(self._generation)
        if not self._writer.is_streamed:
            await self._whole(events)
            return
        await self._sender.start({**sse.HEADERS, **_headers(events)})
        if keep_alive_s:
            self._wake_when_quiet(keep_alive_s, keep_alive_s)
        try:
            frames = await self._stream(events)
        except OSError:
            raise
        except Exception as cause:
            (error := as_api_error(cause)).record_in(self._stats)
            frames = self._writer.error_frames(error)
        await self._sender.write(frames, is_last=True)

    async def _whole(self, events: list[Event]) -> None:
        headers = _headers(events)
        while events:
            if self._generation.num_read_bytes > SMALL_BYTES:
                await self._in_worker(self._writer.add, events)
            else:
                self._writer.add(events)
            events = await anext(self._generation, [])
        await self._writer.finish()
        await self._sender.write_json(self._writer.body(), headers)

    async def _stream(self, events: list[Event]) -> str:
        """Writes all frames but the last ones. Those that have piled up leave in one write."""
        generation, writer = self._generation, self._writer
        generation.shortcut = self._write_at_once
        while True:
            if generation.num_read_bytes > SMALL_BYTES:
                frames = await self._in_worker(writer.frames, events)
            else:
                frames = writer.frames(events) if events else writer.keep_alive_frame
            if generation.is_finished:
                return frames + await writer.finish()
            if frames:  # some events have no frame of their own
                await self._sender.write(frames)
            events = await anext(generation)

    def _write_at_once(self, delta: Delta) -> bool:
        if self._sender.is_blocked:
            return False
        if frames := self._writer.frames([delta]):
            self._sender.write_at_once(frames)
        return True

    async def _in_worker(
        self, write: Callable[[list[Event]], _Result], events: list[Event]
    ) -> _Result:
        num_bytes = self._generation.num_read_bytes // _REPLY_BYTES_PER_BODY_BYTE
        work, tenant = partial(write, events), self._stats.tenant.name
        return await self._exchange.workers.run(work, num_bytes, tenant)

    def _wake_when_quiet(self, keep_alive_s: float, delay_s: float) -> None:
        def check() -> None:
            if (left_s := self._sender.written_at + keep_alive_s - time.monotonic()) <= 0:
                self._generation.wake_reader()
            self._wake_when_quiet(keep_alive_s, left_s if left_s > 0 else keep_alive_s)

        self._keep_alive = asyncio.get_running_loop().call_later(delay_s, check)


def _headers(first_events: list[Event]) -> dict[str, str]:
    """A stream that began with a notice, before its grant, is marked degraded only in its body."""
    for event in first_events:
        if isinstance(event, Admitted) and event.degradation:
            return {"x-tokenlift-degraded": event.degradation}
    return {}
