"""The Triton kernels between the matmuls. plain.py says the same in torch."""

import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels.cuda.dependent_launch import (
    follow_previous,
    let_next_start,
    starts_early,
    wait_for_previous,
)
from tokenlift_kernels.int8_cache import KvCache, keys_and_values
from tokenlift_kernels.row_ops import NormParts

_GATES_AT_ONCE = tl.constexpr(1024)
_HEADS_AT_ONCE = tl.constexpr(8)


def add_and_norm(
    residual: Tensor, delta: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None
) -> Tensor:
    out, size = delta.new_empty(delta.shape), delta.shape[1]
    width = triton.next_power_of_2(size)
    _add_and_norm[(len(out),)](
        out, residual, delta, weight, bias, epsilon, size, width, num_warps=_num_warps(width),
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out


def norm_parts(op: NormParts, x: Tensor, positions: Tensor) -> None:
    (num_parts, size), parts = op.weights.shape, x[:, op.first_column :]
    width = triton.next_power_of_2(size)
    _norm_parts[len(x), num_parts](
        parts, op.weights, op.epsilon, x.stride(0), size, width, num_warps=_num_warps(width),
        launch_pdl=starts_early(),
    )  # fmt: skip


def _num_warps(width: int) -> int:
    return min(max(width // 512, 1), 16)


def activate(x: Tensor, gated: bool = True, gelu: bool = False) -> Tensor:
    num_rows, size = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(num_rows, size)
    _activate[num_rows, triton.cdiv(size, _GATES_AT_ONCE.value)](
        out, x, size, gated, gelu, launch_pdl=starts_early()
    )
    return out


def rotate_and_store(
    heads: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: KvCache,
    stores: bool = True,
) -> None:
    (num_tokens, num_heads, head_size), num_kv_heads = heads.shape, cache.shape[3] * stores
    _rotate_and_store[num_tokens, triton.cdiv(num_heads, _HEADS_AT_ONCE.value)](
        heads, cos_sin, positions, slots, *keys_and_values(cache), num_heads, num_kv_heads,
        head_size // 2, triton.next_power_of_2(head_size // 2), launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit
def _add_and_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    let_next_start()
    start, lanes = tl.program_id(0).to(tl.int64) * size, tl.arange(0, WIDTH)
    is_there = lanes < size
    gains = tl.load(weight + lanes, is_there, other=0.0)
    wait_for_previous()
    x = tl.load(residual + start + lanes, is_there, other=0.0)
    x += tl.load(delta + start + lanes, is_there, other=0.0).to(tl.float32)
    tl.store(residual + start + lanes, x, is_there)
    if bias is not None:
        x = tl.where(is_there, x - tl.sum(x, 0) / size, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / size + epsilon) * gains
    if bias is not None:
        x += tl.load(bias + lanes, is_there, other=0.0)
    tl.store(out + start + lanes, x.to(out.dtype.element_ty), is_there)


@triton.jit
def _norm_parts(
    rows: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    row_stride: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    follow_previous()
    is_there, lanes = tl.arange(0, WIDTH) < size, tl.program_id(1) * size + tl.arange(0, WIDTH)
    own = rows + tl.program_id(0).to(tl.int64) * row_stride + lanes
    x = tl.load(own, is_there, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / size + epsilon) * tl.load(weights + lanes, is_there, other=0.0)
    tl.store(own, x.to(rows.dtype.element_ty), is_there)


@triton.jit
def _activate(
    out: tl.tensor, inputs: tl.tensor, size: tl.tensor, GATED: tl.constexpr, GELU: tl.constexpr
) -> None:
    follow_previous()
    start = tl.program_id(0).to(tl.int64) * size
    lanes = tl.program_id(1) * _GATES_AT_ONCE + tl.arange(0, _GATES_AT_ONCE)
    is_there, own = lanes < size, inputs + (2 if GATED else 1) * start + lanes
    x = activation(tl.load(own, is_there, other=0.0).to(tl.float32), GELU)
    if GATED:
        x *= tl.load(own + size, is_there, other=0.0).to(tl.float32)
    tl.store(out + start + lanes, x.to(out.dtype.element_ty), is_there)


@triton.jit
def activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU in its form with tanh."""
    return x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x) if GELU else x)


@triton.jit(do_not_specialize=["num_heads", "num_kv_heads"])
def _rotate_and_store(
    all_heads: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    num_heads: tl.tensor,
    num_kv_heads: tl.tensor,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    let_next_start()
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    heads = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    is_there = (heads < num_heads) & (dims < HALF)
    own = all_heads + (token * num_heads + heads) * 2 * HALF + dims
    angles = cos_sin + tl.load(positions + token) * 2 * HALF + dims
    cos, sin = tl.load(angles, dims < HALF, 0.0), tl.load(angles + HALF, dims < HALF, 0.0)
    slot = tl.load(slots + token) * num_kv_heads
    wait_for_previous()
    a = tl.load(own, is_there, other=0.0).to(tl.float32)
    b = tl.load(own + HALF, is_there, other=0.0).to(tl.float32)

    first_value = num_heads - num_kv_heads
    first_key = first_value - num_kv_heads
    is_query, is_value = heads < first_key, heads >= first_value
    key, value = slot + heads - first_key, slot + heads - first_value
    is_key, is_value = ~is_query & ~is_value, is_value & (heads < num_heads)
    first = tl.where(is_value, a, a * cos - b * sin)
    second = tl.where(is_value, b, b * cos + a * sin)
    _store_halves(own, first, second, is_there & is_query, HALF)
    if key_scales is not None:
        peaks = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
        # The sum makes the scale NaN if a number isn't finite.
        scales = tl.maximum(peaks, 1e-30) / 127 + tl.sum(0 * first + 0 * second, 1, keep_dims=True)
        first, second = tl.floor(first / scales + 0.5), tl.floor(second / scales + 0.5)
        tl.store(key_scales + key, scales, is_key)
        tl.store(value_scales + value, scales, is_value)
    _store_halves(keys + key * 2 * HALF + dims, first, second, is_there & is_key, HALF)
    _store_halves(values + value * 2 * HALF + dims, first, second, is_there & is_value, HALF)


@triton.jit
def _store_halves(
    to: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(to, a.to(to.dtype.element_ty), mask)
    tl.store(to + HALF, b.to(to.dtype.element_ty), mask)
