"""The gated delta rule in Triton, over the pages that `../recurrent.py` describes.

A long chunk is taken in blocks, in the rule's chunked form. A short one is taken token by token,
which needs few registers, so that many requests' states are read at once. Page 0 stands for
one that isn't stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels import recurrent as declared
from tokenlift_kernels.cuda import step as steps
from tokenlift_kernels.cuda.dependent_launch import follow_previous, starts_early
from tokenlift_kernels.cuda.step import Step
from tokenlift_kernels.recurrent import Recurrent, StateCache

_PAGE_SIZE, _KEY_EPSILON = tl.constexpr(steps.PAGE_SIZE), tl.constexpr(declared.KEY_EPSILON)
_BLOCK, _BLOCK_LEVELS = tl.constexpr(16), tl.constexpr(4)  # tokens, and their log to base 2
_CHANNELS = tl.constexpr(1024)
_COLUMNS = 32  # of a state, for one program


def recurrent(x: Tensor, layer: Recurrent, cache: StateCache, step: Step) -> Tensor:
    shape, table = layer.shape, step.page_table
    num_key_heads, num_heads, key_size, value_size, conv_width = shape
    mixed, out = x.new_empty(len(x), shape.num_channels), x.new_empty(len(x), shape.parts[2])
    _convolve[len(x), triton.cdiv(shape.num_channels, _CHANNELS.value)](
        mixed, x, layer.taps, cache.inputs, table, step.rows, step.positions, step.slots,
        x.stride(0), table.stride(0), shape.num_channels, conv_width, launch_pdl=starts_early(),
    )  # fmt: skip
    # The outputs are small before their norm, too small for float16.
    heads = torch.empty_like(out, dtype=torch.float32)
    has_room = key_size * x.element_size() <= 256  # in the registers, for a block of keys
    for chunks, is_long in [(step.short_chunks, False), (step.long_chunks, has_room)]:
        if len(chunks):
            _delta_rule[len(chunks), num_heads, triton.cdiv(value_size, _COLUMNS)](
                heads, mixed, x, layer.decay_rates, layer.decay_biases, cache.states, cache.keys,
                cache.updates, cache.log_decays, table, chunks, step.positions, x.stride(0),
                table.stride(0), num_key_heads, num_heads, key_size, value_size,
                triton.next_power_of_2(key_size), _COLUMNS, _BLOCK.value if is_long else 1,
                num_warps=8 if is_long else 4, num_stages=1, maxnreg=255, launch_pdl=starts_early(),
            )  # fmt: skip
    _gated_norm[(len(x),)](
        out, heads, x[:, shape.num_channels :], layer.norm, layer.epsilon, x.stride(0), num_heads,
        value_size, triton.next_power_of_2(num_heads), triton.next_power_of_2(value_size),
        num_warps=8, launch_pdl=starts_early(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["page_table"])
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    stored: tl.tensor,
    page_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    x_stride: tl.tensor,
    table_stride: tl.tensor,
    num_channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    follow_previous()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    row, position = tl.load(rows + token), tl.load(positions + token)
    is_there, pages = channels < num_channels, page_table + row * table_stride
    start = position  # of its chunk, as far back as the convolution sees
    for back in tl.static_range(1, WIDTH):
        is_own = (tl.load(rows + token - back, token >= back, other=-1) == row) & (position >= back)
        start -= is_own.to(tl.int64)
    earlier = _inputs_of(stored, pages, tl.maximum(start - 1, 0), num_channels, WIDTH) + channels
    own = _inputs_of(stored, pages, position, num_channels, WIDTH) + channels
    # Padding has row 0's pages, which may be in use. Only its slot says that it is not stored.
    is_stored = is_there & (tl.load(slots + token) >= _PAGE_SIZE)

    sums = tl.zeros([_CHANNELS], tl.float32)
    for back in tl.static_range(WIDTH):
        source = position - back
        is_new, is_old = is_there & (source >= start), is_there & (source < start) & (source >= 0)
        new = tl.load(x + (token - back) * x_stride + channels, is_new, other=0.0)
        old = tl.load(earlier + source * num_channels, is_old, other=0.0)
        inputs = tl.where(is_new, new, old)
        weights = tl.load(taps + (WIDTH - 1 - back) * num_channels + channels, is_there, other=0.0)
        sums += inputs.to(tl.float32) * weights
        # A page's first token also stores the inputs before it.
        stores = is_stored if back == 0 else is_stored & (position % _PAGE_SIZE == 0)
        tl.store(own + source * num_channels, inputs, stores)
    mixed = sums * tl.sigmoid(sums)
    tl.store(out + token * num_channels + channels, mixed.to(out.dtype.element_ty), is_there)


@triton.jit
def _inputs_of(
    stored: tl.tensor,
    pages: tl.tensor,
    position: tl.tensor,
    num_channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where the input of position 0 would lie, by the page that holds this position."""
    index = position // _PAGE_SIZE
    first_slot = tl.load(pages + index).to(tl.int64) * (WIDTH - 1 + _PAGE_SIZE) + WIDTH - 1
    return stored + (first_slot - index * _PAGE_SIZE) * num_channels


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["page_table"])
def _delta_rule(
    out: tl.tensor,
    mixed: tl.tensor,
    x: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    states: tl.tensor,
    logged_keys: tl.tensor,
    logged_updates: tl.tensor,
    logged_decays: tl.tensor,
    page_table: tl.tensor,
    chunks: tl.tensor,
    positions: tl.tensor,
    x_stride: tl.tensor,
    table_stride: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program takes one chunk, and some columns of one head's state, `TOKENS` at a time."""
    follow_previous()
    chunk, head = chunks + 3 * tl.program_id(0), tl.program_id(1)
    count = tl.load(chunk + 1).to(tl.int32)
    if count == 0:
        return
    token, pages = tl.load(chunk), page_table + tl.load(chunk + 2) * table_stride
    position = tl.load(positions + token).to(tl.int32)  # the step may have moved back
    lanes, dims = tl.arange(0, TOKENS), tl.arange(0, DEPTH)[None, :]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_dim, is_column = dims < KEY_SIZE, columns < VALUE_SIZE
    state_rows = tl.arange(0, DEPTH)[:, None]
    in_state, is_state = state_rows * VALUE_SIZE + columns, (state_rows < KEY_SIZE) & is_column

    state = tl.zeros((DEPTH, COLUMNS), tl.float32)
    if position > 0:
        record = tl.load(pages + (position - 1) // _PAGE_SIZE).to(tl.int64) * NUM_HEADS + head
        state = tl.load(states + record * KEY_SIZE * VALUE_SIZE + in_state, is_state, other=0.0)
        num_logged = (position - 1) % _PAGE_SIZE + 1
        for first in range(0, num_logged, _BLOCK):
            logged = first + tl.arange(0, _BLOCK)
            old, is_old = (record * _PAGE_SIZE + logged)[:, None], (logged < num_logged)[:, None]
            state = _fold(
                state,
                tl.load(logged_keys + old * KEY_SIZE + dims, is_old & is_dim, other=0.0),
                tl.load(logged_updates + old * VALUE_SIZE + columns, is_old & is_column, other=0.0),
                tl.load(
                    logged_decays + record * _PAGE_SIZE + logged, logged < num_logged, other=0.0
                ),
            )

    key_width, value_width = NUM_KEY_HEADS * KEY_SIZE, NUM_HEADS * VALUE_SIZE
    own_key = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE + dims
    own_value, end = head * VALUE_SIZE + columns, position + count
    rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
    while position < end:
        size = tl.minimum(end, (position // TOKENS + 1) * TOKENS) - position
        page = tl.load(pages + position // _PAGE_SIZE).to(tl.int64)
        record, is_real, tokens = page * NUM_HEADS + head, lanes < size, token + lanes
        if (page > 0) & (position % _PAGE_SIZE == 0):
            tl.store(states + record * KEY_SIZE * VALUE_SIZE + in_state, state, is_state)
        inputs, is_row = mixed + tokens[:, None] * (2 * key_width + value_width), is_real[:, None]
        queries = _unit(tl.load(inputs + own_key, is_row & is_dim, other=0.0)) * KEY_SIZE**-0.5
        keys = _unit(tl.load(inputs + key_width + own_key, is_row & is_dim, other=0.0))
        values = tl.load(inputs + 2 * key_width + own_value, is_row & is_column, other=0.0)
        scalars = x + tokens * x_stride + 2 * key_width + 2 * value_width + head
        strengths = tl.sigmoid(tl.load(scalars, is_real, other=0.0).to(tl.float32))
        log_decays = _softplus(tl.load(scalars + NUM_HEADS, is_real, other=0.0) + bias)
        log_decays = tl.where(is_real, -rate * log_decays, 0.0)

        if TOKENS == 1:
            state *= tl.exp(log_decays)[:, None]
            updates = strengths[:, None] * (values - tl.sum(tl.trans(keys) * state, 0)[None, :])
            state += tl.trans(keys) * updates
            outputs = tl.sum(tl.trans(queries) * state, 0)[None, :]
        else:
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # for tensor cores
            updates, outputs = _solve(state, queries, keys, values, strengths, log_decays)
            state = _fold(state, keys, updates, log_decays)
        tl.store(out + tokens[:, None] * value_width + own_value, outputs, is_row & is_column)
        if page > 0:
            slots = record * _PAGE_SIZE + position % _PAGE_SIZE + lanes
            at = slots[:, None]
            tl.store(logged_updates + at * VALUE_SIZE + columns, updates, is_row & is_column)
            if tl.program_id(2) == 0:
                tl.store(logged_keys + at * KEY_SIZE + dims, keys, is_row & is_dim)
                tl.store(logged_decays + slots, log_decays, is_real)
        position, token = position + size, token + size


@triton.jit
def _solve(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    strengths: tl.tensor,
    log_decays: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A block's updates and outputs. Each update needs those before it: a triangular system."""
    later, earlier = tl.arange(0, _BLOCK)[:, None], tl.arange(0, _BLOCK)[None, :]
    sums = tl.cumsum(log_decays, 0)
    between = tl.exp(tl.where(earlier <= later, sums[:, None] - sums[None, :], -float("inf")))
    system = strengths[:, None] * between * _dot(keys, tl.trans(keys))
    # The inverse of its diagonal blocks, whose size doubles in each round.
    inverse = tl.where((later == earlier + 1) & (later % 2 == 1), -system, 1.0 * (later == earlier))
    for level in tl.static_range(1, _BLOCK_LEVELS):
        is_corner = ((later >> level) == (earlier >> level) + 1) & ((later >> level) % 2 == 1)
        inverse -= _dot(_dot(inverse, tl.where(is_corner, system, 0.0)), inverse)
    kept, before = tl.exp(sums)[:, None], state.to(keys.dtype)
    updates = _dot(inverse, strengths[:, None] * (values - kept * _dot(keys, before)))
    weights = between * _dot(queries, tl.trans(keys))
    return updates, kept * _dot(queries, before) + _dot(weights, updates)


@triton.jit
def _fold(
    state: tl.tensor, keys: tl.tensor, updates: tl.tensor, log_decays: tl.tensor
) -> tl.tensor:
    """The state after a block of tokens."""
    total = tl.sum(log_decays, 0)
    decayed = updates * tl.exp(total - tl.cumsum(log_decays, 0))[:, None]
    return tl.dot(tl.trans(keys), decayed.to(keys.dtype), state * tl.exp(total), "ieee")


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    wide = rows.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 1) + _KEY_EPSILON)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Far below zero, the logarithm of a sum near 1 would be mostly rounding."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _gated_norm(
    out: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    gate_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    follow_previous()
    token = tl.program_id(0).to(tl.int64)
    rows, dims = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    within, is_there = rows * SIZE + dims, (rows < NUM_HEADS) & (dims < SIZE)
    x = tl.load(heads + token * NUM_HEADS * SIZE + within, is_there, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
    gate = tl.load(gates + token * gate_stride + within, is_there, other=0.0).to(tl.float32)
    x *= tl.load(gains + dims, dims < SIZE, other=0.0) * gate * tl.sigmoid(gate)
    tl.store(out + token * NUM_HEADS * SIZE + within, x.to(out.dtype.element_ty), is_there)
