"""Paged attention in Triton, for any mix of prompts, decoded tokens and drafts."""

import math
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels.cuda import step as steps
from tokenlift_kernels.cuda.dependent_launch import (
    follow_previous,
    let_next_start,
    starts_early,
    wait_for_previous,
)
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.step import MAX_SHORT_TOKENS, Attend, Step, Table
from tokenlift_kernels.cuda.tiles import Tiling
from tokenlift_kernels.int8_cache import KvCache, keys_and_values
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.state import ForwardBatch

_PAGE_SIZE = tl.constexpr(steps.PAGE_SIZE)
_MERGED_AT_ONCE = tl.constexpr(16)
_MERGING_PROGRAMS = 32  # for each head: a graph's merges are mostly padding
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees no key of a part gives no NaN


class Tile(NamedTuple):
    """A row is one query head of one token. The heads of a group share their reading of keys."""

    num_rows: int
    num_keys: int
    num_warps: int
    num_stages: int


def tile_for(head_size: int, dtype: torch.dtype, generation: int, is_wide: bool) -> Tile:
    """None spills registers or outgrows shared memory on sm_80 or sm_90.

    The stages give two buffers of keys and values: looking up the page takes stages too.
    """
    if dtype == torch.float32:  # no tensor cores
        return Tile(32 if is_wide and head_size <= 128 else 16, 16, 8, 1)
    if head_size > 256:
        return Tile(32 if is_wide else 16, 16, 8, 3)
    if is_wide:
        is_roomy = head_size <= (128 if generation == 9 else 64)
        return Tile(64, 64 if is_roomy else 32, 4 if head_size <= 128 else 8, 5)
    return Tile(16, 64 if head_size <= 64 else 32, 4, 5)


def _cut(
    shape: Shape, dtype: torch.dtype, device: Device, is_long: bool, least: int, most: float
) -> tuple[Tile, Tiling]:
    """For the chunks with `least` to `most` tokens."""
    group = shape.num_heads // shape.num_kv_heads
    tile = tile_for(shape.head_size, dtype, device.generation, is_long or group > 16)
    if shape.has_int8_cache and tile.num_rows == 64:  # widening the values takes registers
        tile = tile._replace(num_keys=tile.num_keys // 2)
    if group > tile.num_rows:
        raise ValueError(f"a group of {group} query heads doesn't fit a tile")
    # Splitting costs a merge, which takes longer for a wide tile's many tokens.
    num_waves, least_keys = (2, 512) if is_long else (3, 128)
    num_shares = -(-num_waves * device.num_processors // shape.num_kv_heads)
    return tile, Tiling(tile.num_rows // group, num_shares, least, most, least_keys)


class TritonAttention:
    is_capturable = True

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        device: Device,
        is_wide: bool,
        most_tokens: float = math.inf,
    ) -> None:
        """Short chunks wait for memory, and get narrow tiles. With `is_wide`, longer ones get wide
        tiles, and those of more than `most_tokens` are left to the caller.
        """

        def cuts(own: Shape) -> list[tuple[Tile, Tiling]]:
            if not is_wide:
                return [_cut(own, dtype, device, False, 1, math.inf)]
            return [
                _cut(own, dtype, device, False, 1, MAX_SHORT_TOKENS),
                _cut(own, dtype, device, True, MAX_SHORT_TOKENS + 1, most_tokens),
            ]

        # Each kind of head that the model has gets its own, by num_kv_heads and head_size.
        self._cuts = [
            ((own.num_kv_heads, own.head_size), *cut) for own in shape.by_heads for cut in cuts(own)
        ]

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        return [one for *_, tiling in self._cuts for one in tiling.tables(batch, graph_tokens)]

    def prepare(self, step: Step) -> Attend:
        return partial(self._attend, step)

    def _attend(
        self,
        step: Step,
        queries: Tensor,
        cache: KvCache,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, tables = queries.new_empty(queries.shape).flatten(1), step.attention_tables
        given = step, queries, cache, window, softcap, sinks
        for (heads, tile, tiling), items, merges in zip(
            self._cuts, tables[::2], tables[1::2], strict=True
        ):
            if len(items) and heads == cache.shape[3:]:
                self._launch(out, tile, tiling, items, merges, *given)
        return out

    def _launch(
        self,
        out: Tensor,
        tile: Tile,
        tiling: Tiling,
        items: Tensor,
        merges: Tensor,
        step: Step,
        queries: Tensor,
        cache: KvCache,
        window: int,
        softcap: float,
        sinks: Tensor | None,
    ) -> None:
        _, num_heads, head_size = queries.shape
        num_kv_heads, width = cache.shape[3], triton.next_power_of_2(head_size)
        group = num_heads // num_kv_heads
        size = tiling.max_parts, num_kv_heads, tile.num_rows
        parts = queries.new_empty(*size, head_size, dtype=torch.float32)
        log_sums = queries.new_empty(size, dtype=torch.float32)
        # The heads of an item run side by side, because they read the same lines of memory.
        _attend[(len(items) * num_kv_heads,)](
            out, parts, log_sums, queries, *keys_and_values(cache), step.page_table, step.positions,
            items, sinks, _LOG2_E.value / math.sqrt(head_size), _LOG2_E.value * softcap, window,
            queries.stride(0), step.page_table.stride(0), num_kv_heads, group,
            bool(window), bool(softcap), head_size, width, tile.num_rows, tile.num_keys,
            num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=255,
            launch_pdl=starts_early(),
        )  # fmt: skip
        if len(merges):
            _merge[min(len(merges), _MERGING_PROGRAMS), num_heads](
                out, parts, log_sums, merges, len(merges), num_kv_heads, group,
                tile.num_rows, head_size, width, launch_pdl=starts_early(),
            )  # fmt: skip


@triton.jit(
    do_not_specialize=["window", "table_stride", "num_kv_heads", "group"],
    do_not_specialize_on_alignment=["page_table"],
)
def _attend(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    all_queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    num_kv_heads: tl.tensor,
    group: tl.tensor,
    HAS_WINDOW: tl.constexpr,
    HAS_CAP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    let_next_start()
    item, kv_head = items + tl.program_id(0) // num_kv_heads * 6, tl.program_id(0) % num_kv_heads
    num_tokens = tl.load(item + 1).to(tl.int32)
    if num_tokens == 0:
        if tl.program_id(0) == 0:  # a graph's launch may have no items at all
            wait_for_previous()
        return
    first_token, pages = tl.load(item), page_table + tl.load(item + 2) * table_stride
    position, part = tl.load(positions + first_token).to(tl.int32), tl.load(item + 5)
    begin, end = tl.load(item + 3).to(tl.int32), tl.load(item + 4).to(tl.int32)
    end = tl.minimum(end, position + num_tokens)  # the step may have moved back
    if HAS_WINDOW:
        begin = tl.maximum(begin, tl.maximum(position + 1 - window, 0) // KEYS * KEYS)

    wait_for_previous()
    rows, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tokens, heads = rows // group, kv_head * group + rows % group
    is_real = (tokens < num_tokens)[:, None] & (dims < HEAD_SIZE)[None, :]
    starts = (tokens * query_stride + heads * HEAD_SIZE)[:, None]
    queries = tl.load(all_queries + first_token * query_stride + starts + dims, is_real, other=0.0)

    # Every row sees the blocks that end by the tile's first token. The others need masks.
    middle = tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    peaks, masses = tl.full([ROWS], _NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a sink is one more key, in the first part
        is_first = tl.load(item + 3) == 0
        peaks = tl.where(is_first, tl.load(sinks + heads) * _LOG2_E, peaks)
        masses = tl.where(is_first, 1.0, masses)
    keys, values = all_keys + kv_head * HEAD_SIZE, all_values + kv_head * HEAD_SIZE
    if key_scales is not None:
        key_scales, value_scales = key_scales + kv_head, value_scales + kv_head
    for IS_MASKED in tl.static_range(2):
        sums, peaks, masses = _accumulate(
            sums, peaks, masses, queries, keys, values, key_scales, value_scales, pages,
            position + tokens, middle if IS_MASKED else begin, end if IS_MASKED else middle,
            scale, cap, window, num_kv_heads * HEAD_SIZE,
            HAS_WINDOW, HAS_CAP, HEAD_SIZE, WIDTH, KEYS, IS_MASKED,
        )  # fmt: skip

    masses = tl.where(masses == 0, 1.0, masses)
    means = sums / masses[:, None]
    if part < 0:
        width = num_kv_heads * group * HEAD_SIZE
        places = (tokens * width + heads * HEAD_SIZE)[:, None] + dims
        tl.store(out + first_token * width + places, means.to(out.dtype.element_ty), is_real)
    else:
        first = (part * num_kv_heads + kv_head) * ROWS
        tl.store(parts + first * HEAD_SIZE + rows[:, None] * HEAD_SIZE + dims, means, is_real)
        tl.store(log_sums + first + rows, peaks + tl.log2(masses))


@triton.jit
def _accumulate(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    queries: tl.tensor,
    all_keys: tl.tensor,
    all_values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    slot_stride: tl.tensor,
    HAS_WINDOW: tl.constexpr,
    HAS_CAP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    IS_MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax in base 2."""
    lanes, dims = tl.arange(0, KEYS), tl.arange(0, WIDTH)
    offsets = lanes[:, None] * slot_stride + dims[None, :]
    for first in tl.range(begin, end, KEYS, num_stages=1 if IS_MASKED else None):
        index = first // _PAGE_SIZE
        page = tl.load(pages + index).to(tl.int64)  # a cache may pass 2^31
        block = ((page - index) * _PAGE_SIZE + first) * slot_stride
        is_there = (dims < HEAD_SIZE)[None, :]
        if IS_MASKED:  # a slot past the end may hold NaN, which a weight of zero doesn't hide
            is_there = is_there & (first + lanes < end)[:, None]
        keys = tl.load(all_keys + block + offsets, is_there, other=0.0)
        values = tl.load(all_values + block + offsets, is_there, other=0.0)
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * scale
        if key_scales is not None:
            heads, is_stored = (block + lanes * slot_stride) // HEAD_SIZE, first + lanes < end
            scores *= tl.load(key_scales + heads, is_stored, other=0.0)[None, :]
            of_values = tl.load(value_scales + heads, is_stored, other=0.0)
            values = (values.to(tl.float32) * of_values[:, None]).to(queries.dtype)
        if HAS_CAP:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
        if HAS_WINDOW:
            is_near = lanes[None, :] > (positions - window - first)[:, None]
            scores = tl.where(is_near, scores, -float("inf"))
        if IS_MASKED:
            scores = tl.where(first + lanes[None, :] <= positions[:, None], scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        kept, weights = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
        sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None], "ieee")
        peaks, masses = new_peaks, masses * kept + tl.sum(weights, 1)
    return sums, peaks, masses


@triton.jit(do_not_specialize=["num_merges", "num_kv_heads", "group", "tile_rows"])
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    num_merges: tl.tensor,
    num_kv_heads: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    follow_previous()
    head, lanes, dims = tl.program_id(1), tl.arange(0, _MERGED_AT_ONCE), tl.arange(0, WIDTH)
    index = tl.program_id(0)
    num_parts = tl.load(merges + 4 * index + 3).to(tl.int32)
    while num_parts > 0:
        merge = merges + 4 * index
        row, first_part = tl.load(merge + 1) * group + head % group, tl.load(merge + 2)
        sums = tl.zeros([WIDTH], tl.float32)
        peak, mass = tl.full([], _NO_SCORE, tl.float32), tl.zeros([], tl.float32)
        for first in range(0, num_parts, _MERGED_AT_ONCE):
            is_part = first + lanes < num_parts
            rows = ((first_part + first + lanes) * num_kv_heads + head // group) * tile_rows + row
            scores = tl.load(log_sums + rows, is_part, other=-float("inf"))
            is_there = is_part[:, None] & (dims < HEAD_SIZE)[None, :]
            means = tl.load(parts + rows[:, None] * HEAD_SIZE + dims, is_there, other=0.0)
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            kept, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
            sums = sums * kept + tl.sum(means * weights[:, None], 0)
            peak, mass = new_peak, mass * kept + tl.sum(weights, 0)
        start = (tl.load(merge) * num_kv_heads * group + head) * HEAD_SIZE
        tl.store(out + start + dims, (sums / mass).to(out.dtype.element_ty), dims < HEAD_SIZE)
        index += tl.num_programs(0)
        num_parts = tl.load(merges + 4 * index + 3, index < num_merges, other=0).to(tl.int32)
