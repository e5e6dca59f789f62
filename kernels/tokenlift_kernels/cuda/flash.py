"""torch's FlashAttention for a step's long chunks, with our kernel for the rest of the step.

It can't read our pages, so a chunk's keys and values are copied out first. That pays only for a
chunk with many queries, and no graph can hold it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from tokenlift_kernels.cuda.attention import TritonAttention
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attend, Step, Table
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.state import ForwardBatch

LEAST_TOKENS = 384  # fewer queries than this leave most of an H100's processors idle


class _LongChunk(NamedTuple):
    tokens: slice
    pages: Tensor
    num_keys: int
    mask: Tensor


class FlashAttention:
    is_capturable = True

    def __init__(self, shape: Shape, dtype: torch.dtype, device: Device) -> None:
        self._in_graphs = TritonAttention(shape, dtype, device, is_wide=True)
        self._for_the_rest = TritonAttention(shape, dtype, device, True, LEAST_TOKENS - 1)

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        own = self._in_graphs if graph_tokens else self._for_the_rest
        return own.tables(batch, graph_tokens)

    def prepare(self, step: Step) -> Attend:
        long_chunks, first = [], 0
        for row, start, count, _ in step.batch:  # a graph's step has none
            if count >= LEAST_TOKENS:
                length = start + count
                pages = step.page_table[row, : -(-length // PAGE_SIZE)]
                # Given its sizes at once, a mask also allocates a tensor of them on the host.
                mask = causal_lower_right(0, 0)
                mask.seq_len_q, mask.seq_len_kv = count, length
                long_chunks.append(_LongChunk(slice(first, first + count), pages, length, mask))
            first += count
        return partial(_attend, self._in_graphs.prepare(step), long_chunks)


# cuDNN's kernel would build a plan for each new number of keys.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION])
def _attend(
    attend_to_the_rest: Attend,
    long_chunks: list[_LongChunk],
    queries: Tensor,
    cache: KvCache,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    assert not (window or softcap) and sinks is None, "it is no candidate for such a model"
    assert isinstance(cache, Tensor)
    out = attend_to_the_rest(queries, cache)
    for own, pages, length, mask in long_chunks:
        keys, values = (one.index_select(0, pages).flatten(0, 1)[:length] for one in cache)
        q, k, v = (one.transpose(0, 1).unsqueeze(0) for one in (queries[own], keys, values))
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
        out[own].view(queries[own].shape).copy_(attended[0].transpose(0, 1))
    return out
