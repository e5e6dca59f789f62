"""What an open console and a scraper cost: python benchmarks/watching.py URL

Chromium runs on this machine, so its own work counts too. It is paused for the runs without it.
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import tempfile
import time

import psutil
from processes import processes
from streams import Server, Stream, connect, leave

_NUM_USERS, _PROMPT, _OUTPUT = 16, 20, 2000
_TURN_S = 5  # two of the console's polls, and one scrape


async def measure(server: Server, streams: list[Stream], browser: int, is_watched: bool) -> float:
    """Tokens a second in one turn."""
    started = time.perf_counter()
    if is_watched:
        pause(browser, False)
        async with server.session.get(f"{server.url}/metrics", raise_for_status=True) as answer:
            await answer.read()
    await asyncio.sleep(started + _TURN_S - time.perf_counter())
    pause(browser, True)
    for stream in streams:
        stream.check()
    return sum(at > started for stream in streams for at in stream.token_times) / _TURN_S


def pause(browser: int, is_paused: bool) -> None:
    for process in processes(browser):
        with contextlib.suppress(psutil.NoSuchProcess):
            (process.suspend if is_paused else process.resume)()


async def main(url: str, pairs: int, browser: int) -> None:
    ratios = []
    async with connect(url, temperature=0.8) as server:
        await asyncio.sleep(10)  # the browser starts
        pause(browser, True)
        for _ in range(pairs // 2):
            streams = [server.start(_PROMPT, _OUTPUT) for _ in range(_NUM_USERS)]
            await streams[-1].reach(10)
            # In this order, the streams' growth and the machine's drift fall on both alike.
            a, b, c, d = [await measure(server, streams, browser, bool(on)) for on in (0, 1, 1, 0)]
            ratios.append((b * c / (a * d)) ** 0.5)
            await leave(streams)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"watched over unwatched: {statistics.geometric_mean(ratios):.3f} +- {error:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pairs", type=int, default=24)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = "--headless --no-sandbox --disable-gpu --disable-background-networking"
        flags += f" --remote-debugging-port=0 --window-size=1440,900 --user-data-dir={profile}"
        chromium = subprocess.Popen(
            ["chromium", *flags.split(), arguments.url], stderr=subprocess.DEVNULL
        )
        try:
            asyncio.run(main(arguments.url, arguments.pairs, chromium.pid))
        finally:
            for one in processes(chromium.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
