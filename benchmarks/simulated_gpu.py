"""A simulated H100 with Llama 3 8B: the real engine and host code, and a roofline for a clock.

No kernel runs. Each step takes the time that its bytes and arithmetic would, at the rates below,
and its tokens come from a script.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tokenlift.engine.blueprint import Blueprint, Source
from tokenlift.engine.engine import Engine
from tokenlift.engine.policy import Policy
from tokenlift.engine.roofline import RandomWeights, Roofline
from tokenlift.models.shapes import SHAPES
from tokenlift_kernels.cuda.attention import TritonAttention
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.device import Device, Work
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.passes import DevicePass
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import Step
from tokenlift_kernels.ops import CacheShape, Forward, Pass, Sampler, Shape
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS, Chunks, State

SPEC = SHAPES["llama-3-8b"]
# Of NVIDIA's 3.35 TB/s and 989 TFLOP/s, about what kernels reach.
_ROOFLINE, _LAUNCHES_S = Roofline(2.9e12, 650e12), 0.0006
MAX_CONTEXT, _NUM_ROWS = 4096, 256

# From the first token of each prompt and a position in its text, to the token there.
Script = Callable[[Tensor, Tensor], Tensor]


class SimulatedGpu(Device):
    name, num_processors = "simulated H100", 132

    def __init__(self) -> None:
        self.busy_s = self.waited_s = 0.0  # the device's, and the host's for the device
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
        self.torch_device = torch.device("meta")  # of the weights
        self._gpu, self._script = gpu, script

    def caches(self, shape: CacheShape) -> list[Tensor]:
        return []

    def cache_room(self, trials: Any, state: State, max_tokens: int) -> int:
        return 57 * 10**9

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        assert isinstance(state, DeviceState)
        gpu = self._gpu

        def sample(out: Tensor, logits: Tensor, step: Step, masks: Tensor | None) -> None:
            firsts = state.device_tokens[step.logit_rows[: len(out)], 0]
            out[:, 0] = self._script(firsts, step.logit_lengths[: len(out)])

        def launch(chunks: Chunks) -> Sampler:
            sampler = run(chunks)
            gpu.queue(_step_s(chunks))
            return sampler

        narrow, wide = (TritonAttention(shape, self.dtype, gpu, one) for one in (False, True))
        kernels = Kernels(decode_attention=narrow, prompt_attention=wide, sample=sample)
        run = DevicePass(
            gpu, kernels, lambda ops: torch.zeros(len(ops.inputs()[2]), 1), state, max_tokens
        )
        run.capture()
        return launch


def _step_s(chunks: Chunks) -> float:
    _, starts, counts, num_logits = chunks.astype(np.int64).T
    weights = SPEC.num_layer_weights * counts.sum() + SPEC.num_output_weights * num_logits.sum()
    weight_bytes = (SPEC.num_layer_weights + SPEC.num_output_weights) * SPEC.bytes_per_weight
    cache_bytes = (starts + counts).sum() * SPEC.cache_bytes_per_token
    pairs = (counts * (starts + counts / 2)).sum() * SPEC.num_layers * SPEC.num_heads
    bytes_per_s, flops_per_s = _ROOFLINE
    matmuls_s = max(weight_bytes / bytes_per_s, 2 * weights / flops_per_s)
    attention_s = max(cache_bytes / bytes_per_s, 4 * SPEC.head_size * pairs / flops_per_s)
    return float(_LAUNCHES_S + matmuls_s + attention_s)


def simulated_engine(script: Script, max_drafts: int) -> tuple[Engine, SimulatedGpu]:
    """With the settings' defaults for a GPU."""
    nowhere = cast(Device, SimpleNamespace(torch_device=torch.device("meta")))
    plan = Blueprint(
        Source(SPEC, lambda: RandomWeights(SPEC, nowhere)),
        Policy(_NUM_ROWS),
        MAX_CONTEXT,
        GPU_STEP_TOKENS,
        GPU_PAGE_SIZE,
        num_pages=None,
        ttft_s=0.4,
        tpot_s=0.05,
        max_drafts=max_drafts,
    )
    return Engine(plan, _Backend(gpu := SimulatedGpu(), script)), gpu
