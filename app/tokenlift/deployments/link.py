"""An Ingress's link to one Decoder: one call a request, and one stream for the tokens of all."""

import asyncio
import contextlib
import enum
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from tokenlift.deployments.calls import WrongDecoder, call, detach, listen, own_actor_name
from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import HEARTBEAT_S, StepOutput

log = logging.getLogger(__name__)

_LINGER_S = 5.0  # an open stream spares the next request a call, and keeps a Decoder from draining
# A call to a Decoder that drains may wait in Serve's router for as long as there is no other.
_ARRIVAL_S = 2.0

Take = Callable[[Progress], bool]


class Ending(enum.Enum):
    FINISHED = enum.auto()
    DROPPED = enum.auto()  # its reader wants no more
    EVICTED = enum.auto()
    MISSED = enum.auto()  # it never reached the Decoder
    LOST = enum.auto()  # the Decoder died or froze under it


@dataclass
class _Reader:
    take: Take
    ending: asyncio.Future[Ending]
    num_absences: int = 0  # from the heartbeats' lists of open requests
    has_left_the_decoder: bool = False  # so its call ends by itself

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
        self._readers: dict[str, _Reader] = {}
        self._strays: set[str] = set()
        self._is_up = asyncio.Event()
        self._silent_s = self._unused_s = 0.0
        self._tasks = {detach(self._listen()), detach(self._watch(silence_s))}

    async def run(self, request: Request, take: Take) -> Ending:
        reader = self._readers[request.id] = _Reader(take, asyncio.Future())
        holding = detach(self._hold(request, reader))
        try:
            return await reader.ending
        finally:
            del self._readers[request.id]
            self._unused_s = 0.0
            if not reader.has_left_the_decoder:
                holding.cancel()

    async def _hold(self, request: Request, reader: _Reader) -> None:
        await self._is_up.wait()
        try:
            await call(self._decoder.run, request, self._channel_id, decoder_id=self._decoder_id)
        except WrongDecoder:
            reader.end(Ending.MISSED)
        except Exception as error:
            self._close(f"is lost ({type(error).__name__})")

    async def _listen(self) -> None:
        try:
            names = self._channel_id, own_actor_name()
            async for mail in listen(self._decoder, self._decoder_id, "stream", *names):
                self._receive(mail)
            self._close("has hung up")
        except Exception as error:
            self._close(f"is lost ({type(error).__name__})")

    def _receive(self, mail: StepOutput) -> None:
        self._silent_s = 0.0
        for progress in mail.progress:
            reader = self._readers.get(progress.request_id)
            if reader is None or reader.ending.done():
                continue
            reader.has_left_the_decoder = progress.finish is not None
            try:
                if progress.finish == "evicted":
                    reader.end(Ending.EVICTED)
                elif reader.take(progress):
                    reader.end(Ending.FINISHED if progress.finish else Ending.DROPPED)
            except Exception as error:  # that request's, not the stream's
                reader.ending.set_exception(error)
        if mail.snapshot:
            self._merge_snapshot(mail.snapshot)
        if mail.open_requests is not None:
            self._is_up.set()
            self._reconcile(set(mail.open_requests))

    def _reconcile(self, open_requests: set[str]) -> None:
        """Serve can lose a call, and the cancellation of one."""
        for request_id, reader in self._readers.items():
            reader.num_absences = 0 if request_id in open_requests else reader.num_absences + 1
            if reader.num_absences * HEARTBEAT_S > _ARRIVAL_S:
                reader.end(Ending.MISSED)
        strays = open_requests - self._readers.keys()
        if lasting := strays & self._strays:
            task = detach(self._cancel(list(lasting)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._strays = strays

    async def _cancel(self, request_ids: list[str]) -> None:
        with contextlib.suppress(Exception):  # the next heartbeat tries again
            async with asyncio.timeout(HEARTBEAT_S):
                await call(
                    self._decoder.cancel, self._channel_id, request_ids, decoder_id=self._decoder_id
                )

    async def _watch(self, silence_s: float) -> None:
        """Time is counted in beats, so that a stall of this process isn't blamed on the Decoder."""
        while self.is_open:
            await asyncio.sleep(HEARTBEAT_S)
            self._silent_s += HEARTBEAT_S
            self._unused_s = 0.0 if self._readers else self._unused_s + HEARTBEAT_S
            if self._silent_s > (silence_s if self._is_up.is_set() else _ARRIVAL_S):
                self._close(f"has been silent for {self._silent_s:g} s")
            elif self._unused_s > _LINGER_S:
                self._close("is not in use")

    def _close(self, reason: str) -> None:
        """Nothing that the Decoder sends later is read, so no token can come twice."""
        was_up = self._is_up.is_set()
        if self.is_open and was_up and self._readers:
            log.warning(
                "Decoder %s %s: moving %d request(s)", self._decoder_id, reason, len(self._readers)
            )
        self.is_open = False
        for task in self._tasks:
            task.cancel()
        for reader in self._readers.values():
            reader.end(Ending.LOST if was_up else Ending.MISSED)
