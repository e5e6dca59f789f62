"""One request and its response, for a route whose data may be large, within the server's limits."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from tokenlift.api.body import read_body
from tokenlift.api.sender import Sender
from tokenlift.api.workers import Workers
from tokenlift.config.settings import Settings
from tokenlift.frontend.memory import Claim, MemoryBudget
from tokenlift.protocol.request import Tenant

_Result = TypeVar("_Result")


class Exchange:
    def __init__(
        self, endpoint: "Endpoint", claim: Claim, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.tenant: Tenant = scope["tenant"]
        self.interruption: asyncio.Future[Exception] = scope["interruption"]
        self.claim, self.workers, self._settings = claim, endpoint.workers, endpoint.settings
        self.asgi = scope, receive, send
        self.sender = Sender(send, scope["send_body"], self._settings.ingress.client_timeout_s)

    async def read_body(self) -> bytes:
        scope, receive, _ = self.asgi
        return await read_body(scope, receive, self._settings, self.claim)

    async def in_worker(self, work: Callable[[], _Result], num_bytes: int) -> _Result:
        return await self.workers.run(work, num_bytes, self.tenant.name, self.tenant.max_wait_s)

    async def while_wanted(self, answer: Coroutine[Any, Any, None]) -> None:
        """Runs `answer` until the client leaves or stops reading.

        The HTTP server closes the connection of a response that is left unfinished.
        """
        tasks = asyncio.create_task(answer), asyncio.create_task(self._wait_for_disconnect())
        try:
            while (timeout_s := self.sender.seconds_to_stall()) > 0:
                first = asyncio.FIRST_COMPLETED
                if (await asyncio.wait(tasks, timeout=timeout_s, return_when=first))[0]:
                    break
            if tasks[0].done():
                with contextlib.suppress(OSError):  # the connection is broken
                    tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()
            self.sender.close()

    async def _wait_for_disconnect(self) -> None:
        _, receive, _ = self.asgi
        while (await receive())["type"] != "http.disconnect":
            pass


class Endpoint:
    """The ASGI application of such a route."""

    def __init__(
        self,
        handle: Callable[[Exchange], Awaitable[None]],
        settings: Settings,
        budget: MemoryBudget,
        workers: Workers,
    ) -> None:
        self._handle, self._budget = handle, budget
        self.settings, self.workers = settings, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Claim(self._budget, scope["tenant"].name) as claim:
            try:
                await self._handle(Exchange(self, claim, scope, receive, send))
            except asyncio.CancelledError as cancellation:
                # Serve keeps it in a cycle, which would keep the body of a client that has left.
                cancellation.__traceback__ = cancellation.__context__ = None
                raise
