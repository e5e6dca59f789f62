"""The threads that parse, tokenize and write large things, so that the event loop never does.

Work is sorted into lanes by its size, and waits only in its own lane, where tenants take turns. A
lane's few threads also bound the memory that unfinished work takes.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenlift.protocol.errors import Refused

_Result = TypeVar("_Result")

# The largest body of each lane, in bytes, and its threads.
_LANES = {32 << 10: 4, 128 << 10: 2, 512 << 10: 2, 2 << 20: 1, math.inf: 1}


class Workers:
    def __init__(self) -> None:
        self._lanes = {limit: _Lane(num_threads) for limit, num_threads in _LANES.items()}

    async def run(
        self,
        work: Callable[[], _Result],
        num_bytes: int,
        tenant: str,
        max_wait_s: float | None = None,
    ) -> _Result:
        """Raises Refused if the tenant's earlier work keeps this waiting for `max_wait_s`."""
        lane = next(lane for limit, lane in self._lanes.items() if num_bytes <= limit)
        return await lane.run(work, tenant, max_wait_s)


class _Lane:
    def __init__(self, num_threads: int) -> None:
        self._executor = ThreadPoolExecutor(num_threads, "workers")
        # The executor's queue is first come, first served. Each tenant may have so little in it
        # that they take turns.
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(max(1, num_threads // 2))
        )

    async def run(
        self, work: Callable[[], _Result], tenant: str, max_wait_s: float | None
    ) -> _Result:
        turn, loop = self._turns[tenant], asyncio.get_running_loop()
        try:
            async with asyncio.timeout(max_wait_s):
                await turn.acquire()
        except TimeoutError:
            raise Refused("Too many large requests are waiting to be read.") from None
        job = self._executor.submit(work)
        # A thread can't be stopped, so the turn lasts even if the request is cancelled.
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(turn.release))
        return await asyncio.wrap_future(job)
