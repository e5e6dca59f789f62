"""How long do streams pause when a part of the server is killed?"""

import time
from collections.abc import Callable

import psutil

from harness.command_line import run_measurements
from harness.servers import (
    LOCAL_CLUSTER,
    Connection,
    Server,
    Stream,
    connect,
    kill,
    process_tree,
    serve,
)

_NUM_STREAMS, _PROMPT_TOKENS, _TOKENS_BEFORE_FAULT, _OUTPUT_TOKENS = 16, 20, 30, 150


async def decoder() -> None:
    """Kills one of two Decoders."""
    await _measure(lambda server: server.processes("tokenlift:Decoder")[:1])


async def node() -> None:
    """Kills every process on one Decoder's node."""

    def processes_of_node(server: Server) -> list[psutil.Process]:
        parents = server.processes("tokenlift:Decoder")[0].parents()
        return process_tree(next(one.pid for one in parents if one.name() == "raylet"))

    await _measure(processes_of_node)


async def scheduler() -> None:
    """Kills the Scheduler."""
    await _measure(lambda server: server.processes("tokenlift:Scheduler")[:1])


async def _measure(find_victims: Callable[[Server], list[psutil.Process]]) -> None:
    with serve(LOCAL_CLUSTER, autoscaling={"min_replicas": 2}) as server:
        async with connect(server, temperature=1) as connection:
            print(f"recomputing alone takes {await _recompute_s(connection):.2f} s")
            victims = find_victims(server)
            streams, killed_at = await _running_streams(connection), time.perf_counter()
            kill(victims)
            for stream in streams:
                await stream.finish()
    pauses_s = sorted(max(stream.pauses_s(killed_at)) for stream in streams)
    print("each stream's longest pause, s:", *(f"{pause_s:.2f}" for pause_s in pauses_s))


async def _running_streams(connection: Connection) -> list[Stream]:
    streams = [connection.start(_PROMPT_TOKENS, _OUTPUT_TOKENS) for _ in range(_NUM_STREAMS)]
    for stream in streams:
        await stream.reach(_TOKENS_BEFORE_FAULT)
    return streams


async def _recompute_s(connection: Connection) -> float:
    """With no fault, the time in which a Decoder prefills what a failover would bring it."""
    streams = await _running_streams(connection)
    # A failover brings one Decoder half of the streams. Here two Decoders share the new requests,
    # so each gets that many.
    length = _PROMPT_TOKENS + _TOKENS_BEFORE_FAULT
    newcomers = [connection.start(length, 20) for _ in range(_NUM_STREAMS)]
    for stream in streams + newcomers:
        await stream.finish()
    return max(stream.ttft_s or 0 for stream in newcomers)


if __name__ == "__main__":
    run_measurements(__doc__, decoder, node, scheduler)
