"""The link between an Ingress and a Decoder: `Link` is the Ingress's end, `Channel` the Decoder's.

Each request holds one call open, which lets Serve count, drain and cancel it. The tokens of all
requests share one stream, with one message a step.
"""

import asyncio
import contextlib
import enum
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.deployments.calls import WrongDecoder, call, detach, listen
from tokenlift.deployments.ray_internals import own_actor_name
from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import HEARTBEAT_S, StepOutput

log = logging.getLogger(__name__)


# An unused link stays open for this long. That spares the next request a call, but a Decoder can't
# finish draining until the link closes.
_KEEP_ALIVE_S = 5.0
# The Decoder's own limit on an unused link, for when Serve loses the Ingress's hang-up.
_MAX_IDLE_S = 8.0
# A call that hasn't arrived by then is given up. One to a draining Decoder would wait in Serve's
# router for as long as there is no other Decoder.
_ARRIVAL_TIMEOUT_S = 2.0

Take = Callable[[Progress], bool]


class Ending(enum.Enum):
    FINISHED = enum.auto()
    DROPPED = enum.auto()  # the Ingress wants no more of its tokens
    REQUEUED = enum.auto()  # the Decoder has sent it back to the Scheduler
    MISSED = enum.auto()  # it never reached the Decoder
    LOST = enum.auto()  # the Decoder died or froze under it


@dataclass
class _Stream:
    take: Take
    ending: asyncio.Future[Ending]
    num_absences: int = 0  # heartbeats in a row that didn't list it as open
    has_left_the_decoder: bool = False  # if so, its call ends without being cancelled

    def end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)


class Link:
    def __init__(
        self,
        decoder: DeploymentHandle[Any],
        decoder_id: str,
        silence_s: float,
        merge_snapshot: Callable[[MetricsSnapshot], None],
    ) -> None:
        self.is_open = True
        self._merge_snapshot = merge_snapshot
        self._decoder = decoder
        self._decoder_id = decoder_id
        self._channel_id = secrets.token_hex(8)
        self._streams: dict[str, _Stream] = {}
        self._orphans: set[str] = set()
        self._is_up = asyncio.Event()
        self._silent_s = self._unused_s = 0.0
        self._tasks = {detach(self._listen()), detach(self._watch(silence_s))}

    async def run(self, request: Request, take: Take) -> Ending:
        stream = self._streams[request.id] = _Stream(take, asyncio.Future())
        holding = detach(self._hold(request, stream))
        try:
            return await stream.ending
        finally:
            del self._streams[request.id]
            self._unused_s = 0.0
            if not stream.has_left_the_decoder:
                holding.cancel()

    async def _hold(self, request: Request, stream: _Stream) -> None:
        await self._is_up.wait()
        try:
            await call(self._decoder.run, request, self._channel_id, decoder_id=self._decoder_id)
        except WrongDecoder:
            stream.end(Ending.MISSED)
        except Exception as error:
            self._close(f"is lost ({type(error).__name__})")

    async def _listen(self) -> None:
        try:
            names = self._channel_id, own_actor_name()
            async for output in listen(self._decoder, self._decoder_id, "stream", *names):
                self._receive(output)
            self._close("has hung up")
        except Exception as error:
            self._close(f"is lost ({type(error).__name__})")

    def _receive(self, output: StepOutput) -> None:
        self._silent_s = 0.0
        for progress in output.progress:
            stream = self._streams.get(progress.request_id)
            if stream is None or stream.ending.done():
                continue
            stream.has_left_the_decoder = progress.finish is not None
            try:
                if progress.finish == "requeued":
                    stream.end(Ending.REQUEUED)
                elif stream.take(progress):
                    stream.end(Ending.FINISHED if progress.finish else Ending.DROPPED)
            except Exception as error:  # fails that request alone, and not the shared stream
                stream.ending.set_exception(error)
        if output.snapshot:
            self._merge_snapshot(output.snapshot)
        if output.open_requests is not None:
            self._is_up.set()
            self._reconcile(set(output.open_requests))

    def _reconcile(self, open_requests: set[str]) -> None:
        """Compares both ends' requests, because Serve can lose a call or its cancellation.

        A request that the Decoder doesn't list is sent again. One that only the Decoder lists, in
        two heartbeats in a row, is cancelled.
        """
        for request_id, stream in self._streams.items():
            stream.num_absences = 0 if request_id in open_requests else stream.num_absences + 1
            if stream.num_absences * HEARTBEAT_S > _ARRIVAL_TIMEOUT_S:
                stream.end(Ending.MISSED)
        orphans = open_requests - self._streams.keys()
        if confirmed := orphans & self._orphans:
            task = detach(self._cancel(list(confirmed)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._orphans = orphans

    async def _cancel(self, request_ids: list[str]) -> None:
        with contextlib.suppress(Exception):  # the next heartbeat tries again
            async with asyncio.timeout(HEARTBEAT_S):
                await call(
                    self._decoder.cancel, self._channel_id, request_ids, decoder_id=self._decoder_id
                )

    async def _watch(self, silence_s: float) -> None:
        """Closes a link that is silent or unused.

        Time is counted in sleeps, not by the clock, so that a stall of this process isn't blamed
        on the Decoder.
        """
        while self.is_open:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_s += HEARTBEAT_S
            self._unused_s = 0.0 if self._streams else self._unused_s + HEARTBEAT_S
            if self._silent_s > (silence_s if self._is_up.is_set() else _ARRIVAL_TIMEOUT_S):
                self._close(f"has been silent for {self._silent_s:g} s")
            elif self._unused_s > _KEEP_ALIVE_S:
                self._close("is not in use")

    def _close(self, reason: str) -> None:
        """Nothing that the Decoder sends later is read, so no token can come twice."""
        was_up = self._is_up.is_set()
        if self.is_open and was_up and self._streams:
            log.warning(
                "Decoder %s %s: moving %d request(s)", self._decoder_id, reason, len(self._streams)
            )
        self.is_open = False
        for task in self._tasks:
            task.cancel()
        for stream in self._streams.values():
            stream.end(Ending.LOST if was_up else Ending.MISSED)


class Channel:
    """The open requests of one Ingress in a Decoder, and the step outputs that wait for it."""

    def __init__(self, snapshot: MetricsSnapshot) -> None:
        # A request's future is set to true once its last progress is sent, or false to cancel it.
        self.runs: dict[str, asyncio.Future[bool]] = {}
        self._outbox: list[Progress] = []
        self._has_output = asyncio.Event()
        self._is_heartbeat_due = False
        self._idle_s = 0.0
        self._is_open = True
        self._sent_snapshot: MetricsSnapshot | None = None
        self.heartbeat(snapshot)  # the first one tells the Ingress that the link is up

    def put(self, progress: Progress) -> None:
        self._outbox.append(progress)
        self._has_output.set()

    def heartbeat(self, snapshot: MetricsSnapshot) -> None:
        self._snapshot = snapshot
        self._idle_s = 0.0 if self.runs else self._idle_s + HEARTBEAT_S
        self._is_heartbeat_due = True
        self._has_output.set()

    def close(self) -> None:
        self._is_open = False

    def end(self, request_id: str, has_finished: bool) -> None:
        if (run := self.runs.get(request_id)) and not run.done():
            run.set_result(has_finished)

    async def outputs(self) -> AsyncIterator[StepOutput]:
        while self._is_open and self._idle_s < _MAX_IDLE_S:
            await self._has_output.wait()
            self._has_output.clear()
            snapshot = None if self._snapshot is self._sent_snapshot else self._snapshot
            output = StepOutput(
                self._outbox, list(self.runs) if self._is_heartbeat_due else None, snapshot
            )
            self._outbox, self._is_heartbeat_due, self._sent_snapshot = [], False, self._snapshot
            yield output
            for progress in output.progress:
                self._idle_s = 0.0
                if progress.finish:
                    self.end(progress.request_id, has_finished=True)
