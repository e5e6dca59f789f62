"""Single streams through the client of `tokenlift bench`, for scripts that act on them midway."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Iterable

import aiohttp

from tokenlift.bench.client import Client
from tokenlift.bench.prompts import spell, words
from tokenlift.bench.result import Result
from tokenlift.bench.schedule import Call
from tokenlift.bench.workload import Workload


class Stream(Result):
    task: asyncio.Task[Result]

    async def reach(self, num_tokens: int) -> None:
        while len(self.token_times) < num_tokens and not self.task.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self.check()

    async def finish(self) -> None:
        await self.task
        self.check()

    def check(self) -> None:
        if self.error or (self.task.done() and self.num_output_tokens < self.call.output_tokens):
            raise RuntimeError(f"{self.num_output_tokens} tokens came. {self.error}")

    def pauses_s(self, since: float = 0) -> list[float]:
        times = self.token_times + [time.perf_counter()] * (not self.task.done())
        return [b - a for a, b in itertools.pairwise(times) if b > since]


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, temperature: float) -> None:
        self.session, self.url = session, url
        self.client = Client(session, url, Workload(temperature=temperature))

    def start(self, prompt_tokens: int, output_tokens: int) -> Stream:
        prompt = spell(words(prompt_tokens, random.random()))
        stream = Stream(Call(prompt_tokens, output_tokens), time.perf_counter())
        stream.task = asyncio.create_task(self.client.send(prompt, stream))
        return stream


@contextlib.asynccontextmanager
async def connect(url: str, temperature: float = 0) -> AsyncIterator[Server]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Server(session, url, temperature)


async def leave(streams: Iterable[Stream]) -> None:
    tasks = [stream.task for stream in streams]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
