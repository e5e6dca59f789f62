"""Unpacks ggml's quantized blocks into codes and planes, with no rounding."""

from collections.abc import Callable

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tokenlift.models.checkpoint.bits import bit_fields
from tokenlift_kernels.weights import Plane, Quantized, Weights

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def unpack(kind: Type, rows: Tensor, wide_dtype: torch.dtype) -> Weights:
    """From [outputs, bytes]. A type that has no kernel comes widened."""
    if kind in _FLOATS:
        return rows.view(_FLOATS[kind])
    if kind not in _UNPACKERS:
        return torch.from_numpy(gguf.dequantize(rows.numpy(), kind)).to(wide_dtype)
    return _UNPACKERS[kind](rows.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))


# Each function below takes [outputs, blocks, bytes of a block].


def _plane(data: Tensor, dtype: torch.dtype, group: int) -> Plane:
    return Plane(data.clone(memory_format=torch.contiguous_format).view(dtype).flatten(1), group)


def _small(blocks: Tensor, has_minimum: bool, has_fifth_bit: bool) -> Quantized:
    """32 weights: a scale, perhaps a minimum, perhaps their fifth bits, and their nibbles."""
    codes = bit_fields(blocks[:, :, -16:], 4, run=16)
    if has_fifth_bit:
        codes |= bit_fields(blocks[:, :, -20:-16], 1) << 4
    scales, added = (_plane(blocks[:, :, i : i + 2], torch.float16, 32) for i in (0, 2))
    return Quantized(
        "int5" if has_fifth_bit else "int4",
        codes.flatten(1),
        0 if has_minimum else 16 if has_fifth_bit else 8,
        scales,
        minimums=Plane(-added.values, 32) if has_minimum else None,
    )


def _q8_0(blocks: Tensor) -> Quantized:
    scales = _plane(blocks[:, :, :2], torch.float16, 32)
    return Quantized("int8", (blocks[:, :, 2:] ^ 128).flatten(1), 128, scales)


def _mxfp4(blocks: Tensor) -> Quantized:
    scales = _plane(blocks[:, :, :1], torch.float8_e8m0fnu, 32)
    return Quantized("fp4", bit_fields(blocks[:, :, 1:], 4, run=16).flatten(1), 0, scales)


def _q4_or_q5_k(blocks: Tensor, has_fifth_bit: bool) -> Quantized:
    """256 weights: a scale, a minimum, 6-bit steps of both for every 32, and the codes."""
    codes = bit_fields(blocks[:, :, -128:], 4, run=32)
    if has_fifth_bit:
        codes |= bit_fields(blocks[:, :, 16:48], 1, run=32) << 4
    # The first four steps of each kind have a byte. The others are nibbles, whose two high bits
    # lie at the top of those bytes.
    of_scales, of_minimums, nibbles = blocks[:, :, 4:16].split(4, dim=2)
    steps, minimum_steps = (
        _plane(torch.cat([first & 63, low | first >> 6 << 4], dim=2), torch.int8, 32)
        for first, low in [(of_scales, nibbles & 15), (of_minimums, nibbles >> 4)]
    )
    scales, minimums = (_plane(blocks[:, :, i : i + 2], torch.float16, 256) for i in (0, 2))
    planes = scales, steps, minimums, minimum_steps
    return Quantized("int5" if has_fifth_bit else "int4", codes.flatten(1), 0, *planes)


def _q6_k(blocks: Tensor) -> Quantized:
    """256 weights: their nibbles, their high bits, a step for every 16, and a scale."""
    nibbles, high, steps, scales = blocks.split([128, 64, 16, 2], dim=2)
    codes = bit_fields(nibbles, 4, run=64) | bit_fields(high, 2, run=32) << 4
    planes = _plane(scales, torch.float16, 256), _plane(steps, torch.int8, 16)
    return Quantized("int6", codes.flatten(1), 32, *planes)


_UNPACKERS: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.Q4_0: lambda blocks: _small(blocks, has_minimum=False, has_fifth_bit=False),
    Type.Q4_1: lambda blocks: _small(blocks, has_minimum=True, has_fifth_bit=False),
    Type.Q5_0: lambda blocks: _small(blocks, has_minimum=False, has_fifth_bit=True),
    Type.Q5_1: lambda blocks: _small(blocks, has_minimum=True, has_fifth_bit=True),
    Type.Q8_0: _q8_0,
    Type.Q4_K: lambda blocks: _q4_or_q5_k(blocks, has_fifth_bit=False),
    Type.Q5_K: lambda blocks: _q4_or_q5_k(blocks, has_fifth_bit=True),
    Type.Q6_K: _q6_k,
    Type.MXFP4: _mxfp4,
}
