"""A Triton matmul that reads int8 weights, and widens them in registers."""

import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels.quantizing import GROUP_INPUTS

# For up to so many rows: a tile's rows, outputs and inputs. With few rows the time is that of
# reading the weights, and narrow tiles give every processor a share of that. A tile's inputs
# lie within one group.
_TILES = [(16, (16, 32, 128)), (64, (32, 64, 64))]
_WIDE_TILE = 128, 128, 32


def int8_linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    (num_outputs, num_inputs), out = values.shape, x.new_empty(len(x), len(values))
    widest = _TILES[-1][1] if num_outputs % 16 else _WIDE_TILE  # unaligned stores would spill
    tile = next((tile for most, tile in _TILES if len(x) <= most), widest)
    if x.itemsize == 4:  # without tensor cores, a tile takes many more registers
        tile = 16, 32, 32
    _int8_linear[triton.cdiv(len(x), tile[0]), triton.cdiv(num_outputs, tile[1])](
        out, x.contiguous(), values, scales, bias, len(x), num_outputs, num_inputs, GROUP_INPUTS,
        *tile, num_warps=8 if tile == _WIDE_TILE else 4, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _int8_linear(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    is_row, is_output, inputs = rows < num_rows, outputs < num_outputs, tl.arange(0, INPUTS)
    own_x = x + rows * NUM_INPUTS + inputs[None, :]
    own_values = values + outputs * NUM_INPUTS + inputs[:, None]
    own_scales = scales + outputs * tl.cdiv(NUM_INPUTS, GROUP)
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(0, NUM_INPUTS, INPUTS):
        is_input = inputs < NUM_INPUTS - first
        a = tl.load(own_x + first, is_row & is_input[None, :], other=0.0)
        b = tl.load(own_values + first, is_output & is_input[:, None], other=0)
        scale = tl.load(own_scales + first // GROUP, is_output, other=0.0)
        sums = tl.dot(a, (b.to(tl.float32) * scale).to(a.dtype), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(out + rows * num_outputs + outputs, sums.to(out.dtype.element_ty), is_row & is_output)
