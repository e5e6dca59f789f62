"""Sends a job's reply, streamed or whole, for as long as its client is there to read it."""

import asyncio
import contextlib
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlift.api.choice import Delta
from tokenlift.api.door import Closing
from tokenlift.api.errors import ApiError, as_api_error
from tokenlift.api.formats import ChatFormat, CompletionFormat
from tokenlift.api.generation import Decoders, Generation
from tokenlift.api.jobs import Job
from tokenlift.api.schemas import ChatBody
from tokenlift.api.served import ServedModel
from tokenlift.api.usage import Usage
from tokenlift.telemetry.monitor import Monitor
from tokenlift.telemetry.request_stats import RequestStats

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _ClientStalled(Exception):
    pass


class Reply(Response):
    def __init__(
        self,
        job: Job,
        receipt: RequestStats,
        model: ServedModel,
        decoders: Decoders,
        closing: Closing,
        monitor: Monitor,
    ) -> None:
        self._closing, self._monitor, self._receipt = closing, monitor, receipt
        self._marks: dict[str, str] = {}
        self._model, self._has_fingerprint = model, False
        self._last_notice = ""
        self._body = job.body
        self._settings = model.plan.settings.ingress
        self._generation = Generation(job, receipt, model, decoders)
        self._usage = Usage(job)
        kind = ChatFormat if isinstance(job.body, ChatBody) else CompletionFormat
        first = job.requests[0]
        has_logprobs = first.sampling.num_logprobs is not None and not first.search
        self._format = kind(model, has_logprobs, job.body.stream)
        receipt.id = self._format.id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope, receive, send))
        departure = asyncio.create_task(_departure(receive))
        deadline = asyncio.create_task(self._end_at_closing_time())
        scope["revocation"].add_done_callback(lambda done: self._generation.fail(done.result()))
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            departure.cancel()
            deadline.cancel()
            self._usage.enter_in(self._receipt)
            self._monitor.close(self._receipt)

    async def _end_at_closing_time(self) -> None:
        await self._closing.time_is_up.wait()
        self._generation.fail(self._closing.error)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Leaving a reply unfinished makes the server close its connection.
        with contextlib.suppress(_ClientStalled), self._generation:
            try:
                await self._generation.admission()
                self._mark()
                response = None if self._body.stream else await self._whole()
            except Exception as error:
                response = self._fail(error).to_response()
            if response is None:
                await self._stream(send)
            else:
                await response(scope, receive, send)

    def _mark(self) -> None:
        """Adds what the grant and the first token have told.

        A stream that began with a notice says that it is degraded only in its body.
        """
        if (action := self._generation.degradation) and not self._marks:
            self._marks["x-tokenlift-degraded"] = action
            self._format.add_to_head("degraded", action)
        if not self._has_fingerprint and (numerics := self._generation.numerics) is not None:
            self._has_fingerprint = True
            self._format.add_to_head("system_fingerprint", self._model.fingerprint(numerics))

    def _fail(self, cause: Exception) -> ApiError:
        (error := as_api_error(cause)).enter_in(self._receipt)
        return error

    def _complete(self) -> dict[str, float]:
        self._receipt.outcome = "completed"
        return self._receipt.timings(time.monotonic())

    async def _whole(self) -> Response:
        choices: dict[int, Delta] = {}
        finished: dict[int, str] = {}
        while not self._generation.is_over:
            for delta in await self._generation.next_deltas():
                self._usage.count(delta)
                whole = choices.setdefault(delta.index, Delta(delta.index))
                whole.extend(delta)
                if delta.finish:
                    finished[delta.index] = self._format.whole_choice(choices.pop(delta.index))
                    await asyncio.sleep(0)  # logprobs can make that slow: let other streams in
        self._mark()
        in_order = ",".join(finished[index] for index in sorted(finished))
        text = self._format.envelope(in_order, self._usage.to_json(), self._complete())
        return Response(text, headers=self._marks, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        headers = [*_STREAM_HEADERS, *((k.encode(), v.encode()) for k, v in self._marks.items())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while not self._generation.is_over:
                await self._write(send, await self._next_frames())
            last = ""
            if self._body.stream_options.include_usage:
                last = _frame(self._format.envelope("", self._usage.to_json(), self._complete()))
        except _ClientStalled:
            raise
        except Exception as error:
            last = _frame(self._fail(error).to_json())
        await self._write(send, last + _frame("[DONE]"), is_last=True)

    async def _next_frames(self) -> str:
        try:
            async with asyncio.timeout(self._settings.keep_alive_s or None):
                deltas = await self._generation.next_deltas(self._last_notice)
        except TimeoutError:
            return ": ping\n\n"
        comment = ""
        if self._generation.notice != self._last_notice:
            self._last_notice = self._generation.notice
            comment = f": {self._last_notice}\n\n"
        self._mark()
        chunks = []
        has_usage = self._body.stream_options.continuous_usage_stats
        for delta in deltas:
            self._usage.count(delta)
            usage = self._usage.to_json() if has_usage else None
            chunks += [(choice, usage) for choice in self._format.streamed_choices(delta)]
        envelopes = [self._format.envelope(*chunk) for chunk in chunks]
        if self._generation.is_over:
            envelopes[-1] = self._format.envelope(*chunks[-1], self._complete())
        return comment + "".join(map(_frame, envelopes))

    async def _write(self, send: Send, text: str, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        try:
            async with asyncio.timeout(self._settings.client_timeout_s):
                await send(message)
        except (TimeoutError, OSError):
            raise _ClientStalled from None


def _frame(data: str) -> str:
    return f"data: {data}\n\n"


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
