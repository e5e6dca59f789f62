"""Reads one shard's part of each tensor, and hands it to the back end."""

import copy
from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tokenlift.models.checkpoint.base import Tensors
from tokenlift.models.rope import rope_table
from tokenlift.models.shards import Shards
from tokenlift.models.spec import FloatsSpec, MatrixSpec, ModelSpec, NormSpec, Piece, Rope
from tokenlift_kernels.ops import Backend, Matrix, Ops, Rows
from tokenlift_kernels.rounding import quantize
from tokenlift_kernels.weight_types import WeightType
from tokenlift_kernels.weights import Weights, assemble, dense, zeros_like

# A shard that doesn't lead never learns a token. It runs the same ops over a vocabulary of this
# size, and its results are dropped.
FOLLOWER_VOCAB_SIZE = 16
_ALL = slice(None)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        if self.bias is None:
            return ops.rms_norm(x, self.weight, self.epsilon)
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)


class Parts(NamedTuple):
    """A matrix as it was read: [outputs, inputs] for each part, and its bias in fp32."""

    weights: list[Weights]
    bias: Tensor | None = None


class Loader:
    """Shards split each up projection by its outputs, and each down projection by its inputs.

    Where a method takes `whole` and `own`, those are the specs of the model and of this shard.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        backend: Backend,
        max_context: int,
        shards: Shards | None = None,
    ) -> None:
        self.backend, self.max_context, self.shards = backend, max_context, shards
        self.rank, self.num_shards = (shards.rank, shards.count) if shards else (0, 1)
        self._spec, self._tensors, self._prefix = spec, tensors, ""
        self._rope_tables: dict[str, Tensor] = {}  # layers with equal parameters share one

    def for_layer(self, index: int) -> Self:
        """A loader that takes names as being within that layer."""
        loader = copy.copy(self)
        loader._prefix = self._spec.layer_prefix.format(index)
        return loader

    def embedding(self, spec: MatrixSpec, vocab_size: int) -> Matrix:
        if self.rank:
            return self.backend.matrix(torch.zeros(FOLLOWER_VOCAB_SIZE, spec.num_inputs))
        return self.table(spec, 0, vocab_size)

    def table(self, spec: MatrixSpec, first: int, count: int) -> Matrix:
        """Some rows of an embedding or a head. Rows past those that are stored are zeros."""

        def read() -> Parts:
            rows = self._weights(spec, spec.pieces[0], 0, slice(first, first + count))
            return Parts([assemble([rows, zeros_like(rows, count - len(rows))], count)])

        return self.pack(spec, read)

    def norm(self, spec: NormSpec) -> Norm:
        bias = None
        if spec.has_bias:
            bias = self.backend.constant(self.floats(FloatsSpec(f"{spec.name}.bias", (spec.size,))))
        return Norm(self.backend.constant(self.gains(spec)), bias, spec.epsilon)

    def gains(self, spec: NormSpec) -> Tensor:
        stored = self.floats(FloatsSpec(spec.name + spec.suffix, (spec.size,)))
        return (stored + spec.offset) * spec.scale

    def floats(self, spec: FloatsSpec) -> Tensor:
        return self._floats(self._prefix + spec.name, spec.shape)

    def own_share(self, values: Tensor) -> Tensor:
        """This shard's equal share, along the first dimension."""
        return values.chunk(self.num_shards)[self.rank]

    def rope_table(self, rope: Rope, head_size: int, gain: float) -> Tensor:
        if (key := repr((rope, head_size, gain))) not in self._rope_tables:
            stored = {k: v for k, v in rope.items() if isinstance(v, FloatsSpec)}
            rope = {
                **rope,
                **{k: self._floats(v.name, v.shape).tolist() for k, v in stored.items()},
            }
            table = rope_table(rope, head_size, self.max_context, self._spec.max_positions)
            self._rope_tables[key] = self.backend.constant(table.mul_(gain))
        return self._rope_tables[key]

    def read(self, spec: MatrixSpec) -> Parts:
        """A matrix of one part, of which every shard has all."""
        (piece,) = spec.pieces
        return Parts([self._weights(spec, piece, 0)], self._bias(spec, piece, 0))

    def read_up(self, whole: MatrixSpec, own: MatrixSpec, expert: int = 0) -> Parts:
        """This shard's outputs of each part."""
        parts, biases = [], []
        for piece, size, own_size in zip(whole.pieces, whole.parts, own.parts, strict=True):
            rows, within = _locate(piece, size, self._first_of(size, own_size), own_size)
            parts.append(self._weights(whole, piece, expert, rows)[within])
            if (bias := self._bias(whole, piece, expert, rows)) is not None:
                biases.append(bias[within])
        return Parts(parts, torch.cat(biases) if biases else None)

    def read_down(self, whole: MatrixSpec, own: MatrixSpec, expert: int = 0) -> Parts:
        """The shards' results are summed, so only the first shard has the bias."""
        (piece,), first = whole.pieces, self._first_of(whole.num_inputs, own.num_inputs)
        weights = self._weights(whole, piece, expert, columns=slice(first, first + own.num_inputs))
        bias = self._bias(whole, piece, expert)
        return Parts([weights], bias.zero_() if self.rank and bias is not None else bias)

    def matrix(self, spec: MatrixSpec, gelu: bool = False) -> Matrix:
        return self.pack(spec, partial(self.read, spec), gelu)

    def up(self, whole: MatrixSpec, own: MatrixSpec, gelu: bool = False) -> Matrix:
        return self.pack(whole, partial(self.read_up, whole, own), gelu)

    def down(self, whole: MatrixSpec, own: MatrixSpec) -> Matrix:
        return self.pack(whole, partial(self.read_down, whole, own))

    def pack(self, spec: MatrixSpec, read: Callable[[], Parts], gelu: bool = False) -> Matrix:
        """`read` isn't called for a matrix that the back end has from an earlier start."""

        def pack() -> Matrix:
            parts, bias = read()
            runs = self.typed(spec, parts)
            return self.backend.matrix(
                runs[0] if len(runs) == 1 else runs, spec.is_gated, gelu, bias
            )

        return self.backend.packed(pack)

    def typed(self, spec: MatrixSpec, parts: list[Weights]) -> list[Weights]:
        """Joins neighbouring parts of one type. It empties `parts`, so that each gets freed."""
        runs = []
        for kind, own in groupby(spec.part_types):
            count = len(list(own))
            num_outputs = sum(map(len, parts[:count]))
            each = (self._as_type(parts.pop(0), kind) for _ in range(count))
            runs.append(assemble(each if kind else _of_one_dtype(list(each)), num_outputs))
        return runs

    def _as_type(self, weights: Weights, kind: WeightType | None) -> Weights:
        if not kind:
            return dense(weights, getattr(torch, self._spec.dtype, torch.float16))
        if isinstance(weights, Tensor):  # rounded on the device, which on a GPU is much faster
            return quantize(weights.to(self.backend.torch_device), kind)
        return weights

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return dense(self._tensors.read(name, shape, (_ALL,) * len(shape))).float()

    def _first_of(self, size: int, own_size: int) -> int:
        """Where this shard's slice begins. Shards that repeat a KV head have the same slice."""
        return self.rank * size // self.num_shards // own_size * own_size

    def _weights(
        self, spec: MatrixSpec, piece: Piece, expert: int, rows: slice = _ALL, columns: slice = _ALL
    ) -> Weights:
        if spec.is_transposed:
            return dense(self._read(spec, piece, expert, 0, (columns, rows))).T
        return self._read(spec, piece, expert, 0, (rows, columns))

    def _bias(
        self, spec: MatrixSpec, piece: Piece, expert: int, rows: slice = _ALL
    ) -> Tensor | None:
        if not spec.has_bias:
            return None
        return dense(self._read(spec, piece, expert, 1, (rows,))).to(torch.float32, copy=True)

    def _read(
        self, spec: MatrixSpec, piece: Piece, expert: int, kind: int, index: tuple[slice, ...]
    ) -> Weights:
        """`kind` is 0 for the weights, and 1 for the bias."""
        name = self._prefix + piece.name.format(expert) + spec.suffixes[kind]
        shape = spec.shapes_of(piece)[kind]
        return self._tensors.read(name, shape, (expert, *index) if spec.is_stacked else index)


def _of_one_dtype(parts: list[Weights]) -> list[Tensor]:
    """Dense parts, in a dtype that holds them all."""
    dtype = reduce(torch.promote_types, (dense(part).dtype for part in parts))
    return [dense(part).to(dtype) for part in parts]


def _locate(piece: Piece, size: int, first: int, count: int) -> tuple[slice, slice | Tensor]:
    """Finds `count` outputs of a part of that size, from its `first` on.

    Returns the stored outputs to read, and which of those to take.
    """
    if piece.num_runs == 1:
        return slice(piece.first + first, piece.first + first + count), _ALL
    run_size, share = piece.num_stored // piece.num_runs, size // piece.num_runs
    rows = slice(first // share * run_size, (first + count) // share * run_size)
    in_runs = torch.arange(rows.stop - rows.start).view(-1, run_size)
    return rows, in_runs[:, piece.first : piece.first + share].flatten()
