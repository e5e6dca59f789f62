"""xformers' paged attention, for decoding and checking drafts."""

from functools import partial

import torch
from torch import Tensor
from xformers.ops import fmha
from xformers.ops.fmha import attn_bias, triton_splitk

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attend, Step, Table
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.state import ForwardBatch

_MAX_PARTS = 64  # of one token's keys
_PROGRAMS_A_PROCESSOR = 16


class XformersAttention:
    """Each part of each token's keys goes in as a sequence of its own, and the parts are merged.

    The op takes only queries of one length. It could split the keys itself, but does so by the
    width of the page table, which leaves all of a short context in one part.
    """

    is_capturable = True

    def __init__(self, shape: Shape, device: Device) -> None:
        self._num_shares = _PROGRAMS_A_PROCESSOR * device.num_processors // shape.num_kv_heads

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        return []

    def prepare(self, step: Step) -> Attend:
        most = min(_MAX_PARTS, step.page_table.shape[1])
        num_parts = max(1, min(most, self._num_shares // len(step.positions)))
        return partial(_attend, _mask(*_split(step, num_parts)), num_parts)


def _split(step: Step, num_parts: int) -> tuple[Tensor, Tensor]:
    """The pages and the length of each part. A token's parts are equal runs of its pages."""
    table, positions = step.page_table, step.positions[:, None]
    part_pages = positions // (num_parts * PAGE_SIZE) + 1
    firsts = part_pages * torch.arange(num_parts, device=table.device)
    lengths = (positions + 1 - firsts * PAGE_SIZE).clamp(min=0).minimum(part_pages * PAGE_SIZE)
    within = torch.arange(-(-table.shape[1] // num_parts), device=table.device)
    indices = (firsts[:, :, None] + within).clamp(max=table.shape[1] - 1)
    return table[step.rows[:, None, None], indices].flatten(0, 1), lengths.flatten().int()


def _mask(pages: Tensor, lengths: Tensor) -> attn_bias.AttentionBias:
    # `from_seqlens` would copy the lengths from the host. This op reads only `seqlen` and the
    # block tables on the device, and of the lists only their sizes.
    starts, max_length = list(range(len(lengths) + 1)), pages.shape[1] * PAGE_SIZE
    common = {"seqstart": lengths, "min_seqlen": 1, "seqstart_py": starts}
    queries = attn_bias._SeqLenInfo(max_seqlen=1, **common)
    keys = attn_bias._PaddedSeqLenInfo(
        max_seqlen=max_length, seqlen=lengths, seqlen_py=starts[1:], padding=max_length, **common
    )
    kind = attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    return kind(queries, keys, pages, PAGE_SIZE)


def _attend(
    mask: attn_bias.AttentionBias,
    num_parts: int,
    queries: Tensor,
    cache: KvCache,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    assert not (window or softcap) and sinks is None, "it is no candidate for such a model"
    assert isinstance(cache, Tensor)
    grouped = queries.unflatten(1, (cache.shape[3], -1)).unsqueeze(1)  # [tokens, 1, G, H, size]
    repeated = grouped.expand(-1, num_parts, -1, -1, -1).flatten(0, 1).unsqueeze(0)
    keys, values = (
        one.flatten(0, 1)[None, :, :, None].expand(-1, -1, *grouped.shape[2:]) for one in cache
    )
    # `memory_efficient_attention` would refuse the GPU wherever xformers' C++ library doesn't match
    # torch, though this op is all Triton. The check at start-up finds what it can't take.
    inputs = fmha.Inputs(repeated, keys, values, mask, output_dtype=torch.float32)
    means, context = triton_splitk.FwOp.get_operator(1).apply(inputs, True)
    # The merge takes both as [tokens, G, H, parts, 1], the means with their size after that.
    means = means.reshape(-1, num_parts, *grouped.shape[1:]).permute(0, 3, 4, 1, 2, 5)
    log_sums = context.lse[0].unflatten(2, (-1, num_parts, 1)).permute(2, 0, 1, 3, 4)
    out: Tensor = grouped.new_empty(grouped.shape)
    triton_splitk.merge_attentions(out, None, means, log_sums)
    return out.flatten(1)
