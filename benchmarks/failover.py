"""Kills a part of a server under 16 streams: python benchmarks/failover.py URL PID VICTIM

PID is that of the command that started the server, which needs two Decoders and the 135M model.
"""

import argparse
import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable

import aiohttp
import psutil
from processes import processes
from workloads import Client, one_token_words

_NUM_STREAMS, _PROMPT, _BEFORE, _OUTPUT = 16, 20, 30, 150


def doomed(pid: int, victim: str) -> list[psutil.Process]:
    process = processes(pid, "tokenlift:" + victim.replace("node", "decoder").title())[0]
    if victim != "node":
        return [process]
    node = next(parent for parent in process.parents() if parent.name() == "raylet")
    if "--head" in node.cmdline():
        raise SystemExit("The Decoder is on the head node: start the server with cluster/local.py.")
    return processes(node.pid)


async def under_way(client: Client, all_times: list[list[float]]) -> Awaitable[object]:
    streams = asyncio.gather(
        *(client.stream(client.prompt(_PROMPT), _OUTPUT, 1.0, times) for times in all_times)
    )
    while min(map(len, all_times)) <= _BEFORE and not streams.done():  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return streams


async def recompute_s(client: Client) -> float:
    """With no fault: the time to read half the streams' tokens on one Decoder, beside the rest."""
    streams = await under_way(client, [[] for _ in range(_NUM_STREAMS)])
    # Twice as many, because two Decoders share them.
    prompts = [client.prompt(_PROMPT + _BEFORE) for _ in range(_NUM_STREAMS)]
    all_times = await asyncio.gather(*(client.stream(prompt, 20) for prompt in prompts))
    await streams
    return max(times[1] - times[0] for times in all_times)


async def main(url: str, pid: int, victim: str) -> None:
    words = one_token_words("HuggingFaceTB/SmolLM2-135M-Instruct")
    async with aiohttp.ClientSession() as session:
        client, targets = Client(session, url, words), doomed(pid, victim)
        print(f"recomputing alone takes {await recompute_s(client):.2f} s")
        all_times: list[list[float]] = [[] for _ in range(_NUM_STREAMS)]
        streams = await under_way(client, all_times)
        killed_at = time.perf_counter()
        for process in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await streams
        pauses = sorted(
            max(b - a for a, b in itertools.pairwise(times) if b > killed_at) for times in all_times
        )
        print("each stream's longest pause, s:", *(f"{pause:.2f}" for pause in pauses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    parser.add_argument("victim", choices=["decoder", "node", "scheduler"])
    asyncio.run(main(**vars(parser.parse_args())))
