"""The layers' kernels in torch: what takes over from one that fails the check."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenlift_kernels.cuda.matrix import Experts, Matrix
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attend, Step, Table
from tokenlift_kernels.experts import mix, route
from tokenlift_kernels.int8_cache import KvCache, levels_and_scales, round_heads
from tokenlift_kernels.recurrent import Recurrent, StateCache, run_chunk
from tokenlift_kernels.reference import activate, activate_expert, attend, is_seen, rotate
from tokenlift_kernels.state import MAX_DRAFTS, ForwardBatch

_QUERIES_AT_ONCE = 128  # bounds the mask
_WEIGHTS_AT_ONCE = 1 << 24


def add_and_norm(
    residual: Tensor, delta: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None
) -> Tensor:
    """Adds `delta` to the fp32 residual in place, and returns the norm in the dtype of `delta`.

    It is an RMS norm or, with a bias, a layer norm.
    """
    if bias is None:
        out = functional.rms_norm(residual.add_(delta), weight.shape, weight, epsilon)
    else:
        out = functional.layer_norm(residual.add_(delta), weight.shape, weight, bias, epsilon)
    return out.to(delta.dtype)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """With the matrix's bias and activation. Quantized weights are widened at each call."""
    if isinstance(matrix.weights, Tensor):
        out = functional.linear(x, matrix.weights, matrix.bias)
    else:
        outputs = torch.arange(matrix.weights.shape[0], device=x.device)
        parts = outputs.split(max(1, _WEIGHTS_AT_ONCE // x.shape[1]))
        out = torch.cat([functional.linear(x, matrix.rows(own)) for own in parts], dim=1)
        out = out if matrix.bias is None else out + matrix.bias
    return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out


def rotate_and_store(
    heads: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: KvCache,
    stores: bool = True,
) -> None:
    """Of [tokens, query + key + value heads, size], rotates the queries and stores the rest.

    Without `stores`, there are only queries.
    """
    count = cache.shape[3]
    rotated = heads[:, :-count] if stores else heads
    rotated.copy_(rotate(rotated, cos_sin.index_select(0, positions).unsqueeze(1)))
    if not stores:
        return
    stored, scales = levels_and_scales(cache)
    new = heads[:, -2 * count :].unflatten(1, (2, count)).transpose(0, 1)
    if scales is not None:
        new, new_scales = round_heads(new)
        scales.flatten(1, 2).index_copy_(1, slots, new_scales)
    stored.flatten(1, 2).index_copy_(1, slots, new)


def experts(x: Tensor, routed_by: Tensor, layer: Experts) -> Tensor:
    """One expert at a time. It waits for the device, to learn which are in use."""

    def run(expert: int, rows: Tensor) -> Tensor:
        up, down = (stack.matrix(expert, x.dtype) for stack in (layer.up, layer.down))
        return linear(activate_expert(linear(rows, up), layer.shape), down)

    return mix(x, *route(routed_by, layer.router, layer.shape.routing), run).to(x.dtype)


def recurrent(x: Tensor, layer: Recurrent, cache: StateCache, step: Step) -> Tensor:
    """One token at a time. It waits for the device, which may have moved the chunks back."""
    out, positions, first = x.new_zeros(len(x), layer.shape.parts[2]), step.positions.tolist(), 0
    for row, _, count, _ in step.batch:
        own, pages = slice(first, first + count), step.state.page_tables[step.group, row].tolist()
        out[own] = run_chunk(x[own], layer, cache, pages, positions[first])
        first += count
    return out


class GatheredAttention:
    """The last resort: copies out each request's pages, for torch's SDPA."""

    is_capturable = False

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        return []

    def prepare(self, step: Step) -> Attend:
        return partial(self._attend, step)

    # cuDNN's kernel would build a plan for each new number of keys.
    @sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    def _attend(
        self,
        step: Step,
        queries: Tensor,
        cache: KvCache,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, first = queries.new_zeros(queries.shape), 0
        for row, start, count, _ in step.batch:
            # The chunk may have moved back from `start`, by a count that only the device has.
            first_page = max(0, start - MAX_DRAFTS + 1 - window) // PAGE_SIZE if window else 0
            pages = step.page_table[row, first_page : -(-(start + count) // PAGE_SIZE)]
            num_skipped = first_page * PAGE_SIZE
            gathered = cache[:, pages].to(queries.dtype)
            stored = gathered.flatten(1, 2)[:, : start + count - num_skipped]
            # A slot that no query sees may hold NaN, which a weight of zero doesn't hide.
            last = step.positions[first + count - 1 : first + count] - num_skipped
            is_unseen = ~is_seen(last, stored.shape[1], window and window + count - 1)
            keys, values = stored.masked_fill_(is_unseen[:, :, None, None], 0)
            for done in range(0, count, _QUERIES_AT_ONCE):
                own = slice(first + done, first + min(count, done + _QUERIES_AT_ONCE))
                offsets = step.positions[own] - num_skipped
                if softcap or sinks is not None:  # which SDPA lacks
                    heads = queries[own].float(), keys.float(), values.float()
                    out[own].flatten(1).copy_(attend(*heads, offsets, window, softcap, sinks))
                else:
                    out[own] = _causal(queries[own], keys, values, offsets, window)
            first += count
        return out.flatten(1)


def _causal(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int
) -> Tensor:
    """A group's heads go in as more queries: with a mask, `enable_gqa` takes the slowest kernel."""
    grouped = queries.unflatten(1, (keys.shape[1], -1)).transpose(0, 1)
    ends = positions.unsqueeze(1).expand(grouped.shape[1:3]).flatten()
    attended = functional.scaled_dot_product_attention(
        grouped.flatten(1, 2).unsqueeze(0),
        keys.transpose(0, 1).unsqueeze(0),
        values.transpose(0, 1).unsqueeze(0),
        attn_mask=is_seen(ends, len(keys), window),
    )
    return attended.reshape(grouped.shape).transpose(0, 1).flatten(1, 2)
