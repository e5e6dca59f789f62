"""Linear layers: cuBLAS, or a Triton matmul that widens quantized weights in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.cuda.code_tiles import TILE, coding_of, tile_product, tile_weights
from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.fused import activate, activation
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.weight_types import TILE_INPUTS

# Our kernel widens the weights once for each tile of rows. Past this many rows, it should be
# faster to widen them once, in memory, for cuBLAS.
MOST_TRITON_ROWS = 256
_WIDENED_WEIGHTS = 1 << 27  # at once, which bounds that memory
_MOST_SPLITS, _LEAST_SPLIT_TILES = 8, 4
_OUTPUTS, _SUMMED_AT_ONCE = tl.constexpr(64), tl.constexpr(512)


class Grid(NamedTuple):
    """A program takes a tile of rows and outputs, and one split of the inputs."""

    num_row_tiles: int
    num_output_tiles: int
    num_splits: int


class TritonLinear:
    def __init__(self, device: Device) -> None:
        self._num_programs = 2 * device.num_processors  # that keep the memory busy

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(codes := matrix.weights, Tensor):
            out = functional.linear(x, codes, matrix.bias)
        elif len(x) > MOST_TRITON_ROWS or x.dtype == torch.float32:
            out = _widen_and_multiply(x, codes, matrix.bias)
        else:
            # Only int8 with one scale for a tile leaves registers for gates beside their values.
            if codes.code == "int8" and codes.group >= TILE_INPUTS and codes.factors.shape[2] == 1:
                return self._multiply(x.contiguous(), codes, matrix)
            out = self._multiply(x.contiguous(), codes, matrix._replace(gated=False, gelu=False))
        return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out

    def grid(self, num_rows: int, num_outputs: int, num_inputs: int) -> Grid:
        """The inputs are split where the tiles alone would leave processors idle."""
        tiles = (
            triton.cdiv(num_rows, _tile_rows(num_rows)),
            triton.cdiv(num_outputs, _OUTPUTS.value),
        )
        most = min(_MOST_SPLITS, num_inputs // (_LEAST_SPLIT_TILES * TILE_INPUTS))
        return Grid(*tiles, max(1, min(most, self._num_programs // (tiles[0] * tiles[1]))))

    def _multiply(self, x: Tensor, codes: Codes, matrix: Matrix) -> Tensor:
        (num_rows, num_inputs), num_outputs = x.shape, codes.shape[0] // (1 + matrix.gated)
        out, parts = x.new_empty(num_rows, num_outputs), None
        grid, kind = self.grid(num_rows, num_outputs, num_inputs), (matrix.gated, matrix.gelu)
        if grid.num_splits > 1:
            parts = x.new_empty(grid.num_splits, num_rows, codes.shape[0], dtype=torch.float32)
        _multiply[grid](
            out, parts, x, codes.data, codes.factors, codes.factors.stride(0), matrix.bias,
            num_rows, num_outputs, num_inputs, *coding_of(codes), *kind, _tile_rows(num_rows),
            num_stages=4, maxnreg=255,
        )  # fmt: skip
        if parts is not None:
            _sum_parts[num_rows, triton.cdiv(num_outputs, _SUMMED_AT_ONCE.value)](
                out, parts, matrix.bias, num_outputs, grid.num_splits, *kind
            )
        return out


def _tile_rows(num_rows: int) -> int:
    return 16 if num_rows <= 16 else 64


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
) -> None:
    """Computes `weights @ x.T`: Hopper's tensor cores take only the left side from registers."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    outputs = tl.program_id(1).to(tl.int64) * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    # Past the last output, a tile reads that one again and stores nothing.
    own = tl.minimum(outputs, num_outputs - 1)
    split, num_tiles = tl.program_id(2), tl.cdiv(NUM_INPUTS, TILE)
    begin = split * num_tiles // tl.num_programs(2)
    end = (split + 1) * num_tiles // tl.num_programs(2)

    sums, values = tl.zeros((_OUTPUTS, ROWS), tl.float32), tl.zeros((_OUTPUTS, ROWS), tl.float32)
    for tile in range(begin, end):
        inputs = tile * TILE + tl.arange(0, TILE)[:, None]
        is_there = (rows < num_rows) & (inputs < NUM_INPUTS)
        columns = tl.load(x + rows * NUM_INPUTS + inputs, is_there, other=0.0)
        sums += tile_product(
            data, factors, group_stride, own, tile, columns, NUM_INPUTS, CODE, GROUP, NUM_FACTORS
        )
        if GATED:
            values += tile_product(
                data, factors, group_stride, own + num_outputs, tile, columns,
                NUM_INPUTS, CODE, GROUP, NUM_FACTORS,
            )  # fmt: skip

    is_real = (rows < num_rows) & (outputs < num_outputs)
    if parts is None:
        finished = _finish(sums, values, bias, own, GATED, GELU)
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
