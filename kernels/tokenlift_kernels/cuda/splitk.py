"""xformers' paged attention, for decoding and checking drafts."""

from functools import partial

from torch import Tensor
from xformers.ops import fmha
from xformers.ops.fmha import attn_bias

from tokenlift_kernels.cuda.step import PAGE_SIZE, Attend, Step, Table
from tokenlift_kernels.state import ForwardBatch


class _Op(fmha.triton_splitk.FwOp):  # type: ignore[misc]
    @classmethod
    def get_split_k(
        cls, num_tokens: int, num_groups: int, heads: int, keys: int, *_: object
    ) -> int:
        """Its own choice ignores the size of the batch, and takes gigabytes for a full one."""
        return max(1, min(64, keys // 128, 2048 // (num_tokens * num_groups * heads)))


class XformersAttention:
    """It takes only queries of one length, so each token goes in as a sequence of its own."""

    is_capturable = True

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        return []

    def prepare(self, step: Step) -> Attend:
        # `from_seqlens` would copy the lengths from the host. This op reads only `seqlen` and the
        # block tables on the device, and of the lists only their sizes.
        pages = step.page_table.index_select(0, step.rows)
        lengths, max_length = (step.positions + 1).int(), pages.shape[1] * PAGE_SIZE
        starts = list(range(len(lengths) + 1))
        common = {"seqstart": lengths, "min_seqlen": 1, "seqstart_py": starts}
        queries = attn_bias._SeqLenInfo(max_seqlen=1, **common)
        keys = attn_bias._PaddedSeqLenInfo(
            max_seqlen=max_length,
            seqlen=lengths,
            seqlen_py=starts[1:],
            padding=max_length,
            **common,
        )
        kind = attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        return partial(_attend, kind(queries, keys, pages, PAGE_SIZE))


def _attend(
    mask: attn_bias.AttentionBias,
    queries: Tensor,
    cache: Tensor,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    assert not (window or softcap), "it is no candidate for such a model"
    grouped = queries.unflatten(1, (cache.shape[3], -1)).unsqueeze(0)
    keys, values = (
        one.flatten(0, 1)[None, :, :, None].expand(-1, -1, *grouped.shape[2:]) for one in cache
    )
    # `memory_efficient_attention` would refuse the GPU wherever xformers' C++ library doesn't match
    # torch, though this op is all Triton. The check at start-up finds what it can't take.
    out: Tensor = _Op.apply(fmha.Inputs(grouped, keys, values, mask), False)[0]
    return out.reshape(len(queries), -1)
