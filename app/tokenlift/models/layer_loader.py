"""Loads one shard's part of what each spec describes, and hands it to the back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenlift.models.checkpoint.base import Tensors
from tokenlift.models.rope import order_of_dimensions, rope_table
from tokenlift.models.spec import (
    AttentionSpec,
    BlockSpec,
    FeedForwardSpec,
    MatrixSpec,
    ModelSpec,
    NormSpec,
)
from tokenlift_kernels.ops import Backend, Matrix
from tokenlift_kernels.row_ops import NormParts, RowOp, ScaleByPosition
from tokenlift_kernels.weights import quantize

_ALL = slice(None)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float


class Block(NamedTuple):
    """What attention and the feed-forward have in common."""

    input_norm: Norm | None
    up: Matrix  # in attention, the QKV projection
    down: Matrix  # in attention, the output projection
    output_norm: NormParts | None


class Layer(NamedTuple):
    attention: Block
    qkv_ops: list[RowOp]  # between the QKV projection and RoPE
    rope_table: Tensor
    feed_forward: Block


class LayerLoader:
    """Shards split each up projection by its outputs, and each down projection by its inputs."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        backend: Backend,
        max_context: int,
        rank: int = 0,
        num_shards: int = 1,
    ) -> None:
        self._spec, self._tensors, self._backend = spec, tensors, backend
        self._max_context, self._rank, self._num_shards = max_context, rank, num_shards
        self._rope_tables: dict[str, Tensor] = {}  # layers with equal parameters share one

    def table(self, spec: MatrixSpec, first: int, count: int) -> Matrix:
        """Some rows of an embedding or a head. Rows past those that are stored are zeros."""
        shape = spec.num_outputs, spec.num_inputs
        rows = self._read_matrix(spec, spec.names[0], shape, (slice(first, first + count), _ALL))
        if num_missing := count - len(rows):
            rows = torch.cat([rows, rows.new_zeros(num_missing, spec.num_inputs)])
        return self._pack(spec, rows)

    def norm(self, spec: NormSpec, prefix: str = "") -> Norm:
        bias = None
        if spec.has_bias:
            bias = self._backend.constant(self._read_vector(f"{prefix}{spec.name}.bias", spec.size))
        return Norm(self._backend.constant(self._gains(spec, prefix)), bias, spec.epsilon)

    def layer(self, index: int) -> Layer:
        prefix = self._spec.layer_prefix.format(index)
        attention, feed_forward = self._spec.layers[index]
        return Layer(
            self._attention(attention, prefix),
            self._qkv_ops(attention, prefix),
            self._rope_table(attention),
            self._feed_forward(feed_forward, prefix),
        )

    def _attention(self, spec: AttentionSpec, prefix: str) -> Block:
        own = spec.shard(self._num_shards)
        weights, bias = self._read_up(spec.qkv, own.qkv, prefix)
        if (order := order_of_dimensions(spec.rope, spec.head_size)) is not None:
            for rows in (one for one in (weights, bias) if one is not None):
                for head in rows[: -own.qkv.parts[2]].split(spec.head_size):
                    head.copy_(head[order])
        qkv = self._pack(spec.qkv, weights, bias=bias)
        del weights
        return self._block(spec, prefix, qkv, self._down(spec.output, own.output, prefix))

    def _feed_forward(self, spec: FeedForwardSpec, prefix: str) -> Block:
        own = spec.shard(self._num_shards)
        weights, bias = self._read_up(spec.up, own.up, prefix)
        up = self._pack(spec.up, weights, spec.is_gated, spec.activation == "gelu", bias)
        del weights
        return self._block(spec, prefix, up, self._down(spec.down, own.down, prefix))

    def _block(self, spec: BlockSpec, prefix: str, up: Matrix, down: Matrix) -> Block:
        before = self.norm(spec.input_norm, prefix) if spec.input_norm else None
        after = self.norm(spec.output_norm, prefix) if spec.output_norm else None
        return Block(
            before, up, down, NormParts(after.weight[None], after.epsilon) if after else None
        )

    def _qkv_ops(self, spec: AttentionSpec, prefix: str) -> list[RowOp]:
        own, ops = spec.shard(self._num_shards), list[RowOp]()
        num_queries, constant = own.qkv.parts[0], self._backend.constant
        if spec.query_norm and spec.key_norm:
            of_queries = spec.query_scale * self._head_gains(spec, spec.query_norm, prefix)
            of_keys, epsilon = self._head_gains(spec, spec.key_norm, prefix), spec.key_norm.epsilon
            if spec.has_norms_across_heads:
                ops.append(NormParts(constant(of_queries[None]), epsilon))
                ops.append(NormParts(constant(of_keys[None]), epsilon, first_column=num_queries))
            else:
                gains = torch.stack([of_queries] * own.num_heads + [of_keys] * own.num_kv_heads)
                ops.append(NormParts(constant(gains), epsilon))
        if (growth := spec.query_growth) and self._max_context > growth.period:
            num_periods = torch.arange(self._max_context) // growth.period
            factors = 1 + growth.rate * torch.log(1 + num_periods)
            ops.append(ScaleByPosition(constant(factors[:, None]), num_queries))
        return ops

    def _head_gains(self, spec: AttentionSpec, norm: NormSpec, prefix: str) -> Tensor:
        """Partial RoPE reorders each head's dimensions, and so their gains."""
        gains, order = self._gains(norm, prefix), order_of_dimensions(spec.rope, spec.head_size)
        return gains if order is None else gains.view(-1, spec.head_size)[:, order].flatten()

    def _rope_table(self, spec: AttentionSpec) -> Tensor:
        """It also applies a query scale that no norm takes: queries and keys each get its root."""
        gain = 1.0 if spec.query_norm else spec.query_scale**0.5
        if (key := repr((spec.rope, spec.head_size, gain))) not in self._rope_tables:
            sizes = spec.head_size, self._max_context, self._spec.max_positions
            self._rope_tables[key] = self._backend.constant(gain * rope_table(spec.rope, *sizes))
        return self._rope_tables[key]

    def _read_up(
        self, whole: MatrixSpec, own: MatrixSpec, prefix: str
    ) -> tuple[Tensor, Tensor | None]:
        """Stacks this shard's outputs of each part, with one stored tensor open at a time."""
        is_fused, stacked, biases, end = len(whole.names) == 1, None, [], 0
        for index, (size, own_size) in enumerate(zip(whole.parts, own.parts, strict=True)):
            name = prefix + whole.names[0 if is_fused else index]
            num_stored = whole.num_outputs if is_fused else size
            first = self._first_of(size, own_size) + is_fused * sum(whole.parts[:index])
            rows = slice(first, first + own_size)
            piece = self._read_matrix(whole, name, (num_stored, whole.num_inputs), (rows, _ALL))
            if stacked is None:
                stacked = piece.new_empty(own.num_outputs, own.num_inputs)
            stacked[end : (end := end + own_size)] = piece
            del piece
            if whole.has_bias:
                biases.append(self._read_vector(f"{name}.bias", num_stored, rows))
        assert stacked is not None
        return stacked, torch.cat(biases) if biases else None

    def _down(self, whole: MatrixSpec, own: MatrixSpec, prefix: str) -> Matrix:
        """The shards' results are summed, so only the first shard has the bias."""
        name, bias = prefix + whole.names[0], None
        if whole.has_bias and self._rank == 0:
            bias = self._read_vector(f"{name}.bias", whole.num_outputs)
        first = self._first_of(whole.num_inputs, own.num_inputs)
        shape, columns = (whole.num_outputs, whole.num_inputs), slice(first, first + own.num_inputs)
        return self._pack(whole, self._read_matrix(whole, name, shape, (_ALL, columns)), bias=bias)

    def _first_of(self, size: int, own_size: int) -> int:
        """Where this shard's slice begins. Shards that repeat a KV head have the same slice."""
        return self._rank * size // self._num_shards // own_size * own_size

    def _pack(
        self,
        spec: MatrixSpec,
        weights: Tensor,
        gated: bool = False,
        gelu: bool = False,
        bias: Tensor | None = None,
    ) -> Matrix:
        if spec.weight_type == "int8":  # rounded on the device, which on a GPU is much faster
            rounded = quantize(weights.to(self._backend.torch_device))
            return self._backend.matrix(rounded, gated, gelu, bias)
        return self._backend.matrix(weights, gated, gelu, bias)

    def _gains(self, spec: NormSpec, prefix: str) -> Tensor:
        stored = self._read_vector(f"{prefix}{spec.name}.weight", spec.size)
        return (stored + spec.offset) * spec.scale

    def _read_vector(self, name: str, size: int, part: slice = _ALL) -> Tensor:
        return self._tensors.read(name, (size,), (part,))

    def _read_matrix(
        self, spec: MatrixSpec, name: str, shape: tuple[int, int], index: tuple[slice, slice]
    ) -> Tensor:
        if spec.is_transposed:
            return self._tensors.read(f"{name}.weight", shape[::-1], index[::-1]).T
        return self._tensors.read(f"{name}.weight", shape, index)
