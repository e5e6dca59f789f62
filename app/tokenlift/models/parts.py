"""Loads one shard's part of each matrix and norm, and hands it to the back end."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenlift.models.architecture import Architecture
from tokenlift.models.rope import order_of_dimensions
from tokenlift_kernels.ops import Backend, Matrix

_ALL = slice(None)


class WeightSource(Protocol):
    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        """A part of the tensor, which has that shape. A vector comes in fp32."""

    def has_own_head(self) -> bool:
        """Whether the output layer differs from the embeddings."""

    def module(self, dtype: torch.dtype) -> torch.nn.Module:
        """The whole model as transformers has it, for the fallback."""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Block(NamedTuple):
    """Attention, or the MLP."""

    norm: Norm
    inward: Matrix
    outward: Matrix
    result_norm: Tensor | None


class Layer(NamedTuple):
    attention: Block
    mlp: Block
    head_norms: Tensor | None


class _Run(NamedTuple):
    """Of so many outputs or inputs, this shard's."""

    total: int
    first: int
    size: int


class Parts:
    def __init__(
        self, spec: Architecture, weights: WeightSource, backend: Backend, rank: int, count: int
    ) -> None:
        self._spec, self._weights, self._backend = spec, weights, backend
        self._own, self._rank, self._count = spec.shard(count), rank, count
        self._pack = partial(backend.matrix, int8=spec.is_int8)

    def table(self, name: str, num_stored: int, first: int, count: int) -> Matrix:
        """Rows past those that are stored are zeros."""
        shape, index = (num_stored, self._spec.hidden_size), (slice(first, first + count), _ALL)
        rows = self._weights.read(f"{name}.weight", shape, index)
        if num_missing := count - len(rows):
            rows = torch.cat([rows, rows.new_zeros(num_missing, shape[1])])
        return self._backend.matrix(rows, int8=self._spec.has_int8_tables)

    def norm(self, name: str) -> Norm:
        size, bias = self._spec.hidden_size, None
        if self._spec.family.has_layer_norm:
            bias = self._backend.constant(self._weights.read(f"{name}.bias", (size,), (_ALL,)))
        return Norm(self._backend.constant(self._gains(name, size)), bias)

    def layer(self, index: int) -> Layer:
        spec, own, family = self._spec, self._own, self._spec.family
        prefix, size = family.layer.format(index) + ".", spec.head_size
        queries = self._run(spec.num_heads, own.num_heads, size)
        keys = self._run(spec.num_kv_heads, own.num_kv_heads, size)
        mlp = self._run(spec.mlp_size, own.mlp_size, 1)
        after = [self.norm(prefix + name).weight[None] for name in family.result_norms or ()]
        head_norms = None
        if family.head_norms:
            of_query, of_key = (self._gains(prefix + name, size) for name in family.head_norms)
            rows = [spec.query_scale * of_query] * own.num_heads + [of_key] * own.num_kv_heads
            head_norms = self._backend.constant(torch.stack(rows))
        attention = Block(
            self.norm(prefix + family.attention_norm),
            self._qkv([prefix + name for name in family.qkv], [queries, keys, keys]),
            self._outward(prefix + family.attention_out, queries, "out" in spec.biased),
            after[0] if after else None,
        )
        names, runs = [prefix + name for name in family.up], [mlp] * (1 + family.is_gated)
        up, bias = self._inward(names, runs, "mlp" in spec.biased)
        packed = self._pack(up, family.is_gated, family.has_gelu, bias)
        del up
        down = self._outward(prefix + family.down, mlp, "mlp" in spec.biased)
        mlp_norm = self.norm(prefix + family.mlp_norm)
        return Layer(
            attention, Block(mlp_norm, packed, down, after[1] if after else None), head_norms
        )

    def _run(self, total: int, count: int, width: int) -> _Run:
        return _Run(total * width, self._rank * total // self._count * width, count * width)

    def _gains(self, name: str, size: int) -> Tensor:
        stored = self._weights.read(f"{name}.weight", (size,), (_ALL,))
        return stored + self._spec.family.norm_offset

    def _qkv(self, names: Sequence[str], runs: Sequence[_Run]) -> Matrix:
        weights, bias = self._inward(names, runs, "qkv" in self._spec.biased)
        if (order := order_of_dimensions(self._spec.rope, self._spec.head_size)) is not None:
            for rows in (one for one in (weights, bias) if one is not None):
                for head in rows[: -runs[-1].size].split(len(order)):
                    head.copy_(head[order])
        return self._pack(weights, bias=bias)

    def _inward(
        self, names: Sequence[str], runs: Sequence[_Run], has_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Stacks this shard's outputs of each part, with one stored tensor open at a time."""
        hidden, is_fused = self._spec.hidden_size, len(names) == 1
        stacked, biases, end = None, [], 0
        for part, run in enumerate(runs):
            name = names[0 if is_fused else part]
            total = sum(one.total for one in runs) if is_fused else run.total
            first = run.first + is_fused * sum(one.total for one in runs[:part])
            own = slice(first, first + run.size)
            piece = self._matrix(name, (total, hidden), (own, _ALL))
            if stacked is None:
                stacked = piece.new_empty(sum(one.size for one in runs), hidden)
            stacked[end : (end := end + run.size)] = piece
            del piece
            if has_bias:
                biases.append(self._weights.read(f"{name}.bias", (total,), (own,)))
        assert stacked is not None
        return stacked, torch.cat(biases) if biases else None

    def _outward(self, name: str, run: _Run, has_bias: bool) -> Matrix:
        """The shards' results are summed, so only the first has the bias."""
        hidden, bias = self._spec.hidden_size, None
        if has_bias and self._rank == 0:
            bias = self._weights.read(f"{name}.bias", (hidden,), (_ALL,))
        own = slice(run.first, run.first + run.size)
        return self._pack(self._matrix(name, (hidden, run.total), (_ALL, own)), bias=bias)

    def _matrix(self, name: str, shape: tuple[int, int], index: tuple[slice, slice]) -> Tensor:
        if self._spec.family.is_transposed:
            return self._weights.read(f"{name}.weight", shape[::-1], index[::-1]).T
        return self._weights.read(f"{name}.weight", shape, index)
