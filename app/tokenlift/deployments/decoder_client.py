"""An Ingress's end of its link to one Decoder: attempts go out, and their tokens come back."""

import asyncio
import enum
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from tokenlift.deployments.calls import detach
from tokenlift.deployments.link import Link, connect
from tokenlift.deployments.messages import Cancel, Whereabouts
from tokenlift.frontend.generation import Take
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.metrics import MetricsSnapshot
from tokenlift.protocol.request import Progress, Request

log = logging.getLogger(__name__)

_NODE_SHUTDOWN_S = 1.0  # a node that is shut down may end its Decoder a moment before itself
_NODE_TIMEOUT_S = 2.0


class Ending(enum.Enum):
    FINISHED = enum.auto()  # or the Ingress wants no more of its tokens
    REQUEUED = enum.auto()  # the Decoder has sent it back to the Scheduler
    MISSED = enum.auto()  # it never reached the Decoder
    LOST = enum.auto()  # the Decoder died or froze under it


class Attempt:
    """One stay of a request in one Decoder."""

    def __init__(self, request: Request, take: Take) -> None:
        self.request = request
        self.output = list(request.output)
        self.numerics = ""  # of the Decoder, once it has sent a token
        self.ending = asyncio.Future[Ending]()
        self.has_left_the_decoder = False
        self._take = take

    def receive(self, progress: Progress, is_behind: bool = False) -> None:
        """A repeat is dropped. A gap is an error, since the text would be wrong without a sign."""
        if progress.tokens and progress.offset != len(self.output):
            if progress.offset + len(progress.tokens) <= len(self.output):
                return
            raise RuntimeError(f"Got token {progress.offset}, and expected {len(self.output)}")
        self.output += progress.tokens
        self.numerics = self.numerics or progress.numerics
        self.has_left_the_decoder = progress.finish is not None
        if progress.finish == "requeued":
            self.ending.set_result(Ending.REQUEUED)
        elif self._take(progress, is_behind):
            self.ending.set_result(Ending.FINISHED)


class DecoderClient:
    def __init__(
        self,
        find: Callable[[], Awaitable[Whereabouts | None]],
        silence_s: float,
        merge_snapshot: Callable[[MetricsSnapshot], None],
    ) -> None:
        self.is_open = True
        self.lost: list[Attempt] = []  # those that it held when it closed
        self._merge_snapshot = merge_snapshot
        self._link: Link | None = None
        self._attempts: dict[str, Attempt] = {}
        self._node_check: asyncio.Task[bool] | None = None
        self._task = detach(self._run_link(find, silence_s))

    async def run(self, attempt: Attempt) -> Ending:
        request_id = attempt.request.id
        self._attempts[request_id] = attempt
        if self._link:
            self._link.send(attempt.request)
        try:
            return await attempt.ending
        finally:
            del self._attempts[request_id]
            if self._link and not attempt.has_left_the_decoder:
                self._link.send(Cancel(request_id))

    async def has_lost_its_node(self) -> bool:
        """Whether the Decoder's whole node is gone, and not only its process."""
        self._node_check = self._node_check or detach(self._check_node())
        return await asyncio.shield(self._node_check)

    async def _check_node(self) -> bool:
        await asyncio.sleep(_NODE_SHUTDOWN_S)
        try:
            async with asyncio.timeout(_NODE_TIMEOUT_S):
                _, writer = await asyncio.open_connection(*self._node)
        except OSError:
            return True
        writer.close()
        return False

    async def _run_link(
        self, find: Callable[[], Awaitable[Whereabouts | None]], silence_s: float
    ) -> None:
        try:
            if whereabouts := await find():
                self._node = whereabouts.address.host, whereabouts.node_port
                link = self._link = await connect(whereabouts.address, silence_s)
                for attempt in self._attempts.values():
                    link.send(attempt.request)
                await link.read(partial(self._receive, link))
                if self._attempts:
                    args = whereabouts.decoder_id, link.ending, len(self._attempts)
                    log.warning("Decoder %s %s: moving %d request(s)", *args)
        except (OSError, Unavailable) as error:
            log.info("A Decoder can't be reached: %r", error)
        finally:
            self.is_open = False
            self.lost = [one for one in self._attempts.values() if not one.ending.done()]
            for attempt in self.lost:
                attempt.ending.set_result(Ending.LOST if self._link else Ending.MISSED)

    def _receive(self, link: Link, message: Progress | MetricsSnapshot) -> None:
        if isinstance(message, MetricsSnapshot):
            self._merge_snapshot(message)
        elif (attempt := self._attempts.get(message.request_id)) and not attempt.ending.done():
            try:
                attempt.receive(message, link.is_behind)
            except Exception as error:  # fails that request alone, and not the link
                attempt.ending.set_exception(error)
