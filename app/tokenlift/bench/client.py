"""Speaks OpenAI's protocol, and times each chunk. Nothing is ever retried."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from tokenlift.bench.access import Keys, base_url, lone_keys
from tokenlift.bench.result import Result
from tokenlift.bench.workload import Workload

_SILENCE_S = 900
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, workload: Workload, keys: Keys | None = None
    ) -> None:
        """A command that has several servers must give each client its own `keys`."""
        self.url, self.model, self.workload = base_url(url), "", workload
        self.keys = keys or lone_keys({t.name: t.api_key_env for t in workload.tenants})
        self._session = session

    async def ask(self, path: str, body: object = None, timeout_s: float = 5) -> Any:
        """The answer's JSON, or None if there is none."""
        with contextlib.suppress(*_NETWORK_ERRORS, ValueError):
            async with asyncio.timeout(timeout_s), self._request(path, body, "") as response:
                return await response.json(content_type=None) if response.status == 200 else None
        return None

    async def send(self, prompt: str, result: Result) -> Result:
        """Fills in the result as the reply comes, so that it holds even if this is cancelled."""
        give_up_s, result.lag_s = self.workload.give_up_s, time.perf_counter() - result.planned_at
        path = "/v1/chat/completions" if self.workload.api == "chat" else "/v1/completions"
        deadline = asyncio.timeout(None if give_up_s is None else give_up_s - result.lag_s)
        body = self._body(prompt, result.call.output_tokens)
        try:
            async with deadline, self._request(path, body, result.call.tenant) as response:
                if response.status == 200:
                    await _read_stream(response, result)
                else:
                    result.error = f"{response.status}: {_message(await response.read())}"
                    result.outcome = "refused" if response.status == 429 else "failed"
        except (*_NETWORK_ERRORS, _BadStream) as error:
            if not deadline.expired():
                result.outcome, result.error = "failed", str(error) or type(error).__name__
        finally:
            result.ended_at = time.perf_counter()
        result.error = self.keys.hide_in(result.error)  # a server may repeat a key
        result.error = "".join(c if c.isprintable() else " " for c in result.error[:300])
        return result

    def _request(
        self, path: str, body: object, tenant: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        key = self.keys.of(tenant)
        return self._session.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            allow_redirects=False,
        )

    def _body(self, prompt: str, num_tokens: int) -> dict[str, object]:
        workload, messages = self.workload, [{"role": "user", "content": prompt}]
        return {
            **({"model": self.model} if self.model else {}),
            **({"messages": messages} if workload.api == "chat" else {"prompt": prompt}),
            "max_tokens": num_tokens,
            "temperature": workload.temperature,
            "top_p": 0.95 if workload.temperature else 1,
            **({"ignore_eos": True} if workload.ignore_eos else {}),
            "stream_options": {"include_usage": True},
            **workload.body,
            "stream": True,
        }


def open_session() -> aiohttp.ClientSession:
    # A connection that is kept can be closed by the server just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_S)
    # A gateway's cookie is as good as a key, and would go to the host's other ports and tenants.
    cookies = aiohttp.DummyCookieJar()
    return aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=cookies)


class _BadStream(Exception):
    pass


async def _read_stream(response: aiohttp.ClientResponse, result: Result) -> None:
    has_finished = False
    async for line, at in _lines(response):
        field, _, data = line.partition(b":")
        if field == b"error" or (field == b"event" and data.strip() == b"error"):
            raise _BadStream(f"error frame: {_message(data)}")
        if field == b"data" and data.strip() not in (b"", b"[DONE]"):
            try:
                has_finished |= _take(data, result, at)
            except (ValueError, TypeError, AttributeError, LookupError):
                raise _BadStream(f"not a chunk of OpenAI's: {_message(data)}") from None
    if not has_finished:
        raise _BadStream("the stream ended without a finish reason")
    result.outcome = "completed"


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[bytes, float]]:
    rest = b""
    async for piece in response.content.iter_any():
        at = time.perf_counter()
        *lines, rest = (rest + piece).split(b"\n")
        for line in filter(None, lines):
            yield line, at
    yield rest, time.perf_counter()


def _take(data: bytes, result: Result, at: float) -> bool:
    """Whether the chunk ends the reply."""
    if (chunk := json.loads(data)).get("error"):
        raise _BadStream(f"error frame: {_message(data)}")
    if usage := chunk.get("usage"):
        result.num_prompt_tokens = int(usage["prompt_tokens"])
        result.num_reported_tokens = int(usage["completion_tokens"])
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        result.num_cached_tokens = None if cached is None else int(cached)
    if "queue_ms" in (timings := chunk.get("timings") or {}):
        result.timings = {name: float(value) for name, value in timings.items()}
    result.is_degraded |= "degraded" in chunk
    if not chunk.get("choices"):
        return False
    choice = chunk["choices"][0]
    delta, finish = (
        choice.get("delta") or {"content": choice.get("text")},
        choice.get("finish_reason"),
    )
    result.text += delta.get("content") or ""
    # Some servers send the role before the first token, and the finish reason after the last.
    if any(value for key, value in delta.items() if key != "role") or not (
        finish or "role" in delta
    ):
        result.token_times.append(at)
    if finish in ("error", "abort"):
        raise _BadStream(f"the reply ended with the reason {finish}")
    return bool(finish)


def _message(body: bytes) -> str:
    with contextlib.suppress(ValueError, TypeError, LookupError):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace").strip()
