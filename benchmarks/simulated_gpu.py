"""Does the host keep a GPU busy? A simulated H100 with Llama 3 8B stands in for one.

The engine and the CUDA back end's host code are real, but no kernel runs. Each step takes the time
that its bytes and arithmetic would, and its tokens come from texts that are made up beforehand.
"""

import gc
import pickle
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.command_line import run_measurements
from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.engine import Engine
from tokenlift.engine.roofline import Roofline
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.shapes import SHAPES
from tokenlift.protocol.request import Request, Sampling
from tokenlift_kernels.cuda.attention import TritonAttention
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.device import Device, Work
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.passes import DevicePass
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import Step
from tokenlift_kernels.ops import CacheShape, Forward, Pass, Sampler, Shape
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS, ForwardBatch, State

SPEC = SHAPES["llama-3-8b"]
# Real kernels reach about this much of NVIDIA's 3.35 TB/s and 989 TFLOP/s.
_ROOFLINE, _LAUNCHES_S = Roofline(2.9e12, 650e12), 0.0006
MAX_CONTEXT, _NUM_ROWS = 4096, 256
_PROMPT_TOKENS, _OUTPUT_TOKENS = 500, 400
_EDIT_PERIOD = 30  # an edit copies its prompt, and changes one token in so many

# Gives the token at each position of a text. A text is known by its first token.
Script = Callable[[Tensor, Tensor], Tensor]


class SimulatedGpu(Device):
    name, num_processors = "simulated H100", 132

    def __init__(self) -> None:
        self.busy_s = 0.0
        self.waited_s = 0.0  # how long the host has waited for the device
        self._busy_until = 0.0

    def queue(self, seconds: float) -> None:
        self._busy_until = self.mark() + seconds
        self.busy_s += seconds

    def mark(self) -> float:
        return max(time.perf_counter(), self._busy_until)

    def wait_s(self, start: float, end: float) -> float:
        self.waited_s += max(0.0, end - time.perf_counter())
        while time.perf_counter() < end:  # CUDA spins too
            pass
        return end - start

    def capture(self, work: Work) -> Work:
        return lambda: None


class _Backend(CudaBackend):
    def __init__(self, gpu: SimulatedGpu, script: Script) -> None:
        super().__init__(gpu, torch.bfloat16, {})
        self.torch_device = torch.device("meta")  # the weights take no memory
        self._gpu, self._script = gpu, script

    def caches(self, shape: CacheShape) -> list[Tensor]:
        return [torch.empty(0)] * shape.num_layers

    def cache_room(self, trials: Any, state: State, max_tokens: int) -> int:
        return 57 * 10**9

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        assert isinstance(state, DeviceState)
        gpu = self._gpu

        def sample(out: Tensor, logits: Tensor, step: Step, masks: Tensor | None) -> None:
            firsts = state.device_tokens[step.logit_rows[: len(out)], 0]
            out[:, 0] = self._script(firsts, step.logit_lengths[: len(out)])

        def launch(batch: ForwardBatch) -> Sampler:
            sampler = run(batch)
            gpu.queue(_step_s(batch))
            return sampler

        decode, prefill = (TritonAttention(shape, self.dtype, gpu, one) for one in (False, True))
        kernels = Kernels(decode_attention=decode, prompt_attention=prefill, sample=sample)
        run = DevicePass(
            gpu, kernels, lambda ops: torch.zeros(len(ops.inputs()[2]), 1), state, max_tokens
        )
        run.capture()
        return launch


def _step_s(batch: ForwardBatch) -> float:
    starts, counts = batch.starts, batch.counts
    weights = SPEC.num_layer_weights * batch.num_tokens + SPEC.head.num_weights * batch.num_logits
    weight_bytes = (SPEC.num_layer_weights + SPEC.head.num_weights) * SPEC.bytes_per_float
    cache_bytes = (starts + counts).sum() * SPEC.cache_bytes_per_token
    products = (counts * (starts + counts / 2)).sum() * SPEC.num_attention_products
    bytes_per_s, flops_per_s = _ROOFLINE
    matmuls_s = max(weight_bytes / bytes_per_s, 2 * weights / flops_per_s)
    attention_s = max(cache_bytes / bytes_per_s, 2 * products / flops_per_s)
    return float(_LAUNCHES_S + matmuls_s + attention_s)


def simulated_engine(script: Script, max_drafts: int) -> tuple[Engine, SimulatedGpu]:
    """With the settings' defaults for a GPU."""
    config = EngineConfig(
        checkpoint=RandomCheckpoint(SPEC),
        max_context=MAX_CONTEXT,
        page_size=GPU_PAGE_SIZE,
        num_pages=None,
        num_rows=_NUM_ROWS,
        max_step_tokens=GPU_STEP_TOKENS,
        max_drafts=max_drafts,
    )
    return Engine(config, _Backend(gpu := SimulatedGpu(), script)), gpu


class Figures(NamedTuple):
    tokens_per_s: float
    idle_share: float
    host_ms: float  # for a step: planning, launching, committing, and pickling its output


def _texts(count: int, are_edits: bool) -> np.ndarray:
    """Independent tokens with the frequencies of words, so that short matches come by chance."""
    weights, rng = 1 / np.arange(3, SPEC.vocab_size + 3), np.random.default_rng(0)
    tokens = rng.choice(len(weights), (count, MAX_CONTEXT), p=weights / weights.sum())
    if are_edits:
        (copied,) = np.nonzero(np.arange(_OUTPUT_TOKENS) % _EDIT_PERIOD)
        tokens[:, _PROMPT_TOKENS + copied] = tokens[:, copied]
    tokens[:, 0] = range(count)
    return tokens


def _measure(tokens: np.ndarray, max_drafts: int) -> Figures:
    """Times the steps in which every request decodes: after all prefills, before any finish."""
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
        pickle.dumps(progress)
        num_steps, num_tokens = num_steps + 1, num_tokens + sum([len(p.tokens) for p in progress])
    seconds = time.perf_counter() - started
    idle_share = max(0.0, 1 - gpu.busy_s / seconds)
    return Figures(num_tokens / seconds, idle_share, 1000 * (seconds - gpu.waited_s) / num_steps)


def no_repeats(requests: tuple[int, ...] = (1, 16, 64, 256), runs: int = 3) -> None:
    """Text in which `ngram` finds only chance matches."""
    _report(requests, runs, are_edits=False)


def edits(requests: tuple[int, ...] = (1, 16), runs: int = 3) -> None:
    """Replies that copy their prompts with a few changes."""
    _report(requests, runs, are_edits=True)


def _report(batch_sizes: tuple[int, ...], runs: int, are_edits: bool) -> None:
    torch.set_num_threads(1)
    for count in batch_sizes:
        texts = _texts(count, are_edits)
        pairs = [[_measure(texts, max_drafts) for max_drafts in (0, 8)] for _ in range(runs)]
        none, ngram = (Figures(*medians) for medians in np.median(pairs, axis=0))
        print(
            f"simulated, {count} request(s): {none.tokens_per_s:,.0f} tok/s without drafts, "
            f"{ngram.tokens_per_s / none.tokens_per_s:.3f} times that with ngram; "
            f"GPU idle {none.idle_share:.1%} and {ngram.idle_share:.1%}; "
            f"host {none.host_ms:.2f} and {ngram.host_ms:.2f} ms a step"
        )


if __name__ == "__main__":
    run_measurements(__doc__, no_repeats, edits)
