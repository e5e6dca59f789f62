"""The link to the Scheduler, from the other end: finding it, and what an Ingress asks of it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from tokenlift.deployments.calls import detach
from tokenlift.deployments.link import Address, Link, connect
from tokenlift.deployments.messages import Answer, Cancel, Question, Rejection
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.scheduling import Grant, Ticket

log = logging.getLogger(__name__)

_RETRY_PAUSE_S = 0.25
_ASK_TIMEOUT_S = 2.0

FindScheduler = Callable[[], Awaitable[Address]]


async def link_to_scheduler(find: FindScheduler, silence_s: float) -> Link:
    """Tries until there is a Scheduler that answers."""
    while True:
        try:
            return await connect(await asyncio.wait_for(find(), _ASK_TIMEOUT_S), silence_s)
        except Exception as error:
            log.debug("Looking for the Scheduler again after %r", error)
        await asyncio.sleep(_RETRY_PAUSE_S)


@dataclass(slots=True)
class _Waiter:
    ticket: Ticket
    since: float
    grant: asyncio.Future[Grant]


class SchedulerClient:
    """If the Scheduler dies, the tickets that wait here rebuild its successor's queue."""

    def __init__(self, find: FindScheduler, silence_s: float, start_timeout_s: float) -> None:
        self._start_timeout_s = start_timeout_s
        self._link: Link | None = None
        self._is_linked = asyncio.Event()
        self._waiters: dict[str, _Waiter] = {}
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._task = detach(self._stay_linked(find, silence_s))

    async def acquire(self, ticket: Ticket) -> Grant:
        """Waits for a grant. Raises Refused or Unavailable."""
        waiter = _Waiter(ticket, time.monotonic(), asyncio.Future())
        self._waiters[ticket.request_id] = waiter
        self._send(ticket)
        try:
            return await waiter.grant
        except asyncio.CancelledError:
            self._send(Cancel(ticket.request_id))
            raise
        finally:
            del self._waiters[ticket.request_id]

    async def ask(self, topic: str, *args: object) -> Any:
        """Raises Unavailable if the Scheduler doesn't answer."""
        answer = self._answers[number := next(self._numbers)] = asyncio.Future[Any]()
        try:
            async with asyncio.timeout(_ASK_TIMEOUT_S):
                await self._is_linked.wait()
                self._send(Question(number, topic, args))
                return await answer
        except TimeoutError:
            raise Unavailable("The Scheduler doesn't answer.") from None
        finally:
            del self._answers[number]

    def _send(self, message: Ticket | Cancel | Question) -> None:
        if self._link:
            self._link.send(message)

    def _receive(self, message: Grant | Rejection | Answer) -> None:
        if isinstance(message, Answer):
            if (answer := self._answers.get(message.number)) and not answer.done():
                answer.set_result(message.value)
        elif (waiter := self._waiters.get(message.request_id)) and not waiter.grant.done():
            if isinstance(message, Grant):
                waiter.grant.set_result(message)
            else:
                waiter.grant.set_exception(message.error)

    async def _stay_linked(self, find: FindScheduler, silence_s: float) -> None:
        while True:
            linking = detach(link_to_scheduler(find, silence_s))
            while not (await asyncio.wait([linking], timeout=1))[0]:
                self._give_up_overdue()
            self._link, now = linking.result(), time.monotonic()
            self._is_linked.set()
            for waiter in self._waiters.values():
                if not waiter.grant.done():
                    self._send(replace(waiter.ticket, waited_s=now - waiter.since, suspect=None))
            await self._link.read(self._receive)
            self._is_linked.clear()

    def _give_up_overdue(self) -> None:
        """The Scheduler keeps the deadlines. This one is for a Scheduler that never comes back."""
        now = time.monotonic()
        for waiter in self._waiters.values():
            limit_s = waiter.ticket.tenant.max_wait_s + self._start_timeout_s
            is_overdue = now - waiter.since > limit_s and not waiter.ticket.is_admitted
            if is_overdue and not waiter.grant.done():
                error = Unavailable("The Scheduler doesn't answer. Send the request again.")
                waiter.grant.set_exception(error)
