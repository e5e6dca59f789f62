"""An H100 that is only a clock, behind the CUDA back end's real host code.

No kernel runs. Each pass takes the time that its bytes and arithmetic would, and its tokens come
from texts that are made up beforehand.
"""

import math
import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.engine import Engine
from tokenlift.engine.roofline import Roofline
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.shapes import SHAPES
from tokenlift.models.spec import ModelSpec
from tokenlift_kernels.cuda.attention import TritonAttention
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.device import Device, Work
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.passes import DevicePass
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import Step
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.ops import CacheShape, Forward, Pass, Sampler, Shape
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS, ForwardBatch, State

TARGET, DRAFT = SHAPES["llama-3-8b"], SHAPES["llama-3-1b"]
MAX_CONTEXT, _NUM_ROWS = 4096, 256
# Real kernels reach about this much of NVIDIA's 3.35 TB/s and 989 TFLOP/s.
_ROOFLINE = Roofline(2.9e12, 650e12)
_LAUNCHES_S_A_LAYER = 0.0006 / 32
_MOVE_BACK_S = 0.0001  # about 30 small launches, in a step that follows drafts in flight
_SPIN_S = 0.0005

# A row for each text, which is known by its first token: the row's index.
Texts = NDArray[np.int64]


class SimulatedGpu(Device):
    name, num_processors = "simulated H100", 132

    def __init__(self) -> None:
        self.busy_s = 0.0
        self.spun_s = 0.0  # the processor time that the host has spent on waiting
        self._busy_until = 0.0

    def queue(self, seconds: float) -> None:
        self._busy_until = self.mark() + seconds
        self.busy_s += seconds

    def mark(self) -> float:
        return max(time.perf_counter(), self._busy_until)

    def wait_s(self, start: float, end: float) -> float:
        """As CUDA's wait does, it lets other threads run, and returns on time."""
        began_s = time.thread_time()
        time.sleep(max(0.0, end - _SPIN_S - time.perf_counter()))
        while time.perf_counter() < end:
            pass
        self.spun_s += time.thread_time() - began_s
        return end - start

    def capture(self, work: Work) -> Work:
        return lambda: None


class _Backend(CudaBackend):
    def __init__(self, gpu: SimulatedGpu, texts: Texts, guesses: Texts | None) -> None:
        super().__init__(gpu, torch.bfloat16, {})
        self.torch_device = torch.device("meta")  # the weights take no memory
        self._gpu, self._texts, self._guesses = gpu, texts, guesses

    def caches(self, shape: CacheShape) -> list[KvCache]:
        return [torch.empty(0)] * shape.num_layers

    def cache_room(self, trials: Any, state: State, max_tokens: int) -> int:
        return 54 * 10**9

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        assert isinstance(state, DeviceState)
        is_target, gpu = shape.hidden_size == TARGET.hidden_size, self._gpu
        script = torch.from_numpy(self._texts if is_target else self._guesses)

        def sample(out: Tensor, logits: Tensor, step: Step, masks: Tensor | None) -> None:
            firsts = state.device_tokens[step.logit_rows[: len(out)], 0]
            out[:, 0] = script[firsts, step.logit_lengths[: len(out)]]
            if not is_target:  # its confidence is always the same, and so tells nothing
                out.view(torch.float32)[:, 1] = math.log(0.6)

        def launch(batch: ForwardBatch) -> Sampler:
            sampler = run(batch)
            gpu.queue(_pass_s(TARGET if is_target else DRAFT, batch))
            return sampler

        decode, prefill = (TritonAttention(shape, self.dtype, gpu, one) for one in (False, True))
        kernels = Kernels(decode_attention=decode, prompt_attention=prefill, sample=sample)
        run = DevicePass(
            gpu,
            kernels,
            lambda ops: torch.zeros(len(ops.inputs()[2]), 1),
            state,
            max_tokens,
            is_recurrent=False,
        )
        run.capture()
        return launch


def _pass_s(spec: ModelSpec, batch: ForwardBatch) -> float:
    starts, counts = batch.starts, batch.counts
    weights = spec.num_layer_products * batch.num_tokens + spec.head.num_weights * batch.num_logits
    weight_bytes = (spec.num_layer_products + spec.head.num_weights) * spec.bytes_per_float
    cache_bytes = (starts + counts).sum() * spec.cache_bytes_per_token
    products = (counts * (starts + counts / 2)).sum() * spec.num_attention_products
    bytes_per_s, flops_per_s = _ROOFLINE
    matmuls_s = max(weight_bytes / bytes_per_s, 2 * weights / flops_per_s)
    attention_s = max(cache_bytes / bytes_per_s, 2 * products / flops_per_s)
    launches_s = _LAUNCHES_S_A_LAYER * len(spec.layers)
    moving_s = 0.0 if batch.num_rejected is None else _MOVE_BACK_S
    return float(launches_s + moving_s + matmuls_s + attention_s)


def simulated_engine(
    texts: Texts, max_drafts: int, guesses: Texts | None = None
) -> tuple[Engine, SimulatedGpu]:
    """With the settings' defaults for a GPU. `guesses` are those of a draft model, if any."""
    config = EngineConfig(
        checkpoint=RandomCheckpoint(TARGET),
        draft_checkpoint=None if guesses is None else RandomCheckpoint(DRAFT),
        max_context=MAX_CONTEXT,
        page_size=GPU_PAGE_SIZE,
        num_pages=None,
        num_rows=_NUM_ROWS,
        max_step_tokens=GPU_STEP_TOKENS,
        max_drafts=max_drafts,
    )
    return Engine(config, _Backend(gpu := SimulatedGpu(), texts, guesses)), gpu
