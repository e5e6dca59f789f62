"""The attention block."""

import torch
from torch import Tensor

from tokenlift.models.layers.block import Block
from tokenlift.models.layers.loader import Loader, Parts
from tokenlift.models.model import LayerCache
from tokenlift.models.rope import order_of_dimensions
from tokenlift.models.spec import AttentionSpec, NormSpec
from tokenlift_kernels.ops import Ops, Rows
from tokenlift_kernels.row_ops import NormParts, RowOp, ScaleByPosition


class Attention(Block):
    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self._spec = own = spec.shard(loader.num_shards)
        self._qkv = loader.pack(spec.qkv, lambda: _read_qkv(spec, own, loader))
        self._gate, self._sinks = None, None
        self._output = loader.down(spec.output, own.output)
        if spec.gate and own.gate:
            self._gate = loader.up(spec.gate, own.gate)
        if spec.sinks:
            self._sinks = loader.backend.constant(loader.own_share(loader.floats(spec.sinks)))
        self._before_rope = [*_head_norms(own, loader), *_query_growth(own, loader)]
        # The table also applies a query scale that no norm takes: queries and keys get its root.
        gain = 1.0 if spec.query_norm else spec.query_scale**0.5
        self._rope_table = loader.rope_table(spec.rope, spec.head_size, gain)

    def __call__(self, ops: Ops, hidden: Rows, cache: LayerCache) -> Rows:
        spec, given = self._spec, self._input(ops, hidden)
        x = ops.linear(given, self._qkv)
        for op in self._before_rope:
            x = ops.apply(op, x)
        options = spec.window, spec.softcap, cache.group, self._sinks, spec.kv_layer is None
        x = ops.attention(x, self._rope_table, cache.cache, *options)
        if self._gate:
            x = ops.multiply(x, ops.linear(given, self._gate), is_logistic=True)
        return self._add_down(ops, hidden, x, self._output)


def _read_qkv(whole: AttentionSpec, own: AttentionSpec, loader: Loader) -> Parts:
    parts, bias = loader.read_up(whole.qkv, own.qkv)
    if (order := order_of_dimensions(whole.rope, whole.head_size)) is not None:
        outputs = torch.arange(sum(own.qkv.parts[:2])).view(-1, whole.head_size)[:, order].flatten()
        parts[:2] = [part[outputs[: len(part)]] for part in parts[:2]]
        if bias is not None:
            bias[: len(outputs)] = bias[outputs]
    return Parts(parts, bias)


def _head_norms(spec: AttentionSpec, loader: Loader) -> list[RowOp]:
    def gains(norm: NormSpec) -> Tensor:
        """Partial RoPE reorders each head's dimensions, and so their gains."""
        stored, order = loader.gains(norm), order_of_dimensions(spec.rope, spec.head_size)
        return stored if order is None else stored.view(-1, spec.head_size)[:, order].flatten()

    if not spec.query_norm:
        return []
    of_queries, epsilon = spec.query_scale * gains(spec.query_norm), spec.query_norm.epsilon
    of_keys, constant = [gains(spec.key_norm)] if spec.key_norm else [], loader.backend.constant
    if spec.has_norms_across_heads:
        return [
            NormParts(constant(of_queries[None]), epsilon),
            NormParts(constant(torch.stack(of_keys)), epsilon, first_column=len(of_queries)),
        ]
    of_values = [torch.ones(spec.head_size)] if spec.normalizes_values else []
    heads = [of_queries] * spec.num_heads + of_keys * spec.num_kv_heads
    return [NormParts(constant(torch.stack(heads + of_values * spec.num_kv_heads)), epsilon)]


def _query_growth(spec: AttentionSpec, loader: Loader) -> list[RowOp]:
    if not (growth := spec.query_growth) or loader.max_context <= growth.period:
        return []
    num_periods = torch.arange(loader.max_context) // growth.period
    factors = 1 + growth.rate * torch.log(1 + num_periods)
    return [ScaleByPosition(loader.backend.constant(factors[:, None]), spec.qkv.parts[0])]
