"""Sends a generation's reply, streamed or whole, for as long as its client is there to read it."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlift.api.closing import Closing
from tokenlift.api.dialects.base import ReplyWriter
from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.sse import ClientStalled, EventStream, comment_frame
from tokenlift.config.settings import IngressSettings
from tokenlift.frontend.events import Admitted, Delta, Event
from tokenlift.frontend.generation import Generation
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_stats import RequestStats


class Reply(Response):
    """Closes the request's stats when the reply has ended, in whatever way."""

    def __init__(
        self,
        generation: Generation,
        writer: ReplyWriter,
        error_body: Callable[[ApiError], str],
        stats: RequestStats,
        settings: IngressSettings,
        closing: Closing,
        monitor: Monitor,
    ) -> None:
        self._generation, self._writer, self._stats = generation, writer, stats
        self._settings, self._closing, self._monitor = settings, closing, monitor
        self._error_body = error_body
        stats.id = writer.id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._generation:
                await self._answer_while_wanted(scope, receive, send)
        finally:
            self._monitor.close(self._stats)

    async def _answer_while_wanted(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ends early if the client leaves, its key is revoked, or the server must stop."""
        answer = asyncio.create_task(self._answer(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        deadline = asyncio.create_task(_abort_at_closing_time(self._generation, self._closing))
        scope["revocation"].add_done_callback(lambda done: self._generation.abort(done.result()))
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()
            deadline.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits for the first events, so that a refused stream gets a 429, not a 200."""
        try:
            events = await anext(self._generation)
            response = None if self._writer.is_streamed else await self._whole(events)
        except Exception as error:
            response = self._record(error).to_response(self._error_body)
        if response is not None:
            await response(scope, receive, send)
            return
        # The server closes the connection of a response that is left unfinished.
        with contextlib.suppress(ClientStalled):
            await self._stream(events, EventStream(send, self._settings.client_timeout_s))

    async def _whole(self, events: list[Event]) -> Response:
        headers = _headers(events)
        while events:
            for event in events:
                self._writer.add(event)
                if isinstance(event, Delta) and event.finish:
                    # Writing a choice's logprobs can be slow. Let other streams run in between.
                    await asyncio.sleep(0)
            events = await anext(self._generation, [])
        return Response(self._writer.body(), headers=headers, media_type="application/json")

    async def _stream(self, events: list[Event], stream: EventStream) -> None:
        await stream.start(_headers(events))
        try:
            frames = self._writer.frames(events)
            while not self._generation.is_finished:
                if frames:
                    await stream.write(frames)
                frames = await self._next_frames()
        except ClientStalled:
            raise
        except Exception as error:
            frames = self._writer.error_frames(self._record(error))
        await stream.write(frames, is_last=True)

    async def _next_frames(self) -> str:
        frames = ""
        try:
            async with asyncio.timeout(self._settings.keep_alive_s or None):
                while not frames:  # some events have no frame of their own
                    frames = self._writer.frames(await anext(self._generation))
        except TimeoutError:
            return comment_frame("ping")
        return frames

    def _record(self, cause: Exception) -> ApiError:
        (error := as_api_error(cause)).record_in(self._stats)
        return error


def _headers(first_events: list[Event]) -> dict[str, str]:
    """A stream that began with a notice, before its grant, is marked degraded only in its body."""
    for event in first_events:
        if isinstance(event, Admitted) and event.degradation:
            return {"x-tokenlift-degraded": event.degradation}
    return {}


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _abort_at_closing_time(generation: Generation, closing: Closing) -> None:
    await closing.time_is_up.wait()
    generation.abort(closing.error)
