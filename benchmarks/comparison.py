"""How does Tokenlift compare with other servers, and with the machine's limits? Needs x86-64."""

import asyncio
import contextlib
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import SMOL_1_7B
from harness.command_line import run_measurements
from harness.engines import Engine, Request, Sampling, make_engine, random_tokens
from harness.limits import Limits
from harness.peers import serve_peer
from harness.servers import PLAIN_DECODING, Server, connect, serve

_TYPES = ("F16", "Q8_0", "Q4_0")
_PREFIX_LENGTHS = range(8, 72, 2)  # of the text whose logprobs are compared
_SLOT_TOKENS = 1280  # of a peer's context, for each user
_LONG_CONTEXT = 7000

_Start = Callable[[], contextlib.AbstractContextManager[Server]]


class _Load(NamedTuple):
    """One of the built-in workloads, made short."""

    name: str
    num_users: int
    requests: int
    prompt_tokens: int
    output_tokens: int

    def tokens_per_s(self, server: Server) -> float:
        """Output tokens, or for the long prompt its own."""
        sizes = ("requests", "prompt_tokens", "output_tokens")
        flags = (f"--{key.replace('_', '-')}={getattr(self, key)}" for key in sizes)
        record = server.bench(self.name, *flags)
        if self.name == "long":
            return float(1000 * self.prompt_tokens / record["latency_ms"]["ttft"]["p50"])
        return float(record["output_tokens_per_s"])

    def limit(self, limits: Limits) -> float:
        prefill_s = limits.prefill_s(self.num_users * self.prompt_tokens)
        if self.name == "long":
            return self.prompt_tokens / prefill_s
        step_s = limits.step_s(self.num_users, self.prompt_tokens + self.output_tokens // 2)
        return self.num_users * self.output_tokens / (prefill_s + (self.output_tokens - 1) * step_s)


_LOADS = _Load("solo", 1, 2, 50, 64), _Load("chat8", 8, 8, 128, 64), _Load("long", 1, 1, 1000, 2)


def servers(
    model: str = SMOL_1_7B,
    folder: Path = Path("runs/gguf"),
    types: tuple[str, ...] = _TYPES,
    peers: tuple[str, ...] = ("",),
    runs: int = 3,
) -> None:
    """Tokens a second through HTTP, and the error in logprobs, for each type of weights.

    The folder has the model as TYPE.gguf. A peer is a command that starts another server, in which
    {file}, {port}, {users} and {context} (the tokens that all users need together) are filled in.
    """
    tokens, expected = _top_logprobs(model)
    num_users = max(load.num_users for load in _LOADS)
    for kind, settings in _settings(model, folder, types):
        starts: dict[str, _Start] = {"Tokenlift": partial(serve, model=settings, **PLAIN_DECODING)}
        for number, command in enumerate(filter(None, peers), 1):
            fields = {"users": num_users, "context": num_users * _SLOT_TOKENS}
            file = folder / f"{kind}.gguf"
            starts[f"peer {number}"] = partial(serve_peer, command, file=file, **fields)
        rates = defaultdict(list)
        for run in range(runs):
            limits = Limits(settings, kind != "F16")
            rates["limit"].append([load.limit(limits) for load in _LOADS])
            for who, start in starts.items():
                with start() as server:
                    rates[who].append([load.tokens_per_s(server) for load in _LOADS])
                    if run == 0:
                        error = asyncio.run(_mean_error(server, tokens, expected))
                        print(f"{kind}, {who}: logprobs are off by {error:.4f}", flush=True)
        for who, turns in rates.items():
            cells = (
                f"{load.name} {statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})"
                for load, own in zip(_LOADS, zip(*turns, strict=True), strict=True)
            )
            print(f"{kind}, {who}: {', '.join(cells)}", flush=True)


def limits(
    model: str = SMOL_1_7B, folder: Path = Path("runs/gguf"), types: tuple[str, ...] = _TYPES
) -> None:
    """A bare engine's share of the machine's limit, in prefill and in decode steps."""
    for kind, settings in _settings(model, folder, types):
        engine = make_engine(model, model=settings)
        measure = partial(Limits, settings, kind != "F16")
        prefill_s = _prefill_s(engine, ["alone"], 1000)
        engine.cancel("alone")
        print(f"{kind}, prefill of 1,000: {measure().prefill_s(1000) / prefill_s:.0%}")
        for num_users, length in [(8, 128), (1, _LONG_CONTEXT)]:
            shares = _decode_shares(engine, num_users, length, measure)
            print(
                f"{kind}, {num_users} decoding at {length:,}: {statistics.median(shares):.0%} "
                f"({min(shares):.0%} to {max(shares):.0%})",
                flush=True,
            )


def _settings(
    model: str, folder: Path, types: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Tokenlift has the original at 16 bits, its own int8 against Q8_0, and otherwise the file."""
    own = {"F16": {"id": model}, "Q8_0": {"id": model, "quantization": "int8"}}
    for kind in types:
        if kind in own or (file := folder / f"{kind}.gguf").exists():
            yield kind, own.get(kind) or {"id": str(file.resolve())}
        else:
            print(f"{kind} is skipped: there is no {file}.")


def _prefill_s(engine: Engine, users: list[str], length: int) -> float:
    """The time until every user has a token."""
    while engine.touch_page():  # as a server does between requests
        pass
    waiting, started = set(users), time.perf_counter()
    for user in users:
        engine.add(Request(user, random_tokens(length), Sampling(1000)))
    while waiting:
        waiting -= {one.request_id for one in engine.step() if one.tokens}
    return time.perf_counter() - started


def _decode_shares(
    engine: Engine, num_users: int, length: int, measure: Callable[[], Limits]
) -> list[float]:
    """A virtual machine's memory can change speed by half in seconds, so it is measured often."""
    users, shares = [str(number) for number in range(num_users)], []
    _prefill_s(engine, users, length)
    for _ in range(5):
        step_s = statistics.median(timeit.repeat(engine.step, number=1, repeat=7))
        shares.append(measure().step_s(num_users, length) / step_s)
    for user in users:
        engine.cancel(user)
    return shares


def _top_logprobs(model: str) -> tuple[list[int], list[float]]:
    """A text's tokens, and the logprob of the likeliest token after each, by transformers."""
    text = (resources.files("tokenlift.bench") / "prose.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(model).encode(text)[: _PREFIX_LENGTHS[-1]]
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        return tokens, reference(torch.tensor([tokens])).logits[0].log_softmax(-1).amax(-1).tolist()


async def _mean_error(server: Server, tokens: list[int], expected: list[float]) -> float:
    """Not every server scores a prompt, so each is asked for one greedy token at a time."""
    errors = []
    async with connect(server) as connection:
        for length in _PREFIX_LENGTHS:
            body = {"prompt": tokens[:length], "max_tokens": 1, "temperature": 0, "logprobs": 1}
            async with connection.session.post(f"{server.url}/v1/completions", json=body) as reply:
                reply.raise_for_status()
                found = _first_logprob((await reply.json())["choices"][0]["logprobs"])
            errors.append(abs(found - expected[length - 1]))
    return statistics.mean(errors)


def _first_logprob(logprobs: dict[str, Any]) -> float:
    """llama.cpp answers a completion with the chat's form."""
    is_of_chat = "content" in logprobs
    return float(logprobs["content"][0]["logprob"] if is_of_chat else logprobs["token_logprobs"][0])


if __name__ == "__main__":
    run_measurements(__doc__, servers, limits)
