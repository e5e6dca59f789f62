"""Ops that change each token's row in place: the declaration of each, with its reference.

A new one needs a class here and an entry in `csrc/ops/row_ops.h`. On a GPU its reference runs as
it is, unless `cuda/fused.py` has a function of the op's name. The start-up check and the kernels'
tests take their cases from `examples`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tokenlift_kernels.ops import Shape

EXAMPLE_POSITIONS = 16  # the positions of an example's rows are below this
Random = Callable[..., Tensor]  # from sizes to a tensor of normal values, in fp32


@dataclass(frozen=True)
class RowOp(ABC):
    """A subclass is a dataclass of numbers, and of at most one 2-D tensor in fp32."""

    name: ClassVar[str]

    @abstractmethod
    def reference(self, x: Tensor, positions: Tensor) -> None:
        """Changes `x` in plain torch, on any device, and without waiting for that device."""

    @classmethod
    @abstractmethod
    def examples(cls, shape: "Shape", random: Random) -> Iterator[tuple[Self, int]]:
        """The op as a model of this shape might use it, each time with the width of its rows."""


@dataclass(frozen=True)
class NormParts(RowOp):
    """An RMS norm of each of some adjacent parts of a row, such as its query and key heads."""

    name = "norm_parts"
    weights: Tensor  # [parts, size]
    epsilon: float
    first_column: int = 0

    def reference(self, x: Tensor, positions: Tensor) -> None:
        parts = x.narrow(1, self.first_column, self.weights.numel())
        parts = parts.unflatten(1, self.weights.shape)
        wide = parts.float()
        mean_squares = wide.square().mean(-1, keepdim=True)
        parts.copy_(wide * torch.rsqrt(mean_squares + self.epsilon) * self.weights)

    @classmethod
    def examples(cls, shape: "Shape", random: Random) -> Iterator[tuple[Self, int]]:
        size, num_heads, num_kv_heads = shape.head_size, shape.num_heads, shape.num_kv_heads
        yield cls(random(num_heads + num_kv_heads, size), 1.0), shape.qkv_width
        yield cls(random(1, num_kv_heads * size), 1.0, num_heads * size), shape.qkv_width
        yield cls(random(1, shape.hidden_size), 1.0), shape.hidden_size


@dataclass(frozen=True)
class Softcap(RowOp):
    """Squeezes values smoothly into a range: `cap * tanh(x / cap)`."""

    name = "softcap"
    cap: float

    def reference(self, x: Tensor, positions: Tensor) -> None:
        x.div_(self.cap).tanh_().mul_(self.cap)

    @classmethod
    def examples(cls, shape: "Shape", random: Random) -> Iterator[tuple[Self, int]]:
        yield cls(1.5), shape.vocab_size


@dataclass(frozen=True)
class ScaleByPosition(RowOp):
    """Multiplies a row's first columns by a factor that depends on its token's position."""

    name = "scale_by_position"
    factors: Tensor  # [positions, 1]
    num_columns: int

    def reference(self, x: Tensor, positions: Tensor) -> None:
        x[:, : self.num_columns].mul_(self.factors.index_select(0, positions))

    @classmethod
    def examples(cls, shape: "Shape", random: Random) -> Iterator[tuple[Self, int]]:
        yield cls(random(EXAMPLE_POSITIONS, 1), shape.num_heads * shape.head_size), shape.qkv_width


@dataclass(frozen=True)
class Scale(RowOp):
    name = "scale"
    factor: float

    def reference(self, x: Tensor, positions: Tensor) -> None:
        x.mul_(self.factor)

    @classmethod
    def examples(cls, shape: "Shape", random: Random) -> Iterator[tuple[Self, int]]:
        yield cls(0.3), shape.hidden_size


ROW_OPS = {op.name: op for op in RowOp.__subclasses__()}
