"""Whether the host keeps a simulated H100 busy: python benchmarks/gpu_host.py

Prints simulated tokens a second without drafts and with `ngram`, the device's idle share, and the
host's time for a step: planning, launching, committing, and pickling the tokens for an Ingress.
"""

import gc
import pickle
import time
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from simulated_gpu import MAX_CONTEXT, SPEC, simulated_engine

from tokenlift.protocol.request import Request, Sampling
from tokenlift.protocol.scheduling import StepOutput

_PROMPT_TOKENS, _OUTPUT_TOKENS = 500, 400
_EDIT_PERIOD = 30  # an edit copies its prompt, and changes one token in so many


class Figures(NamedTuple):
    tokens_per_s: float
    idle_share: float
    host_ms: float


def texts(count: int, are_edits: bool) -> np.ndarray:
    """Independent tokens with the frequencies of words, so that short matches come by chance."""
    odds = 1 / np.arange(3, SPEC.vocab_size + 3)
    tokens = np.random.default_rng(0).choice(len(odds), (count, MAX_CONTEXT), p=odds / odds.sum())
    if are_edits:
        (copied,) = np.nonzero(np.arange(_OUTPUT_TOKENS) % _EDIT_PERIOD)
        tokens[:, _PROMPT_TOKENS + copied] = tokens[:, copied]
    tokens[:, 0] = range(count)
    return tokens


def measure(tokens: np.ndarray, max_drafts: int) -> Figures:
    """Over the steps from the last request's first token to the first one's end."""
    script = torch.from_numpy(tokens)
    engine, gpu = simulated_engine(lambda firsts, at: script[firsts, at], max_drafts)
    for index, text in enumerate(tokens):
        engine.add(Request(str(index), text[:_PROMPT_TOKENS].tolist(), Sampling(_OUTPUT_TOKENS)))
    begun: set[str] = set()
    while len(begun) < len(tokens):
        begun.update(one.request_id for one in engine.step())
    gc.collect()
    gc.freeze()  # as a Decoder does
    started, gpu.busy_s, gpu.waited_s = time.perf_counter(), 0.0, 0.0
    num_steps = num_tokens = 0
    for progress in takewhile(
        lambda step: not any(p.finish for p in step), iter(engine.step, None)
    ):
        pickle.dumps(StepOutput(progress))
        num_steps, num_tokens = num_steps + 1, num_tokens + sum([len(p.tokens) for p in progress])
    seconds = time.perf_counter() - started
    idle_share = max(0.0, 1 - gpu.busy_s / seconds)
    return Figures(num_tokens / seconds, idle_share, 1000 * (seconds - gpu.waited_s) / num_steps)


def main() -> None:
    torch.set_num_threads(1)
    print(
        "Simulated.       tokens/s: none   ngram   ratio   idle: none  ngram   host ms: none  ngram"
    )
    for count, are_edits in [
        (1, False),
        (16, False),
        (64, False),
        (256, False),
        (1, True),
        (16, True),
    ]:
        none, ngram = (measure(texts(count, are_edits), most) for most in (0, 8))
        print(
            f"{'edits' if are_edits else 'no repeats':10}{count:4}{none.tokens_per_s:17,.0f}"
            f"{ngram.tokens_per_s:8,.0f}{ngram.tokens_per_s / none.tokens_per_s:8.3f}"
            f"{none.idle_share:13.1%}{ngram.idle_share:7.1%}{none.host_ms:16.2f}{ngram.host_ms:7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
