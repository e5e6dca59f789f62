"""Reads tiles of quantized weights in Triton, as `codes.py` lays them out."""

import triton
import triton.language as tl

from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.weight_types import TILE_INPUTS

TILE = tl.constexpr(TILE_INPUTS)


def coding_of(codes: Codes) -> tuple[str, int, int]:
    """The arguments CODE, GROUP and NUM_FACTORS. A GROUP of 0 is a whole output."""
    return codes.code, codes.group * (codes.group <= TILE_INPUTS), codes.factors.shape[-1]


@triton.jit
def tile_product(
    data: tl.tensor,
    factors: tl.tensor,
    group_stride: tl.tensor,
    outputs: tl.tensor,
    tile: tl.tensor,
    columns: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_FACTORS: tl.constexpr,
) -> tl.tensor:
    """Of a column of `outputs` with one tile of inputs."""
    if NUM_FACTORS == 1 and (
        GROUP == 0 or GROUP == TILE
    ):  # the one scale is applied to the product
        scale = tl.load(factors + (tile * group_stride if GROUP else 0) + outputs)
        levels = _levels(data, outputs, tile, NUM_INPUTS, CODE)
        product = scale * tl.dot(levels.to(columns.dtype), columns, input_precision="ieee")
    else:
        weights = tile_weights(
            data, factors, group_stride, outputs, tile, NUM_INPUTS, CODE, GROUP, NUM_FACTORS
        )
        product = tl.dot(weights.to(columns.dtype), columns, input_precision="ieee")
    return product


@triton.jit
def tile_weights(
    data: tl.tensor,
    factors: tl.tensor,
    group_stride: tl.tensor,
    outputs: tl.tensor,
    tile: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_FACTORS: tl.constexpr,
) -> tl.tensor:
    """In fp32."""
    SIZE: tl.constexpr = GROUP if GROUP else TILE
    groups = (tile * (TILE // SIZE) if GROUP else 0) + tl.arange(0, TILE // SIZE)[None, :]
    own = factors + groups * group_stride + outputs * NUM_FACTORS
    levels = _levels(data, outputs, tile, NUM_INPUTS, CODE).to(tl.float32)
    weights = tl.reshape(levels, (outputs.shape[0], TILE // SIZE, SIZE))
    weights *= tl.load(own).to(tl.float32)[:, :, None]
    if NUM_FACTORS == 2:
        weights += tl.load(own + 1).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (outputs.shape[0], TILE))


@triton.jit
def _levels(
    data: tl.tensor,
    outputs: tl.tensor,
    tile: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """A small float's bits are moved into a half's fields, which every GPU can convert."""
    if CODE == "int4" or CODE == "fp4":
        first = ((outputs // 8 * tl.cdiv(NUM_INPUTS, TILE) + tile) * 8 + outputs % 8) * 16
        words = tl.load(data + first + tl.arange(0, 16)[None, :])
        nibbles = (words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        ordered = tl.permute(tl.reshape(nibbles, (outputs.shape[0], 4, 4, 2, 4)), (0, 2, 4, 1, 3))
        codes = tl.reshape(ordered, (outputs.shape[0], TILE))
    else:
        inputs = tile * TILE + tl.arange(0, TILE)[None, :]
        codes = tl.load(data + outputs * NUM_INPUTS + inputs, inputs < NUM_INPUTS, other=0)
    if CODE == "int4":
        levels = codes - 8
    elif CODE == "fp4":
        levels = _as_half((codes & 8) << 12 | (codes & 7) << 9) * 16384.0
    elif CODE == "fp8":
        wide = codes.to(tl.int32)
        levels = _as_half((wide & 128) << 8 | (wide & 127) << 7) * 256.0
    else:
        levels = codes
    return levels


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)
