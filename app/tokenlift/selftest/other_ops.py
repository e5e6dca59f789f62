"""Checks and times the ops that a dense Llama lacks, in the shapes of models that have them."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenlift.engine.roofline import best_s
from tokenlift.models.model import shape_of
from tokenlift.models.shapes import SHAPES
from tokenlift.selftest.report import Row
from tokenlift_kernels.cuda.check import fault_of
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import candidates
from tokenlift_kernels.cuda.layer_trials import LayerTrials
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.shapes import ExpertsShape, RecurrentShape, Routing
from tokenlift_kernels.weight_types import FP8, INT4, MXFP4, WeightType


def _built_in(name: str) -> Shape:
    """Without its row ops, which have nothing to do with experts or recurrent layers."""
    return shape_of(SHAPES[name], vocab_size=0)._replace(row_ops=())


_LLAMA, _GPT_OSS = _built_in("llama-3-8b"), _built_in("gpt-oss-20b")
_GLM = ExpertsShape(Routing(128, 8, is_logistic=True), 1408)
_SHAPES = {
    "Qwen3-30B-A3B": _built_in("qwen3-30b-a3b"),
    "gpt-oss-20b": _GPT_OSS,
    "GLM-4.5-Air": Shape(4096, 0, 0, 96, 8, 128, experts=_GLM),
    "Qwen3.5-9B": _built_in("qwen3.5-9b"),
    "Gemma 4 E2B": Shape(
        1536, 0, 0, 8, 1, 256, has_window=True, has_shared_kv=True, other_heads=((1, 512),),
        row_ops=("scale",),
    ),
    "gpt-oss-20b in MXFP4": _GPT_OSS._replace(expert_types=(MXFP4,), has_sinks=False),
    "Llama 3 8B in int4": _LLAMA._replace(weight_types=(INT4,)),
    "Llama 3 8B in FP8": _LLAMA._replace(weight_types=(FP8,)),
    "Llama 3 8B with an int8 cache": _LLAMA._replace(has_int8_cache=True),
}  # fmt: skip
# Requests, and the tokens of each.
_LOADS = {"1_row_ms": (1, 1), "64_rows_ms": (64, 1), "prompt_ms": (1, 2048)}


def other_ops(
    device: Device, dtype: torch.dtype, preference: str, kind: WeightType | None, is_tiny: bool
) -> Iterator[Row]:
    """Every candidate is checked. Those for experts and recurrent layers are timed in a graph."""
    for model, shape in _SHAPES.items():
        shape = _shrunk(shape) if is_tiny else shape
        shape = (
            shape._replace(expert_types=(kind,)) if kind and not any(shape.expert_types) else shape
        )
        for op in _ops_of(shape):
            makers = candidates(op, preference, shape, dtype, device.generation)
            for source, make in makers.items():
                row: Row = {"model": model, "op": op, "source": source}
                try:
                    Trials(device, dtype, shape).run(op, kernel := make(device))
                    if op in ("experts", "recurrent") and source != "torch":
                        row |= _times(device, dtype, shape, op, kernel, is_tiny)
                except (
                    Exception
                ) as error:  # a compiler, a driver and an import each raise their own
                    row["fault"] = fault_of(error)
                yield row


def _ops_of(shape: Shape) -> list[str]:
    has_own_attention = shape.has_sinks or shape.other_heads or shape.has_int8_cache
    is_used = {
        "experts": shape.experts,
        "recurrent": shape.recurrent,
        "linear": shape.weight_types,
        "rotate_and_store": shape.has_shared_kv or shape.has_int8_cache,
        "decode_attention": has_own_attention,
        "prompt_attention": has_own_attention,
    }
    return [*(op for op, used in is_used.items() if used), *shape.row_ops]


def _times(
    device: Device, dtype: torch.dtype, shape: Shape, op: str, kernel: Any, is_tiny: bool
) -> Row:
    trials, row = LayerTrials(device, dtype, shape), Row()
    for name, load in {"1_row_ms": (1, 1)}.items() if is_tiny else _LOADS.items():
        work = (trials.experts_work if op == "experts" else trials.recurrent_work)(kernel, *load)
        row[name] = 1000 * best_s(device, device.capture(work))
    return row


def _shrunk(shape: Shape) -> Shape:
    """With the same options, for Triton's interpreter."""
    experts = shape.experts
    if experts:
        routing = experts.routing._replace(num_experts=3, num_chosen=2)
        experts = experts._replace(routing=routing, size=16)
    return shape._replace(
        hidden_size=32,
        mlp_size=32,
        num_heads=2,
        num_kv_heads=1,
        head_size=16,
        other_heads=((1, 32),) * len(shape.other_heads),
        experts=experts,
        recurrent=shape.recurrent and RecurrentShape(1, 1, 16, 16, 4),
    )
