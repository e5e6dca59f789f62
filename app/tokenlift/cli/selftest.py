"""`tokenlift selftest`. Of other packages, it needs torch, Triton and numpy alone."""

from dataclasses import replace

import torch

from tokenlift.engine.blueprint import Blueprint, Source
from tokenlift.engine.engine import Engine
from tokenlift.engine.gpu import open_device, open_gpu
from tokenlift.engine.policy import Policy
from tokenlift.engine.stopwatch import RandomWeights, Roofline, time_steps
from tokenlift.errors import SetupError
from tokenlift.logs import log_to_terminal
from tokenlift.models.shapes import SHAPES
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS

_BATCH_SIZES, _LENGTH, _NUM_STEPS = (1, 64, 128), 2000, 64


def selftest(shape: str, dtype: str | None, quantization: str, kernels: str) -> None:
    log_to_terminal()
    device, spec = open_device(), SHAPES[shape]
    spec = replace(spec, weight_dtype=dtype or spec.weight_dtype, quantization=quantization)
    kind = spec.weight_dtype + " with int8 weights" * spec.is_int8
    print(f"{shape} in {kind} on {device.name}, torch {torch.__version__}", flush=True)
    sizes, length, num_steps = (
        ((1, 3), 20, 4) if shape == "tiny" else (_BATCH_SIZES, _LENGTH, _NUM_STEPS)
    )
    plan = Blueprint(
        Source(spec, lambda: RandomWeights(spec, device)),
        Policy(max(sizes), is_static=True),
        max_context=length + num_steps,
        max_step_tokens=min(GPU_STEP_TOKENS, length + num_steps),
        page_size=GPU_PAGE_SIZE,
        num_pages=None,
        ttft_s=1.0,
        tpot_s=1.0,
        prefix_cache=False,
    )
    backend = open_gpu(plan, kernels, is_strict=False, device=device)
    roofline = Roofline.measure(device, spec)
    print(f"A copy moves {roofline.bytes_per_s / 1e9:,.0f} GB/s, and a matmul does "
          f"{roofline.flops_per_s / 1e12:,.0f} TFLOP/s.")  # fmt: skip
    engine = Engine(plan, backend)

    print(f"At {length:,} tokens of context, sampling with top_p 0.95:")
    print("batch   step, ms   roofline, ms   tokens/s   prompt tokens/s", flush=True)
    request_tokens = -(-plan.max_context // GPU_PAGE_SIZE) * GPU_PAGE_SIZE
    for size in sizes:
        if size * request_tokens > engine.load().num_cache_tokens:
            print(f"{size:5}   skipped: its cache doesn't fit")
            continue
        prompt_rate, step_s = time_steps(engine, spec.vocab_size, size, length, num_steps)
        limit_s = roofline.step_s(spec, size, length)
        print(f"{size:5}{1e3 * step_s:11.2f}{1e3 * limit_s:15.2f}{size / step_s:11,.0f}"
              f"{prompt_rate:18,.0f}", flush=True)  # fmt: skip
    if backend.fallbacks:
        raise SetupError(f"These failed the check: {', '.join(backend.fallbacks)}.")
    print("Every kernel passed the check.")
