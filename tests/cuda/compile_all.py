"""Compiles each launch that the back end can make, for GPUs that aren't here.

    python tests/cuda/compile_all.py 80 90

Prints a line of JSON for each. Run it without TRITON_INTERPRET.
"""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tokenlift_kernels.cuda import experts, fused, recurrent, sampling
from tokenlift_kernels.cuda.attention import TritonAttention
from tokenlift_kernels.cuda.codes import lay_out
from tokenlift_kernels.cuda.dependent_launch import starts_early
from tokenlift_kernels.cuda.matmul import TritonLinear
from tokenlift_kernels.cuda.matrix import Experts, Matrix, Stack
from tokenlift_kernels.experts import Router
from tokenlift_kernels.int8_cache import new_cache
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.recurrent import Recurrent, StateCache
from tokenlift_kernels.row_ops import NormParts
from tokenlift_kernels.shapes import Clamp, ExpertsShape, RecurrentShape, Routing
from tokenlift_kernels.weight_types import FP8, INT4, INT8, MXFP4, WeightType
from tokenlift_kernels.weights import Plane, Quantized

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Heads are padded to a power of two. A size below each of those has masks, and so its own code.
HEAD_SIZES = [64, 96, 128, 192, 256, 512]
HIDDEN_SIZES = [576, 2048, 4096, 8192, 16384]
VOCAB_SIZES = [128_256, 50_257]
TYPES = [
    INT8,
    INT4,
    FP8,
    WeightType("Q5_K", "int5", 32, True, 0),
    WeightType("Q6_K", "int6", 16, False, 0),
]


def meta(*size, dtype=torch.int64):
    return torch.empty(size, dtype=dtype, device="meta")


def codes(kind, outputs, inputs, dtype):
    plane = Plane(meta(outputs, -(-inputs // kind.group), dtype=torch.float32), kind.group)
    minimums = plane if kind.has_offsets else None
    weights = Quantized(
        kind.code, meta(outputs, inputs, dtype=torch.uint8), 0, plane, None, minimums
    )
    return lay_out(weights, dtype)


def launch_everything(dtype, device):
    floats, words = torch.float32, meta(8, 999, dtype=torch.int32)
    state = SimpleNamespace(device_tokens=words, device_rules=words)
    tables = {
        "page_table": words,
        "positions": meta(8),
        "logit_rows": meta(8),
        "logit_lengths": meta(8),
    }
    step = SimpleNamespace(state=state, attention_tables=[meta(8, 6), meta(8, 4)] * 2, **tables)
    for size in HEAD_SIZES:
        heads, cache = meta(8, 48, size, dtype=dtype), meta(2, 9, 64, 8, size, dtype=dtype)
        fused.rotate_and_store(heads, meta(99, size, dtype=floats), meta(8), meta(8), cache)
        attention = TritonAttention(Shape(0, 0, 0, 32, 8, size), dtype, device, is_wide=True)
        attention.prepare(step)(heads[:, :32], cache)
        if dtype == torch.bfloat16 and size in (96, 128, 256):  # Phi, Mistral, Gemma
            attention.prepare(step)(heads[:, :32], cache, 512)
            attention.prepare(step)(heads[:, :32], cache, 512, 50.0 * (size == 256))
        if dtype == torch.bfloat16 and size in (64, 128, 256):
            small = new_cache(cache.shape, torch.int8, "meta")
            fused.rotate_and_store(heads, meta(99, size, dtype=floats), meta(8), meta(8), small)
            shape = Shape(0, 0, 0, 32, 8, size, has_int8_cache=True)
            TritonAttention(shape, dtype, device, is_wide=True).prepare(step)(heads[:, :32], small)
        if dtype == torch.bfloat16 and size == 64:  # gpt-oss
            attention.prepare(step)(heads[:, :32], cache, 128, 0.0, meta(32, dtype=floats))
        fused.norm_parts(NormParts(meta(40, size, dtype=floats), 1e-5), heads.flatten(1), None)
    for size in HIDDEN_SIZES:
        delta = meta(8, size, dtype=dtype)
        fused.add_and_norm(delta.float(), delta, weight := meta(size, dtype=floats), 1e-5)
        fused.add_and_norm(delta.float(), delta, weight, 1e-5, weight)
        fused.norm_parts(NormParts(weight[None], 1e-5), delta, None)
    for size in (14_336, 1000):
        for gated, gelu in [(True, False), (True, True), (False, True)]:
            fused.activate(meta(8, 2 * size, dtype=dtype), gated, gelu)
    for outputs, inputs, gated, has_bias in [
        (4096, 14_336, False, False),
        (28_672, 4096, True, False),
        (3072, 1024, True, False),
        (50_257, 768, False, False),
        (960, 576, False, True),
    ]:
        bias = meta(outputs, dtype=dtype) if has_bias else None
        # The other types differ only in how a tile is read, so the two largest matrices will do.
        for kind in [None, *TYPES] if dtype == torch.bfloat16 and inputs >= 4096 else [INT8]:
            dense = meta(outputs, inputs, dtype=dtype)
            weights = codes(kind, outputs, inputs, dtype) if kind else dense
            matrix = Matrix(weights, gated, False, bias, dtype)
            for rows in (8, 40, 500):
                TritonLinear(device)(meta(rows, inputs, dtype=dtype), matrix)
    for size in VOCAB_SIZES:
        sampling.sample(words, meta(8, size, dtype=dtype), step, words)


def launch_experts(dtype):
    """Qwen3-Next's, gpt-oss's, and a GLM's with groups."""
    for hidden, shape in [
        (2048, ExpertsShape(Routing(512, 10), 512)),
        (2880, ExpertsShape(Routing(32, 4), 2880, clamp=Clamp(7.0, 1.702), has_bias=True)),
        (5120, ExpertsShape(Routing(160, 8, True, True, 8, 4), 1536, gelu=True)),
    ][: 3 if dtype == torch.bfloat16 else 1]:
        count = shape.routing.num_experts
        router = Router(meta(count, hidden, dtype=torch.float32), *[meta(count).float()] * 3)
        for kind in (None, INT8, *[MXFP4 if shape.clamp else INT4] * (dtype == torch.bfloat16)):
            up, down = (
                Stack(
                    codes(kind, outputs, inputs, dtype)
                    if kind
                    else meta(outputs, inputs, dtype=dtype),
                    meta(outputs, dtype=dtype) if shape.has_bias else None,
                ).changed(lambda like, count=count: like.new_empty(count, *like.shape))
                for outputs, inputs in [(2 * shape.size, hidden), (hidden, shape.size)]
            )
            for x in (meta(rows, hidden, dtype=dtype) for rows in (8, 2048)):
                experts.run_experts(experts.triton_matmul, x, x, Experts(shape, router, up, down))


def launch_recurrent(dtype):
    """Qwen3.5-27B's."""
    shape = RecurrentShape(16, 48, 128, 128, 4)
    layer = Recurrent(shape, *[meta(9, dtype=torch.float32)] * 4, 1e-6)
    tables = {
        "rows": meta(8),
        "slots": meta(8),
        "positions": meta(8),
        "short_chunks": meta(8, 3),
        "long_chunks": meta(8, 3),
    }
    step = SimpleNamespace(page_table=meta(8, 999, dtype=torch.int32), **tables)
    cache = StateCache.zeros(shape, 9, 64, dtype, "meta")
    recurrent.recurrent(meta(8, sum(shape.parts), dtype=dtype), layer, cache, step)


def launch_xformers(device):
    """Its kernels have a variant for each size of step. These are Llama 3 8B's extremes."""
    from tokenlift_kernels.cuda.splitk import XformersAttention

    torch.cuda.get_device_capability = lambda _=None: (device.generation, 0)
    attention = XformersAttention(Shape(0, 0, 0, 32, 8, 128), device)
    for count in (1, 512):
        tables = {"rows": meta(count), "positions": meta(count)}
        step = SimpleNamespace(page_table=meta(8, 2048, dtype=torch.int32), **tables)
        sizes = (count, 48, 128), (2, 9, 64, 8, 128)
        heads, cache = (meta(*size, dtype=torch.bfloat16) for size in sizes)
        attention.prepare(step)(heads[:, :32], cache)


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        text = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}
    return {
        "threads": 32 * kernel.metadata.num_warps,
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "shared": kernel.metadata.shared,
    }


def main(architectures):
    run, seen = JITFunction.run, set()

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **{**options, "warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            what = [
                *(str(a.dtype) for a in args[:1]),
                *(a for a in args[-4:] if isinstance(a, int)),
            ]
            line = {"sm": kernel.metadata.target.arch, "kernel": kernel.name, "for": what}
            print(json.dumps(line | usage(kernel)), flush=True)

    JITFunction.run = compile_only
    for architecture in architectures:
        driver = SimpleNamespace(
            get_current_target=lambda sm=architecture: GPUTarget("cuda", sm, 32),
            get_current_device=lambda sm=architecture: sm,
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        starts_early.cache_clear()
        device = SimpleNamespace(num_processors=132, generation=architecture // 10)
        for dtype in DTYPES:
            launch_everything(dtype, device)
            launch_experts(dtype)
            launch_recurrent(dtype)
        if importlib.util.find_spec("xformers"):
            launch_xformers(device)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
