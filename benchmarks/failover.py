"""Kills a part of a server under 16 streams: python benchmarks/failover.py URL PID VICTIM

PID is that of the command that started the server, which needs two Decoders and the 135M model.
"""

import argparse
import asyncio
import contextlib
import time

import psutil
from processes import processes
from streams import Server, Stream, connect

_NUM_STREAMS, _PROMPT, _BEFORE, _OUTPUT = 16, 20, 30, 150


def doomed(pid: int, victim: str) -> list[psutil.Process]:
    process = processes(pid, "tokenlift:" + victim.replace("node", "decoder").title())[0]
    if victim != "node":
        return [process]
    node = next(parent for parent in process.parents() if parent.name() == "raylet")
    if "--head" in node.cmdline():
        raise SystemExit("The Decoder is on the head node: start the server with cluster/local.py.")
    return processes(node.pid)


async def under_way(server: Server) -> list[Stream]:
    streams = [server.start(_PROMPT, _OUTPUT) for _ in range(_NUM_STREAMS)]
    for stream in streams:
        await stream.reach(_BEFORE)
    return streams


async def recompute_s(server: Server) -> float:
    """With no fault: the time to read half the streams' tokens on one Decoder, beside the rest."""
    streams = await under_way(server)
    # Twice as many, because two Decoders share them.
    newcomers = [server.start(_PROMPT + _BEFORE, 20) for _ in range(_NUM_STREAMS)]
    for stream in streams + newcomers:
        await stream.finish()
    return max(stream.ttft_s or 0 for stream in newcomers)


async def main(url: str, pid: int, victim: str) -> None:
    async with connect(url, temperature=1) as server:
        targets = doomed(pid, victim)
        print(f"recomputing alone takes {await recompute_s(server):.2f} s")
        streams, killed_at = await under_way(server), time.perf_counter()
        for process in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for stream in streams:
            await stream.finish()
        pauses = sorted(max(stream.pauses_s(killed_at)) for stream in streams)
        print("each stream's longest pause, s:", *(f"{pause:.2f}" for pause in pauses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int)
    parser.add_argument("victim", choices=["decoder", "node", "scheduler"])
    asyncio.run(main(**vars(parser.parse_args())))
