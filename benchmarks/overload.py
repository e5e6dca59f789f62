"""How does the server hold up under too many requests, or under heavy clients?"""

import asyncio
import json
import random
import time
from collections import Counter

import aiohttp

from harness import SMOL_135M
from harness.command_line import run_measurements
from harness.engines import Sampling, compare, make_engine
from harness.servers import Connection, Stream, connect, disconnect, serve

_PROMPT_TOKENS, _MEAN_OUTPUT_TOKENS = 50, 100
_MAX_BATCH_SIZE = 64  # the default on a CPU
_NUM_USERS = 72  # a few more than a batch holds, so that it stays full


class _Traffic:
    def __init__(self, connection: Connection, warm_up_s: float, seconds: float) -> None:
        self._connection, self._warm_up_s, self._seconds = connection, warm_up_s, seconds
        self.streams: list[Stream] = []

    async def tokens_per_s(self, requests_per_s: float | None = None) -> float:
        """With Poisson arrivals at that rate, or else with a fixed number of users."""
        if requests_per_s is None:
            senders = [asyncio.create_task(self._user()) for _ in range(_NUM_USERS)]
        else:
            senders = [asyncio.create_task(self._arrivals(requests_per_s))]
        await asyncio.sleep(self._warm_up_s)
        before = self._num_tokens()
        await asyncio.sleep(self._seconds)
        rate = (self._num_tokens() - before) / self._seconds
        for sender in senders:
            sender.cancel()
        await disconnect(self.streams)
        return rate

    async def _user(self) -> None:
        while True:
            await self._start().task

    async def _arrivals(self, requests_per_s: float) -> None:
        due = time.perf_counter()
        while True:
            due += random.expovariate(requests_per_s)
            await asyncio.sleep(due - time.perf_counter())
            self._start()

    def _start(self) -> Stream:
        length = random.randint(_MEAN_OUTPUT_TOKENS // 2, _MEAN_OUTPUT_TOKENS * 3 // 2)
        self.streams.append(stream := self._connection.start(_PROMPT_TOKENS, length))
        return stream

    def _num_tokens(self) -> int:
        return sum(len(stream.token_times) for stream in self.streams)


async def saturation(runs: int = 5, warm_up_s: float = 20.0, seconds: float = 30.0) -> None:
    """Each run offers five times the peak load.

    A run's peak is the mean of those just before and after it, since the machine's speed drifts.
    """
    with serve(
        scheduling={"max_queue_wait_s": 10},
        engine={"kv_cache_tokens": 16_384},
        speculation={"method": "none"},
    ) as server:
        async with connect(server, temperature=0.8) as connection:
            after = await _Traffic(connection, warm_up_s, seconds).tokens_per_s()
            for _ in range(runs):
                before, excess = after, _Traffic(connection, warm_up_s, seconds)
                rate = await excess.tokens_per_s(5 * before / _MEAN_OUTPUT_TOKENS)
                after = await _Traffic(connection, warm_up_s, seconds).tokens_per_s()
                outcomes = dict(Counter(stream.outcome for stream in excess.streams))
                print(
                    f"peaks of {before:.0f} and {after:.0f} tok/s, at 5x "
                    f"{2 * rate / (before + after):.3f} of their mean, "
                    f"{server.memory_gib():.3f} GiB, {outcomes}"
                )


def breaker(model: str = SMOL_135M, output_tokens: int = 50, runs: int = 3) -> None:
    """What the breaker buys: greedy decoding's speed over sampling's, in a full batch."""
    sampled = make_engine(model), Sampling(output_tokens, temperature=0.8, top_p=0.95)
    greedy = make_engine(model), Sampling(output_tokens)
    print("greedy over sampled,", compare(sampled, greedy, _MAX_BATCH_SIZE, runs))


async def isolation() -> None:
    """What huge prompts, and a crowd of clients who leave, cost the others."""
    with serve() as server:
        async with connect(server) as connection:
            slowest_s = await _slowest_health_check_s(connection.session, server.url)
            print(f"slowest /health beside 4 MB prompts: {1000 * slowest_s:.0f} ms")
            await connection.start(50, 40).finish()  # warms the engine up
            idle_s = await _fill_batch_s(connection)
            await asyncio.sleep(1)
            await _fifty_come_and_leave(connection)
            after_s = await _fill_batch_s(connection)
            print(f"filling the batch: {idle_s:.2f} s when idle, {after_s:.2f} s after fifty leave")


async def _slowest_health_check_s(session: aiohttp.ClientSession, url: str) -> float:
    """Polls /health while 4 MB prompts are refused, one after another."""
    text = "many small words " * 240_000
    chat = {"messages": [{"role": "user", "content": text}]}
    bodies = [
        ("completions", json.dumps({"prompt": text}).encode()),
        ("chat/completions", json.dumps(chat).encode()),
    ]

    async def send_huge_prompts() -> None:
        for route, body in bodies * 5:
            async with session.post(f"{url}/v1/{route}", data=aiohttp.BytesPayload(body)) as answer:
                if (await answer.json())["error"]["code"] != "context_length_exceeded":
                    raise RuntimeError("The prompt was not refused for its length.")

    sending, slowest_s = asyncio.create_task(send_huge_prompts()), 0.0
    while not sending.done():
        started = time.perf_counter()
        async with session.get(f"{url}/health") as answer:
            answer.raise_for_status()
        slowest_s = max(slowest_s, time.perf_counter() - started)
    await sending
    return slowest_s


async def _fill_batch_s(connection: Connection) -> float:
    """The time until a full batch of new streams have each had a token."""
    streams = [connection.start(1, 4000) for _ in range(_MAX_BATCH_SIZE)]
    for stream in streams:
        await stream.reach(1)
    await disconnect(streams)
    return max(stream.token_times[0] for stream in streams) - streams[0].planned_at


async def _fifty_come_and_leave(connection: Connection) -> None:
    """When they leave, twenty are decoding, one is in prefill, and the rest are queued."""
    streams = [connection.start(8, 4000) for _ in range(20)]
    await asyncio.sleep(1.5)
    streams += [connection.start(3000, 4000) for _ in range(30)]
    await asyncio.sleep(1.5)
    await disconnect(streams)


if __name__ == "__main__":
    run_measurements(__doc__, saturation, breaker, isolation)
