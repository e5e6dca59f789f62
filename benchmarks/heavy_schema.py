"""What one request's heavy grammar does to another's stream: python benchmarks/heavy_schema.py URL

Prints the stream's longest pause beside a plain request, and beside each heavy one.
"""

import asyncio
import itertools
import secrets
import sys
import time
from typing import Any

import aiohttp
from workloads import Client, one_token_words


def wishes() -> dict[str, dict[str, Any]]:
    """New each time, so that none is cached."""
    names = [secrets.token_hex(4) for _ in range(15_000)]
    fields = {name: {"type": "string", "maxLength": 9 + i} for i, name in enumerate(names[:2000])}
    branches = [{"type": "string", "pattern": f"{name}.*{name}"} for name in names[:60]]
    return {
        "no grammar": {},
        "2,000 optional properties": {"json": {"type": "object", "properties": fields}},
        "an enum of 15,000": {"json": {"type": "array", "items": {"enum": names}, "minItems": 50}},
        "60 patterns at once": {"json": {"anyOf": branches}},
        "180 kB of forced text": {"regex": f"(ab ){{60000}}{names[0]}"},
        "an exponential regex": {"regex": f"(.*[aeiou].{{40}}){{20}}{names[0]}"},
        "an ambiguous grammar": {"grammar": f'start: e "{names[0]}"\ne: e e | e e e | /[a-z ]/'},
    }


async def beside_a_stream(
    session: aiohttp.ClientSession, url: str, client: Client, wish: dict[str, Any]
) -> str:
    times: list[float] = []
    bystander = asyncio.create_task(client.stream(client.prompt(20), 4000, 1.0, times))
    await asyncio.sleep(0.5)
    body = {"prompt": "Data:", "max_tokens": 100, "ignore_eos": True, "structured_outputs": wish}
    started = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=body) as response:
        error = (await response.json()).get("error", {}).get("message", "")
    ended = time.perf_counter()
    await asyncio.sleep(0.2)
    bystander.cancel()
    await asyncio.wait([bystander])
    gaps = [b - a for a, b in itertools.pairwise([*times, time.perf_counter()]) if b > started]
    return (
        f"longest pause {1000 * max(gaps):3.0f} ms, mean {1000 * sum(gaps) / len(gaps):.1f} ms; "
        f"{response.status} after {ended - started:.1f} s {error[:90]}"
    )


async def main(url: str) -> None:
    words = one_token_words("HuggingFaceTB/SmolLM2-135M-Instruct")
    async with aiohttp.ClientSession() as session:
        client = Client(session, url, words)
        for _ in range(3):
            for name, wish in wishes().items():
                print(f"{name:28}{await beside_a_stream(session, url, client, wish)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
