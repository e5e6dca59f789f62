"""What an open console and a scraper cost: python benchmarks/watching.py URL

Chromium runs on this machine, so its own work counts too. It is paused for the runs without it.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import subprocess
import tempfile
import time

import psutil
from processes import processes
from streams import Server, connect

_NUM_USERS, _PROMPT, _OUTPUT = 16, 20, 60
_SCRAPE_S = 1


async def tokens_per_second(server: Server) -> float:
    started = time.perf_counter()
    for stream in [server.start(_PROMPT, _OUTPUT) for _ in range(_NUM_USERS)]:
        await stream.finish()
    return _NUM_USERS * _OUTPUT / (time.perf_counter() - started)


async def scrape(server: Server) -> None:
    while True:
        async with server.session.get(f"{server.url}/metrics", raise_for_status=True) as answer:
            await answer.read()
        await asyncio.sleep(_SCRAPE_S)


async def measure(server: Server, browser: int, is_watched: bool) -> float:
    for process in processes(browser):
        with contextlib.suppress(psutil.NoSuchProcess):
            (process.resume if is_watched else process.suspend)()
    await asyncio.sleep(0.3)
    scraping = asyncio.create_task(scrape(server) if is_watched else asyncio.sleep(0))
    rate = await tokens_per_second(server)
    scraping.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await scraping
    return rate


async def main(url: str, pairs: int, browser: int) -> None:
    ratios = []
    async with connect(url, temperature=0.8) as server:
        await asyncio.sleep(10)  # the browser starts
        await tokens_per_second(server)
        for _ in range(pairs):
            order = random.sample([False, True], 2)
            rates = {is_watched: await measure(server, browser, is_watched) for is_watched in order}
            ratios.append(rates[True] / rates[False])
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"watched over unwatched: {statistics.geometric_mean(ratios):.3f} +- {error:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pairs", type=int, default=40)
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
