"""What do the largest legal requests cost the Ingress, and another tenant? Needs Linux."""

import asyncio
import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import aiohttp

from harness.command_line import run_measurements
from harness.memory import watch_peak
from harness.servers import PLAIN_DECODING, STUB_ENGINE, Connection, connect, disconnect, serve

_MAX_BYTES = (8 << 20) - 1000
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_RESPONSES = "/v1/responses"
_MESSAGES = "/v1/messages"


def _repeated(text: str, num_bytes: int = _MAX_BYTES) -> str:
    return text * (num_bytes // len(text))


def _largest_requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    def chat(role: str, content: object) -> dict[str, Any]:
        return {"messages": [{"role": role, "content": content}]}

    digits = " ".join(map(str, range(2_000_000)))[:_MAX_BYTES]
    yield "digits", "/tokenize", {"prompt": digits}
    yield "one word", "/tokenize", {"prompt": _repeated("a")}
    tags = "\N{GRINNING FACE}" + _repeated("<" + "a " * 21)
    yield "a chat full of tags", "/tokenize", chat("user", tags)
    yield "four million ids", "/detokenize", {"tokens": [7] * (_MAX_BYTES // 2)}
    yield "two million ids", "/detokenize", {"tokens": [999] * (_MAX_BYTES // 4)}
    yield "too long a system message", _CHAT, chat("system", digits)
    yield "too long a text", _COMPLETIONS, {"prompt": digits[:600_000]}
    words = _repeated(" the", 32_000)
    yield "256 full prompts", _COMPLETIONS, {"prompt": [words] * 256, "n": 4, "echo": True}
    yield "256 prompts of ids", _COMPLETIONS, {"prompt": [[999] * 8000] * 256}
    scored = {"echo": True, "logprobs": 20, "max_tokens": 1}
    yield "scored prompts", _COMPLETIONS, {"prompt": [words] * 6, **scored}
    many = {"n": 128, "logprobs": True, "top_logprobs": 20}
    yield "128 choices with logprobs", _CHAT, {**chat("user", "Hi"), **many}
    # A response repeats its tools, even those that the prompt doesn't show.
    hidden = [{"type": "function", "name": "f", "description": digits}]
    repeated = {"input": "Hi", "tools": hidden, "tool_choice": "none", "stream": True}
    yield "a tool that is repeated and stored", _RESPONSES, {**repeated, "max_output_tokens": 1}
    tools = [{"type": "function", "name": f"f{number}"} for number in range(128)]
    items = [{"type": "additional_tools", "tools": tools}] * 1500
    yield "192,000 tools in items", _RESPONSES, {"input": items}
    blocks = chat("assistant", [{"type": "text", "text": "a"}] * 199_000)
    yield "199,000 blocks", _MESSAGES, {**blocks, "max_tokens": 1}
    yield "digits", f"{_MESSAGES}/count_tokens", chat("user", digits)


async def floods(count: int = 20, seconds: float = 20.0) -> None:
    """One tenant sends `count` of each at once, while another streams and sends 70 KB chats.

    The engine computes nothing. Requests that are still open after `seconds` are abandoned.
    """
    variables = {"flood": "FLOOD_KEY", "bystander": "TOKENLIFT_API_KEY"}
    os.environ.update({variable: secrets.token_hex(8) for variable in variables.values()})
    tenants = [{"name": name, "api_key_env": variable} for name, variable in variables.items()]
    with serve(import_path=STUB_ENGINE, tenants=tenants, **PLAIN_DECODING) as server:
        (ingress,) = server.processes("tokenlift:Ingress")
        async with connect(server) as connection:
            print(f"alone: the chat waits {await _chat_wait_s(connection):.2f} s")
            idle_bytes = ingress.memory_info().rss
            for name, path, body in _largest_requests():
                data, peak_bytes = (
                    json.dumps(body, separators=(",", ":")).encode(),
                    watch_peak(ingress.pid),
                )
                outcome = await _beside_a_bystander(connection, path, [data] * count, seconds)
                print(f"{path}, {name}: +{(peak_bytes() - idle_bytes) / 1e6:.0f} MB, {outcome}")
                while await asyncio.to_thread(ingress.cpu_percent, 1) > 20:
                    pass  # a thread finishes the request that it has begun


async def _beside_a_bystander(
    connection: Connection, path: str, bodies: list[bytes], seconds: float
) -> str:
    async def send(data: bytes) -> int:
        payload, key = aiohttp.BytesPayload(data), {"x-api-key": os.environ["FLOOD_KEY"]}
        async with connection.session.post(connection.url + path, data=payload, headers=key) as it:
            async for _ in it.content.iter_any():
                pass
            return it.status

    await (stream := connection.start(20, 4000)).reach(5)
    flood, waits_s = [asyncio.create_task(send(data)) for data in bodies], []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline and not all(one.done() for one in flood):
        waits_s.append(await _chat_wait_s(connection))
    stream.check()
    pause_s = max(stream.pauses_s())
    statuses = Counter(one.result() if one.done() else "open" for one in flood)
    for one in flood:
        one.cancel()
    await disconnect([stream])
    return f"longest pause {pause_s:.2f} s, slowest chat {max(waits_s):.2f} s, {dict(statuses)}"


async def _chat_wait_s(connection: Connection) -> float:
    """Until a 70 KB chat has its status, which is when it has been read and granted a Decoder."""
    text = secrets.token_hex(4) + _repeated(" international", 70_000)
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "stream": True}
    key, started = {"x-api-key": os.environ["TOKENLIFT_API_KEY"]}, time.perf_counter()
    async with connection.session.post(connection.url + _CHAT, json=body, headers=key) as answer:
        answer.raise_for_status()
        wait_s = time.perf_counter() - started
        await answer.read()
    return wait_s


if __name__ == "__main__":
    run_measurements(__doc__, floods)
