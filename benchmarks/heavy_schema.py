"""What one request's heavy grammar does to another's stream: python benchmarks/heavy_schema.py URL

Prints the stream's longest pause beside a plain request, and beside each heavy one.
"""

import asyncio
import secrets
import sys
import time
from typing import Any

from streams import Server, connect, leave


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


async def beside_a_stream(server: Server, wish: dict[str, Any]) -> str:
    bystander = server.start(20, 4000)
    await asyncio.sleep(0.5)
    body = {"prompt": "Data:", "max_tokens": 100, "ignore_eos": True, "structured_outputs": wish}
    started = time.perf_counter()
    async with server.session.post(f"{server.url}/v1/completions", json=body) as response:
        error = (await response.json()).get("error", {}).get("message", "")
    ended = time.perf_counter()
    await asyncio.sleep(0.2)
    gaps = bystander.pauses_s(started)
    await leave([bystander])
    return (
        f"longest pause {1000 * max(gaps):3.0f} ms, mean {1000 * sum(gaps) / len(gaps):.1f} ms; "
        f"{response.status} after {ended - started:.1f} s {error[:90]}"
    )


async def main(url: str) -> None:
    async with connect(url, temperature=1) as server:
        for _ in range(3):
            for name, wish in wishes().items():
                print(f"{name:28}{await beside_a_stream(server, wish)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
