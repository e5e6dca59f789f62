"""A Decoder's end of its links: the open requests of each Ingress, and the mail for it."""

import asyncio
from collections.abc import AsyncIterator

from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.request import Progress
from tokenlift.protocol.scheduling import HEARTBEAT_S, StepOutput

_MAX_IDLE_S = 8.0  # an Ingress hangs up before this, unless Serve loses that call


class Channel:
    def __init__(self, snapshot: MetricsSnapshot) -> None:
        # Set to true once a request's last progress has been sent, and to false to cancel it.
        self.runs: dict[str, asyncio.Future[bool]] = {}
        self._outbox: list[Progress] = []
        self._has_mail = asyncio.Event()
        self._is_beat_due = False
        self._idle_s = 0.0
        self._is_open = True
        self._sent_snapshot: MetricsSnapshot | None = None
        self.beat(snapshot)  # the first tells the Ingress that the link is up

    def post(self, progress: Progress) -> None:
        self._outbox.append(progress)
        self._has_mail.set()

    def beat(self, snapshot: MetricsSnapshot) -> None:
        self._snapshot = snapshot
        self._idle_s = 0.0 if self.runs else self._idle_s + HEARTBEAT_S
        self._is_beat_due = True
        self._has_mail.set()

    def close(self) -> None:
        self._is_open = False

    def end(self, request_id: str, has_finished: bool) -> None:
        if (run := self.runs.get(request_id)) and not run.done():
            run.set_result(has_finished)

    async def mail(self) -> AsyncIterator[StepOutput]:
        while self._is_open and self._idle_s < _MAX_IDLE_S:
            await self._has_mail.wait()
            self._has_mail.clear()
            snapshot = None if self._snapshot is self._sent_snapshot else self._snapshot
            mail = StepOutput(
                self._outbox, list(self.runs) if self._is_beat_due else None, snapshot
            )
            self._outbox, self._is_beat_due, self._sent_snapshot = [], False, self._snapshot
            yield mail
            for progress in mail.progress:
                self._idle_s = 0.0
                if progress.finish:
                    self.end(progress.request_id, has_finished=True)
