"""Measures what heavy clients cost the others: python benchmarks/isolation.py URL

The server must be idle, with the default settings, the 135M model and one Decoder.
"""

import argparse
import asyncio
import json
import time

import aiohttp
from streams import Server, Stream, connect, leave

_NUM_PLACES = 64


async def health_beside_a_huge_prompt(session: aiohttp.ClientSession, url: str) -> float:
    """The slowest answer of /health while 4 MB prompts are refused, one after another."""
    text = "many small words " * 240_000
    chat = {"messages": [{"role": "user", "content": text}]}
    bodies = [
        ("completions", json.dumps({"prompt": text}).encode()),
        ("chat/completions", json.dumps(chat).encode()),
    ]

    async def refusals() -> None:
        for route, body in bodies * 5:
            async with session.post(f"{url}/v1/{route}", data=aiohttp.BytesPayload(body)) as answer:
                if (await answer.json())["error"]["code"] != "context_length_exceeded":
                    raise RuntimeError("the prompt was not refused for its length")

    refusing, slowest = asyncio.create_task(refusals()), 0.0
    while not refusing.done():
        started = time.perf_counter()
        async with session.get(f"{url}/health") as answer:
            answer.raise_for_status()
        slowest = max(slowest, time.perf_counter() - started)
    await refusing
    return slowest


async def fill_every_place(server: Server) -> float:
    """The time until as many new streams as there are places have each had a token."""
    streams = [server.start(1, 4000) for _ in range(_NUM_PLACES)]
    for stream in streams:
        await stream.reach(1)
    await leave(streams)
    return max(stream.token_times[0] for stream in streams) - streams[0].planned_at


async def refill_after_fifty_leave(server: Server) -> float:
    """Twenty are decoding; of thirty with long prompts, one is being read and the rest wait."""
    streams = [server.start(8, 4000) for _ in range(20)]
    await asyncio.sleep(1.5)
    streams += [server.start(3000, 4000) for _ in range(30)]
    await asyncio.sleep(1.5)
    await leave(streams)
    return await fill_every_place(server)


async def newcomer_behind_a_long_prompt(server: Server) -> Stream:
    long = server.start(2000, 1)
    await asyncio.sleep(0.3)
    await (short := server.start(50, 8)).finish()
    await long.finish()
    if short.planned_at > long.token_times[0]:
        raise RuntimeError("the long prompt was read before the short one was sent")
    return short


async def interference(server: Server) -> str:
    """What a 2,000-token prompt does to a running stream, and to a short prompt behind it."""
    newcomers = [await newcomer_behind_a_long_prompt(server)]
    await (bystander := server.start(50, 4000)).reach(40)
    newcomers.append(await newcomer_behind_a_long_prompt(server))
    await asyncio.sleep(0.3)
    if bystander.task.done():
        raise RuntimeError("the other stream ended before the long prompt was read")
    pause_s, first_s = max(bystander.pauses_s()), max(one.ttft_s or 0 for one in newcomers)
    await leave([bystander])
    return f"longest pause {1000 * pause_s:.0f} ms, a newcomer's first token {first_s:.2f} s"


async def main(url: str) -> None:
    async with connect(url) as server:
        slowest = await health_beside_a_huge_prompt(server.session, url)
        print(f"slowest /health beside 4 MB prompts: {1000 * slowest:.0f} ms")
        for _ in range(3):
            print("beside a long prompt:", await interference(server))
        idle = await fill_every_place(server)
        await asyncio.sleep(1)
        after = await refill_after_fifty_leave(server)
        print(f"filling every place: {idle:.2f} s when idle, {after:.2f} s after fifty leave")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    asyncio.run(main(parser.parse_args().url))
