"""Does the host keep a GPU busy? A simulated H100 with Llama 3 8B stands in for one.

The host works as a Decoder does, on one core: the engine steps in its thread, and an event loop
sends each step's tokens over a link. A process on another core reads them. Needs Linux.
"""

import asyncio
import gc
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from harness.command_line import run_measurements
from harness.simulated_h100 import MAX_CONTEXT, TARGET, SimulatedGpu, Texts, simulated_engine
from tokenlift.deployments.link import Address, Link, Listener, connect
from tokenlift.engine.loop import SWITCH_INTERVAL_S, EngineLoop, Update
from tokenlift.protocol.request import Request, Sampling

_PROMPT_TOKENS, _OUTPUT_TOKENS = 500, 400
_EDIT_PERIOD = 30  # an edit copies its prompt, with a change after so many tokens
_SILENCE_S = 600.0


class Figures(NamedTuple):
    tokens_per_s: float
    idle_share: float
    host_ms: float  # the processor time of both threads for a step, but for the wait for the GPU


async def no_repeats(requests: tuple[int, ...] = (1, 16, 64, 256), runs: int = 3) -> None:
    """Text in which `ngram` finds only chance matches."""
    await _compare("ngram", [(_words(count), None) for count in requests], runs)


async def edits(requests: tuple[int, ...] = (1, 16, 64), runs: int = 3) -> None:
    """Replies that copy their prompts, and replace, insert or delete a token now and then."""
    await _compare("ngram", [(_edits(count), None) for count in requests], runs)


async def draft_model(
    requests: tuple[int, ...] = (1, 16, 64, 256), hit_rate: float = 0.7, runs: int = 3
) -> None:
    """Text without repeats, and a draft model of Llama 3 1B's shape that is right at this rate."""
    cases = []
    for texts in map(_words, requests):
        is_miss = np.random.default_rng(1).random(texts.shape) > hit_rate
        cases.append((texts, (texts + is_miss) % TARGET.vocab_size))
    await _compare("draft", cases, runs)


def _words(count: int) -> Texts:
    """Independent tokens with the frequencies of words, so that short matches come by chance."""
    weights, rng = 1 / np.arange(3, TARGET.vocab_size + 3), np.random.default_rng(0)
    texts = rng.choice(len(weights), (count, MAX_CONTEXT), p=weights / weights.sum())
    texts[:, 0] = range(count)
    return texts


def _edits(count: int) -> Texts:
    texts, rng = _words(count), np.random.default_rng(1)
    for text in texts:
        source, target = 1, _PROMPT_TOKENS + 1
        while target < _PROMPT_TOKENS + _OUTPUT_TOKENS:
            length = _EDIT_PERIOD - 1
            text[target : target + length] = text[source : source + length]
            num_deleted, num_inserted = rng.choice([(1, 1), (0, 1), (1, 0)])
            source, target = source + length + num_deleted, target + length + num_inserted
    return texts


async def _compare(method: str, cases: Sequence[tuple[Texts, Texts | None]], runs: int) -> None:
    link = await _link_to_a_reader()
    torch.set_num_threads(1)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    for texts, guesses in cases:
        pairs = [
            [await _measure(link, texts, 0, None), await _measure(link, texts, 8, guesses)]
            for _ in range(runs)
        ]
        none, drafted = (Figures(*medians) for medians in np.median(pairs, axis=0))
        print(
            f"simulated, {len(texts)} request(s): {none.tokens_per_s:,.0f} tok/s without drafts, "
            f"{drafted.tokens_per_s / none.tokens_per_s:.3f} times that with {method}; "
            f"GPU idle {none.idle_share:.1%} and {drafted.idle_share:.1%}; "
            f"host {none.host_ms:.2f} and {drafted.host_ms:.2f} ms a step"
        )
    link.close("is done")


async def _link_to_a_reader() -> Link:
    """It stands for an Ingress, and gets the cores that this process then gives up."""
    own, *others = sorted(os.sched_getaffinity(0))
    links: asyncio.Queue[Link] = asyncio.Queue()
    await (listener := Listener(links.put, _SILENCE_S)).start("127.0.0.1")
    os.sched_setaffinity(0, others)
    multiprocessing.get_context("spawn").Process(target=_read, args=[listener.address]).start()
    os.sched_setaffinity(0, [own])
    return await links.get()


def _read(address: Address) -> None:
    async def read() -> None:
        await (await connect(address, _SILENCE_S)).read(lambda _: None)

    asyncio.run(read())


async def _measure(link: Link, texts: Texts, max_drafts: int, guesses: Texts | None) -> Figures:
    """Times the steps in which every request decodes: after all prefills, before any finish."""
    engine, gpu = simulated_engine(texts, max_drafts, guesses)
    for index, text in enumerate(texts):
        engine.add(Request(str(index), text[:_PROMPT_TOKENS].tolist(), Sampling(_OUTPUT_TOKENS)))
    replies: dict[str, list[int]] = defaultdict(list)
    while len(replies) < len(texts):
        for progress in engine.step():
            replies[progress.request_id] += progress.tokens
    gc.collect()
    gc.freeze()  # as a Decoder does

    loop, num_steps, num_before = asyncio.get_running_loop(), 0, sum(map(len, replies.values()))
    ended: asyncio.Future[np.ndarray] = loop.create_future()

    def deliver(update: Update) -> None:
        nonlocal num_steps
        if ended.done():
            return
        num_steps += 1
        for progress in update.progress:
            replies[progress.request_id] += progress.tokens
            link.send(progress)
        if any(progress.finish for progress in update.progress):
            ended.set_result(_clocks(gpu))

    started = _clocks(gpu)
    stepping = EngineLoop(
        engine,
        publish=lambda update: loop.call_soon_threadsafe(deliver, update),
        crash=lambda error: loop.call_soon_threadsafe(ended.set_exception, error),
    )
    seconds, busy_s, host_s = await ended - started
    stepping.stop()
    gc.unfreeze()
    for name, reply in replies.items():
        assert reply == texts[int(name), _PROMPT_TOKENS:][: len(reply)].tolist()
    num_tokens = sum(map(len, replies.values())) - num_before
    return Figures(num_tokens / seconds, max(0.0, 1 - busy_s / seconds), 1000 * host_s / num_steps)


def _clocks(gpu: SimulatedGpu) -> np.ndarray:
    """The time, and for how much of it the GPU and the host have worked."""
    now = time.perf_counter()
    return np.array([now, gpu.busy_s - (gpu.mark() - now), time.process_time() - gpu.spun_s])


if __name__ == "__main__":
    run_measurements(__doc__, no_repeats, edits, draft_model)
