"""The specs of single tensors, and of how a checkpoint stores each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

from tokenlift_kernels.weight_types import WeightType

TensorShapes = Iterator[tuple[str, tuple[int, ...]]]


class StoredAs(NamedTuple):
    """How a checkpoint has quantized a tensor."""

    name: str
    kept: WeightType | None  # None if no kernel takes it, so that it is widened
    num_bytes: int


class Piece(NamedTuple):
    """Where one part of a matrix lies among the outputs of a stored tensor.

    The tensor is `num_runs` equal runs, such as one for each head. Each run has a share of every
    part, and this part's share begins at `first`.
    """

    name: str
    num_stored: int
    first: int = 0
    num_runs: int = 1


def fused(name: str, parts: tuple[int, ...], num_runs: int = 1) -> tuple[Piece, ...]:
    """The pieces of a tensor that stores several parts."""
    firsts = accumulate(parts[:-1], initial=0)
    return tuple(Piece(name, sum(parts), first // num_runs, num_runs) for first in firsts)


@dataclass(frozen=True)
class MatrixSpec:
    """Parts with the same inputs, such as Q, K and V, are stacked into one matrix."""

    names: tuple[str | Piece, ...]  # for each part, without a suffix
    parts: tuple[int, ...]  # the outputs of each
    num_inputs: int
    has_bias: bool = False
    is_transposed: bool = False  # it is stored as [inputs, outputs]
    is_gated: bool = False  # its two parts are gates and values
    # Of each part. A dense one, which has the model's dtype, has None. Empty if all are dense.
    weight_types: tuple[WeightType | None, ...] = ()
    may_quantize: bool = True  # at load time
    # With experts, there is such a matrix for each. A name has `{}` for the expert's index, or
    # else its tensor has all experts, along a first dimension.
    num_experts: int = 0
    suffixes: tuple[str, str] = (".weight", ".bias")

    @property
    def pieces(self) -> list[Piece]:
        pairs = zip(self.names, self.parts, strict=True)
        return [Piece(one, size) if isinstance(one, str) else one for one, size in pairs]

    @property
    def weight_name(self) -> str:
        """Of its first stored tensor."""
        return next(self.tensors())[0]

    @property
    def is_stacked(self) -> bool:
        return self.num_experts > 0 and "{}" not in self.pieces[0].name

    @property
    def num_outputs(self) -> int:
        return sum(self.parts)

    @property
    def num_weights(self) -> int:
        return self.num_outputs * self.num_inputs * max(1, self.num_experts)

    @property
    def part_types(self) -> tuple[WeightType | None, ...]:
        return self.weight_types or (None,) * len(self.parts)

    def num_bytes(self, bytes_per_float: int, is_on_gpu: bool = False) -> float:
        input_bytes = sum(
            size * (kind.bytes_per_weight(is_on_gpu) if kind else bytes_per_float)
            for size, kind in zip(self.parts, self.part_types, strict=True)
        )
        return input_bytes * self.num_inputs * max(1, self.num_experts)

    def weight_names(self, piece: Piece) -> list[str]:
        """Of the stored tensors that hold a part."""
        experts = range(1 if self.is_stacked else max(1, self.num_experts))
        return [piece.name.format(expert) + self.suffixes[0] for expert in experts]

    def with_stored_types(self, stored_as: Callable[[str], StoredAs | None]) -> Self:
        """Gates and values share a kernel, as do all experts. If their types differ, they're dense.

        A quantized tensor is read as [outputs, inputs], however it is stored.
        """
        found = [[stored_as(name) for name in self.weight_names(one)] for one in self.pieces]
        if not any(one for own in found for one in own):
            return self
        kinds = [{one and one.kept for one in own} for own in found]
        kinds = [set().union(*kinds)] * len(kinds) if self.is_gated else kinds
        types = tuple(next(iter(own)) if len(own) == 1 else None for own in kinds)
        return replace(self, weight_types=types, is_transposed=False)

    def shapes_of(self, piece: Piece) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the stored weights, and of the stored bias."""
        lead, shape = (self.num_experts,) * self.is_stacked, (piece.num_stored, self.num_inputs)
        return lead + (shape[::-1] if self.is_transposed else shape), lead + shape[:1]

    def tensors(self) -> TensorShapes:
        for piece in self.pieces:
            weights, bias = self.shapes_of(piece)
            for expert in range(1 if self.is_stacked else max(1, self.num_experts)):
                yield piece.name.format(expert) + self.suffixes[0], weights
                if self.has_bias:
                    yield piece.name.format(expert) + self.suffixes[1], bias

    def split_outputs(self, count: int) -> Self:
        return replace(self, parts=tuple(part // count for part in self.parts))

    def split_inputs(self, count: int) -> Self:
        if count == 1:
            return self
        size = self.num_inputs // count
        types = tuple(kind and kind.for_inputs(size) for kind in self.weight_types)
        return replace(self, num_inputs=size, weight_types=types)


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm or, with a bias, a layer norm. Its gains are `(stored + offset) * scale`."""

    name: str
    size: int
    epsilon: float
    has_bias: bool = False
    offset: float = 0.0
    scale: float = 1.0
    suffix: str = ".weight"

    def tensors(self) -> TensorShapes:
        yield self.name + self.suffix, (self.size,)
        if self.has_bias:
            yield f"{self.name}.bias", (self.size,)


@dataclass(frozen=True)
class FloatsSpec:
    """A small tensor, which is kept in fp32."""

    name: str
    shape: tuple[int, ...]

    def tensors(self) -> TensorShapes:
        yield self.name, self.shape


@dataclass(frozen=True)
class Composite:
    """A spec whose fields are, among other things, specs."""

    def tensors(self) -> TensorShapes:
        for one in self._fields().values():
            if isinstance(one, MatrixSpec | NormSpec | FloatsSpec | Composite):
                yield from one.tensors()

    def matrices(self) -> Iterator[MatrixSpec]:
        for one in self._fields().values():
            if isinstance(one, MatrixSpec):
                yield one
            elif isinstance(one, Composite):
                yield from one.matrices()

    def with_matrices(self, change: Callable[[MatrixSpec], MatrixSpec]) -> Self:
        changed: dict[str, Any] = {
            name: change(one) if isinstance(one, MatrixSpec) else one.with_matrices(change)
            for name, one in self._fields().items()
            if isinstance(one, MatrixSpec | Composite)
        }
        return replace(self, **changed)

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
