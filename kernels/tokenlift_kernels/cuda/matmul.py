"""Linear layers: a Triton matmul for steps that wait for memory, and cuBLAS for larger ones."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.cuda.code_tiles import TILE, coding_of, tile_product, tile_weights
from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.dependent_launch import follow_previous, starts_early
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.fused import activate, activation
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.weight_types import TILE_INPUTS

# Past this many rows cuBLAS is faster, even where weights must first be widened in memory.
MOST_TRITON_ROWS = 64
_WIDENED_WEIGHTS = 1 << 27  # at once, which bounds that memory
_MOST_SPLITS, _LEAST_SPLIT_INPUTS = 8, 512
_OUTPUTS, _SUMMED_AT_ONCE = tl.constexpr(64), tl.constexpr(512)


class Tile(NamedTuple):
    """A program takes all rows and so many outputs, over one split of the inputs."""

    num_rows: int  # with padding
    num_outputs: int  # a gated matrix's gates and values both count
    num_inputs: int  # at once
    num_splits: int
    num_warps: int
    num_stages: int


class TritonLinear:
    def __init__(self, device: Device) -> None:
        self._num_processors = device.num_processors
        self._is_hopper = device.generation == 9  # the only kind that its dense tiles are tuned on

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        if tile := self.tile(x, matrix):
            return _in_tiles(x.contiguous(), matrix, tile)
        if isinstance(matrix.weights, Tensor):
            out = functional.linear(x, matrix.weights, matrix.bias)
        else:
            out = _widen_and_multiply(x, matrix.weights, matrix.bias)
        return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out

    def tile(self, x: Tensor, matrix: Matrix) -> Tile | None:
        """None for cuBLAS. The inputs are split where the outputs alone would leave SMs idle."""
        if not 0 < len(x) <= MOST_TRITON_ROWS or x.dtype == torch.float32:
            return None
        (num_outputs, num_inputs), num_rows = matrix.weights.shape, 16 if len(x) <= 16 else 64

        def tiles_per_sm(width: int) -> float:
            return math.ceil(num_outputs / width) / self._num_processors

        def num_splits(width: int, programs_per_sm: int) -> int:
            most = min(_MOST_SPLITS, num_inputs // _LEAST_SPLIT_INPUTS)
            return max(1, min(most, int(programs_per_sm / tiles_per_sm(width))))

        if isinstance(matrix.weights, Codes):
            if num_rows == 16:  # many small programs hide the time of widening
                return Tile(16, 32, TILE_INPUTS, num_splits(32, 8), 2, 4)
            return Tile(64, 64, TILE_INPUTS, num_splits(64, 2), 4, 4)
        if not self._is_hopper:
            return None
        # The fewer programs an SM gets, the more weights each must keep in flight.
        if tiles_per_sm(64) <= 1:
            return Tile(num_rows, 64, 128, num_splits(64, 1), 4, 6)
        if tiles_per_sm(64) >= 3:
            return Tile(num_rows, 64, 64, 1, 4, 5 if num_rows == 16 else 3)
        return Tile(16, 32, 256, 1, 4, 3) if num_rows == 16 else None


def _in_tiles(x: Tensor, matrix: Matrix, tile: Tile) -> Tensor:
    weights, kind = matrix.weights, (matrix.gated, matrix.gelu)
    (num_rows, num_inputs), num_outputs = x.shape, weights.shape[0] // (1 + matrix.gated)
    out, parts = x.new_empty(num_rows, num_outputs), None
    if tile.num_splits > 1:
        parts = x.new_empty(tile.num_splits, num_rows, weights.shape[0], dtype=torch.float32)
    data, factors, coding = weights, None, ("dense", 0, 0)
    if isinstance(weights, Codes):
        data, factors, coding = weights.data, weights.factors, coding_of(weights)
    group_stride = 0 if factors is None else factors.stride(0)
    _multiply[triton.cdiv(weights.shape[0], tile.num_outputs), tile.num_splits](
        out, parts, x, data, factors, group_stride, matrix.bias, num_rows, num_outputs, num_inputs,
        *coding, *kind, tile.num_rows, tile.num_outputs, tile.num_inputs,
        num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=255,
        launch_pdl=starts_early(),
    )  # fmt: skip
    if parts is not None:
        _sum_parts[num_rows, triton.cdiv(num_outputs, _SUMMED_AT_ONCE.value)](
            out, parts, matrix.bias, num_outputs, tile.num_splits, *kind,
            launch_pdl=starts_early(),
        )  # fmt: skip
    return out


def _widen_and_multiply(x: Tensor, codes: Codes, bias: Tensor | None) -> Tensor:
    (num_outputs, num_inputs), parts = codes.shape, []
    count = max(1, _WIDENED_WEIGHTS // num_inputs)
    for first in range(0, num_outputs, count):
        wide = x.new_empty(min(count, num_outputs - first), num_inputs)
        _widen[triton.cdiv(num_inputs, TILE_INPUTS), triton.cdiv(len(wide), _OUTPUTS.value)](
            wide, codes.data, codes.factors, codes.factors.stride(0), first, len(wide), num_inputs,
            *coding_of(codes),
        )  # fmt: skip
        parts.append(
            functional.linear(x, wide, None if bias is None else bias[first : first + count])
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    out: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    data: tl.tensor,
    factors: tl.tensor,
    group_stride: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_FACTORS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Computes `weights @ x.T`: Hopper's tensor cores take only the left side from registers."""
    follow_previous()
    rows = tl.arange(0, ROWS)[None, :]
    # The first half of a gated tile is gates, and the second their values. Past the last output, a
    # tile reads that one again and stores nothing.
    SIZE: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    first, lanes = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, OUTPUTS)[:, None]
    own = tl.minimum(first + lanes % SIZE, num_outputs - 1) + lanes // SIZE * num_outputs
    split, num_tiles = tl.program_id(1), tl.cdiv(NUM_INPUTS, INPUTS)
    begin = split * num_tiles // tl.num_programs(1)
    end = (split + 1) * num_tiles // tl.num_programs(1)

    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for tile in range(begin, end):
        inputs = tile * INPUTS + tl.arange(0, INPUTS)
        is_input = inputs < NUM_INPUTS
        is_there = (rows < num_rows) & is_input[:, None]
        columns = tl.load(x + rows * NUM_INPUTS + inputs[:, None], is_there, other=0.0)
        if factors is None:
            block = tl.load(data + own * NUM_INPUTS + inputs[None, :], is_input[None, :], other=0.0)
            sums = tl.dot(block, columns, sums)
        else:
            sums += tile_product(
                data, factors, group_stride, own, tile, columns,
                NUM_INPUTS, CODE, GROUP, NUM_FACTORS,
            )  # fmt: skip

    outputs, values = first + tl.arange(0, SIZE)[:, None], sums
    if GATED:
        sums, values = tl.split(tl.permute(tl.reshape(sums, (2, SIZE, ROWS)), (1, 2, 0)))
    is_real = (rows < num_rows) & (outputs < num_outputs)
    if parts is None:
        finished = _finish(sums, values, bias, tl.minimum(outputs, num_outputs - 1), GATED, GELU)
        tl.store(out + rows * num_outputs + outputs, finished.to(out.dtype.element_ty), is_real)
    else:
        part = parts + (split * num_rows + rows) * (2 if GATED else 1) * num_outputs + outputs
        tl.store(part, sums, is_real)
        if GATED:
            tl.store(part + num_outputs, values, is_real)


@triton.jit
def _finish(
    sums: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)
    if GATED or GELU:
        sums = activation(sums, GELU)
    return sums * values if GATED else sums


@triton.jit(do_not_specialize=["num_splits"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    num_outputs: tl.tensor,
    num_splits: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    follow_previous()
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    outputs = tl.program_id(1) * _SUMMED_AT_ONCE + tl.arange(0, _SUMMED_AT_ONCE)
    is_there = outputs < num_outputs
    sums, values = tl.zeros([_SUMMED_AT_ONCE], tl.float32), tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    for split in range(num_splits):
        part = parts + (split * num_rows + row) * (2 if GATED else 1) * num_outputs + outputs
        sums += tl.load(part, is_there, other=0.0)
        if GATED:
            values += tl.load(part + num_outputs, is_there, other=0.0)
    finished = _finish(sums, values, bias, tl.minimum(outputs, num_outputs - 1), GATED, GELU)
    tl.store(out + row * num_outputs + outputs, finished.to(out.dtype.element_ty), is_there)


@triton.jit(do_not_specialize=["first", "num_outputs"])
def _widen(
    out: tl.tensor,
    data: tl.tensor,
    factors: tl.tensor,
    group_stride: tl.tensor,
    first: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_FACTORS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    outputs = tl.program_id(1).to(tl.int64) * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    own = first + tl.minimum(outputs, num_outputs - 1)
    inputs = tile * TILE + tl.arange(0, TILE)[None, :]
    wide = tile_weights(
        data, factors, group_stride, own, tile, NUM_INPUTS, CODE, GROUP, NUM_FACTORS
    )
    is_there = (outputs < num_outputs) & (inputs < NUM_INPUTS)
    tl.store(out + outputs * NUM_INPUTS + inputs, wide.to(out.dtype.element_ty), is_there)
