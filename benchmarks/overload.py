"""Measures a saturated server: python benchmarks/overload.py URL PID_OF_SERVE_RUN

Each run takes the peak, then offers five times that.
"""

import argparse
import asyncio
import random
import time
from collections import Counter

from processes import processes, pss_bytes
from streams import Server, Stream, connect, leave

_PROMPT, _OUTPUT, _TEMPERATURE = 50, 100, 0.8
_NUM_USERS = 72  # a few more than a Decoder's places
_WARM_UP_S = 20


class Load:
    def __init__(self, server: Server) -> None:
        self._server, self.streams = server, list[Stream]()

    async def user(self) -> None:
        while True:
            await self._start().task

    async def arrivals(self, per_second: float) -> None:
        due = time.perf_counter()
        while True:
            due += random.expovariate(per_second)
            await asyncio.sleep(due - time.perf_counter())
            self._start()

    async def tokens_per_second(self, seconds: float, per_second: float | None = None) -> float:
        """At that rate of arrivals, or else with a fixed number of users."""
        work = (
            [self.arrivals(per_second)] if per_second else [self.user() for _ in range(_NUM_USERS)]
        )
        senders = [asyncio.create_task(one) for one in work]
        await asyncio.sleep(_WARM_UP_S)
        before = self._num_tokens()
        await asyncio.sleep(seconds)
        rate = (self._num_tokens() - before) / seconds
        for sender in senders:
            sender.cancel()
        await leave(self.streams)
        return rate

    def _start(self) -> Stream:
        length = random.randint(_OUTPUT // 2, _OUTPUT * 3 // 2)
        self.streams.append(stream := self._server.start(_PROMPT, length))
        return stream

    def _num_tokens(self) -> int:
        return sum(len(stream.token_times) for stream in self.streams)


async def main(url: str, pid: int, runs: int, seconds: float) -> None:
    async with connect(url, _TEMPERATURE) as server:
        for _ in range(runs):
            peak, load = await Load(server).tokens_per_second(seconds), Load(server)
            rate = await load.tokens_per_second(seconds, 5 * peak / _OUTPUT)
            size = sum(map(pss_bytes, processes(pid))) / 2**30
            outcomes = dict(Counter(stream.outcome for stream in load.streams))
            print(
                f"peak {peak:.0f} tok/s, at 5x {rate / peak:.3f} of it, {size:.3f} GiB, {outcomes}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30)
    asyncio.run(main(**vars(parser.parse_args())))
