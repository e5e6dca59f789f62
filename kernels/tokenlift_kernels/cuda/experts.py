"""Routed experts with no wait for the host, so that a graph can hold them.

A step's choices are sorted by expert, and each projection is one grouped matmul over those rows.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.cuda.code_tiles import TILE, coding_of, tile_product
from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.dependent_launch import follow_previous, starts_early
from tokenlift_kernels.cuda.fused import activation
from tokenlift_kernels.cuda.matrix import Experts, Stack

# For each expert. Our matmul is faster than torch's while memory sets the pace.
_MOST_TRITON_ROWS = 16
_OUTPUTS = tl.constexpr(64)
_AT_ONCE = tl.constexpr(512)  # choices, or columns
_LOWEST = tl.constexpr(-3e38)

# From rows in the order of the experts, their matrices, and the end of each one's rows.
GroupedMatmul = Callable[[Tensor, Stack, Tensor], Tensor]


def torch_matmul(x: Tensor, stack: Stack, ends: Tensor) -> Tensor:
    """It stays on the device only in bfloat16, on Hopper and Blackwell."""
    assert isinstance(stack.weights, Tensor)
    if len(x) <= _MOST_TRITON_ROWS * len(stack.weights):
        return triton_matmul(x, stack, ends)
    return functional.grouped_mm(x, stack.weights.transpose(1, 2), offs=ends)


def triton_matmul(x: Tensor, stack: Stack, ends: Tensor) -> Tensor:
    """For quantized weights, and wherever torch's would ask the host for each expert's rows."""
    weights, (num_outputs, num_inputs) = stack.weights, stack.weights.shape[-2:]
    data, factors, strides, coding = weights, None, (0, 0), ("dense", 0, 0)
    if isinstance(weights, Codes):
        data, factors, coding = weights.data, weights.factors, coding_of(weights)
        strides = factors.stride(0), factors.stride(1)
    assert isinstance(data, Tensor)
    num_experts = len(data)
    out = x.new_empty(len(x), num_outputs)
    is_float32 = x.dtype == torch.float32
    tile_rows = 16 if len(x) <= 16 * num_experts or is_float32 else 64
    most_tiles = min(num_experts, len(x)) + len(x) // tile_rows
    _multiply[most_tiles, triton.cdiv(num_outputs, _OUTPUTS.value)](
        out, x, data, factors, data.stride(0), *strides, ends, num_experts, num_outputs, num_inputs,
        *coding, triton.next_power_of_2(num_experts), tile_rows,
        num_warps=8 if is_float32 else 4, num_stages=1 if is_float32 else 3, maxnreg=255,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out


def run_experts(matmul: GroupedMatmul, x: Tensor, routed_by: Tensor, experts: Experts) -> Tensor:
    (routing, size, gelu, clamp, _), router = experts.shape, experts.router
    (num_rows, hidden), num_chosen = x.shape, routing.num_chosen
    num_choices = num_rows * num_chosen

    def integers(count: int) -> Tensor:
        return x.new_empty(count, dtype=torch.int32)

    chosen, weights = integers(num_choices), x.new_empty(num_choices, dtype=torch.float32)
    scores = functional.linear(routed_by.float(), router.weights, router.bias)
    _route[(num_rows,)](
        chosen, weights, scores, router.choice_bias, router.scales, *routing,
        triton.next_power_of_2(routing.num_experts), triton.next_power_of_2(num_chosen),
        launch_pdl=starts_early(),
    )  # fmt: skip
    places, sources, owners = (integers(num_choices) for _ in range(3))
    ends = integers(routing.num_experts)
    _sort[(routing.num_experts,)](
        places, sources, owners, ends, chosen, num_choices, num_chosen, launch_pdl=starts_early()
    )

    gates_and_values = matmul(x.index_select(0, sources), experts.up, ends)
    units = x.new_empty(num_choices, size)
    _activate[num_choices, triton.cdiv(size, _AT_ONCE.value)](
        units, gates_and_values, experts.up.bias, owners, size, gelu, *clamp or (0.0, 0.0),
        launch_pdl=starts_early(),
    )  # fmt: skip
    outputs, out = matmul(units, experts.down, ends), x.new_empty(x.shape)
    _combine[num_rows, triton.cdiv(hidden, _AT_ONCE.value)](
        out, outputs, experts.down.bias, chosen, weights, places, hidden, num_chosen,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out


@triton.jit
def _route(
    all_chosen: tl.tensor,
    all_weights: tl.tensor,
    all_scores: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_CHOSEN: tl.constexpr,
    IS_LOGISTIC: tl.constexpr,
    NORMALIZES: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_KEPT_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """A graph's padding may hold NaN. Even then, the chosen experts exist and differ."""
    follow_previous()
    row, experts, choices = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, CHOICES)
    exists = experts < NUM_EXPERTS
    scores = tl.load(all_scores + row * NUM_EXPERTS + experts, exists, other=-float("inf"))
    if IS_LOGISTIC:
        shares = tl.sigmoid(scores)
    else:
        shares = tl.exp(scores - tl.max(scores, 0))
        shares /= tl.sum(shares, 0)
    merits = shares + tl.load(choice_bias + experts, exists, other=0.0)
    merits = tl.where(merits > _LOWEST, merits, _LOWEST)
    if NUM_KEPT_GROUPS < NUM_GROUPS:
        groups = experts // (NUM_EXPERTS // NUM_GROUPS)
        merits = _keep_best_groups(merits, experts, groups, NUM_GROUPS, NUM_KEPT_GROUPS)
    merits = tl.where(exists, merits, -float("inf"))

    chosen, weights = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.float32)
    for choice in range(NUM_CHOSEN):
        best = tl.argmax(merits, 0).to(tl.int32)
        merits = tl.where(experts == best, -float("inf"), merits)
        share = tl.sum(tl.where(experts == best, shares, 0.0), 0)
        chosen = tl.where(choices == choice, best, chosen)
        weights = tl.where(choices == choice, share, weights)
    if NORMALIZES:
        weights /= tl.sum(weights, 0) + 1e-20
    own, is_choice = row * NUM_CHOSEN + choices, choices < NUM_CHOSEN
    tl.store(all_chosen + own, chosen, is_choice)
    tl.store(all_weights + own, weights * tl.load(scales + chosen), is_choice)


@triton.jit
def _keep_best_groups(
    merits: tl.tensor,
    experts: tl.tensor,
    groups: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    NUM_KEPT: tl.constexpr,
) -> tl.tensor:
    """A group is as good as the sum of its best two."""
    totals = tl.full(merits.shape, -float("inf"), tl.float32)
    for group in range(NUM_GROUPS):
        own = tl.where(groups == group, merits, -float("inf"))
        second = tl.max(tl.where(experts == tl.argmax(own, 0), -float("inf"), own), 0)
        totals = tl.where(groups == group, tl.max(own, 0) + second, totals)
    kept = tl.full(merits.shape, _LOWEST, tl.float32)
    for _ in range(NUM_KEPT):
        is_best = groups == tl.sum(tl.where(experts == tl.argmax(totals, 0), groups, 0), 0)
        kept, totals = tl.where(is_best, merits, kept), tl.where(is_best, -float("inf"), totals)
    return kept


@triton.jit(do_not_specialize=["num_choices"])
def _sort(
    places: tl.tensor,
    sources: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    all_chosen: tl.tensor,
    num_choices: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert.

    It gives each choice its place, and each place its token and its expert.
    """
    follow_previous()
    expert, lanes, end = tl.program_id(0), tl.arange(0, _AT_ONCE), 0
    for first in range(0, num_choices, _AT_ONCE):
        chosen = tl.load(all_chosen + first + lanes, first + lanes < num_choices, other=expert)
        end += tl.sum((chosen < expert).to(tl.int32), 0).to(tl.int32)
    for first in range(0, num_choices, _AT_ONCE):
        choices = first + lanes
        is_own = tl.load(all_chosen + choices, choices < num_choices, other=-1) == expert
        own_places = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + choices, own_places, is_own)
        tl.store(sources + own_places, choices // NUM_CHOSEN, is_own)
        tl.store(owners + own_places, expert, is_own)
        end += tl.sum(is_own.to(tl.int32), 0).to(tl.int32)
    tl.store(ends + expert, end)


@triton.jit
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    all_data: tl.tensor,
    all_factors: tl.tensor,
    data_stride: tl.tensor,
    factors_stride: tl.tensor,
    group_stride: tl.tensor,
    all_ends: tl.tensor,
    num_experts: tl.tensor,
    num_outputs: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    NUM_FACTORS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each expert's rows are cut into tiles. A program takes one tile, if there are that many."""
    follow_previous()
    tile, experts = tl.program_id(0), tl.arange(0, WIDTH)
    ends = tl.load(all_ends + experts, experts < num_experts, other=0)
    begins = tl.load(all_ends + experts - 1, (experts > 0) & (experts < num_experts), other=0)
    num_tiles = (ends - begins + ROWS - 1) // ROWS
    num_before = tl.cumsum(num_tiles, 0) - num_tiles
    is_own = (num_before <= tile) & (tile < num_before + num_tiles)
    end = tl.sum(tl.where(is_own, ends, 0), 0)
    if end == 0:
        return
    expert = tl.sum(tl.where(is_own, experts, 0), 0).to(tl.int64)
    first = tl.sum(tl.where(is_own, begins + (tile - num_before) * ROWS, 0), 0).to(tl.int64)

    rows = first + tl.arange(0, ROWS)[None, :]
    outputs = tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    # Past the last output, a tile reads that one again and stores nothing.
    own, data = tl.minimum(outputs, num_outputs - 1), all_data + expert * data_stride
    sums = tl.zeros((_OUTPUTS, ROWS), tl.float32)
    for part in range(tl.cdiv(NUM_INPUTS, TILE)):
        inputs = part * TILE + tl.arange(0, TILE)
        is_there = (rows < end) & (inputs[:, None] < NUM_INPUTS)
        columns = tl.load(x + rows * NUM_INPUTS + inputs[:, None], is_there, other=0.0)
        if all_factors is None:
            where = data + own * NUM_INPUTS + inputs[None, :]
            block = tl.load(where, inputs[None, :] < NUM_INPUTS, other=0.0)
            sums = tl.dot(block, columns, sums, "ieee")
        else:
            sums += tile_product(
                data, all_factors + expert * factors_stride, group_stride, own, part, columns,
                NUM_INPUTS, CODE, GROUP, NUM_FACTORS,
            )  # fmt: skip
    is_real = (rows < end) & (outputs < num_outputs)
    tl.store(out + rows * num_outputs + outputs, sums.to(out.dtype.element_ty), is_real)


@triton.jit
def _activate(
    out: tl.tensor,
    inputs: tl.tensor,
    bias: tl.tensor,
    owners: tl.tensor,
    size: tl.tensor,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    follow_previous()
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    is_there, own = lanes < size, inputs + 2 * row * size + lanes
    gates = tl.load(own, is_there, other=0.0).to(tl.float32)
    values = tl.load(own + size, is_there, other=0.0).to(tl.float32)
    if bias is not None:
        own_bias = bias + 2 * tl.load(owners + row) * size + lanes
        gates += tl.load(own_bias, is_there, other=0.0).to(tl.float32)
        values += tl.load(own_bias + size, is_there, other=0.0).to(tl.float32)
    if LIMIT > 0:
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
        units = gates * tl.sigmoid(SLOPE * gates) * (values + 1)
    else:
        units = activation(gates, GELU) * values
    tl.store(out + row * size + lanes, units.to(out.dtype.element_ty), is_there)


@triton.jit
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    size: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
) -> None:
    follow_previous()
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    is_there, sums = lanes < size, tl.zeros([_AT_ONCE], tl.float32)
    for index in tl.static_range(NUM_CHOSEN):
        choice = row * NUM_CHOSEN + index
        place = tl.load(places + choice).to(tl.int64)
        own = tl.load(outputs + place * size + lanes, is_there, other=0.0).to(tl.float32)
        if bias is not None:
            where = bias + tl.load(chosen + choice) * size + lanes
            own += tl.load(where, is_there, other=0.0).to(tl.float32)
        sums += tl.load(weights + choice) * own
    tl.store(out + row * size + lanes, sums.to(out.dtype.element_ty), is_there)
