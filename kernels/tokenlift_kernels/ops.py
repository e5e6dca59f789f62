"""The ops that a model is written against, and what a back end must offer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.recurrent import Recurrent
from tokenlift_kernels.row_ops import RowOp
from tokenlift_kernels.shapes import ExpertsShape, RecurrentShape
from tokenlift_kernels.state import ForwardBatch, Masks, Samples, State
from tokenlift_kernels.weight_types import WeightType
from tokenlift_kernels.weights import Weights

# A back end chooses these types. A model only hands them back to it.
Rows = Any  # activations, one row a token
Matrix = Any
Experts = Any
Cache = Any


class Shape(NamedTuple):
    """The sizes and features of a model that decide which kernels run."""

    hidden_size: int
    mlp_size: int
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    is_gated: bool = True
    has_gelu: bool = False
    has_layer_norm: bool = False
    row_ops: tuple[str, ...] = ()  # the names of those that it uses
    has_window: bool = False
    has_softcap: bool = False
    weight_types: tuple[WeightType, ...] = ()  # of its quantized matrices
    is_eager: bool = False  # it is written against EagerOps
    has_sinks: bool = False
    has_shared_kv: bool = False  # some layers attend to another's keys and values
    other_heads: tuple[tuple[int, int], ...] = ()  # num_kv_heads and head_size, where they differ
    experts: ExpertsShape | None = None
    recurrent: RecurrentShape | None = None
    has_int8_cache: bool = False
    expert_types: tuple[WeightType | None, ...] = (None,)  # None is dense

    @property
    def by_heads(self) -> list["Shape"]:
        """A shape for each kind of head that its attention layers have."""
        kinds = (self.num_kv_heads, self.head_size), *self.other_heads
        return [self._replace(num_kv_heads=n, head_size=size, other_heads=()) for n, size in kinds]

    @property
    def qkv_width(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_size


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_pages: int
    page_size: int
    num_heads: int
    head_size: int
    dtype: torch.dtype  # in int8, each head of each token has a scale


@dataclass(frozen=True)
class StateCacheShape:
    num_layers: int
    num_pages: int
    page_size: int
    layer: RecurrentShape
    dtype: torch.dtype  # of all but the states and the decays


class Attending(Protocol):
    def attention(
        self,
        qkv: Rows,
        cos_sin: torch.Tensor,
        cache: Cache,
        window: int = 0,
        softcap: float = 0.0,
        group: int = 0,
        sinks: torch.Tensor | None = None,
        stores: bool = True,
    ) -> Rows:
        """Rotates queries and keys, stores keys and values, and attends. It overwrites `qkv`.

        A query sees `window` keys, its own included. Scores become `softcap * tanh(s / softcap)`.
        `group` picks the page table. Pages before the window may be freed, and hold anything.
        `sinks` gives each head the score of one more key, whose value is zero. Without `stores`,
        `qkv` has only queries, and an earlier layer has filled the cache.
        """


class Ops(Attending, Protocol):
    """The ops of one pass. Each works on the tokens of the current step."""

    def embed(self, table: Matrix, scale: float = 1.0, positions: Matrix | None = None) -> Rows:
        """Each token's row of the table, scaled, plus its position's row of the other."""

    def rms_norm(self, x: Rows, weight: torch.Tensor, epsilon: float) -> Rows: ...

    def layer_norm(
        self, x: Rows, weight: torch.Tensor, bias: torch.Tensor, epsilon: float
    ) -> Rows: ...

    def apply(self, op: RowOp, x: Rows) -> Rows:
        """Overwrites `x`. An op that reads positions must come before `select_logit_rows`."""

    def linear(self, x: Rows, weights: Matrix, add_to: Rows | None = None) -> Rows:
        """`x @ weights.T`, with the matrix's bias and activation. It may overwrite `add_to`."""

    def logits(self, x: Rows, head: Matrix) -> Rows:
        """As `linear`. An error here goes straight into logprobs, so `x` may keep more bits."""

    def add(self, x: Rows, add_to: Rows) -> Rows: ...

    def multiply(
        self, x: Rows, factors: Rows, first_column: int = 0, is_logistic: bool = False
    ) -> Rows:
        """Overwrites `x`. It takes as many columns of `factors` as `x` has, or their only one.

        With `is_logistic`, the factors go through a sigmoid first.
        """

    def experts(self, x: Rows, routed_by: Rows, experts: Experts) -> Rows:
        """For each row of `x`, the weighted sum of the experts that `routed_by` chooses."""

    def recurrent(self, x: Rows, layer: Recurrent, cache: Cache, group: int) -> Rows:
        """The gated delta rule of `recurrent.py`, from its convolution to its gated norm."""

    def select_logit_rows(self, x: Rows) -> Rows:
        """Keep the rows whose logits are wanted. Only row-wise ops may follow."""

    def call(
        self, function: Callable[[torch.Tensor], torch.Tensor], x: Rows, width: int | None = None
    ) -> Rows:
        """Run a torch function of all rows. Its result has `width` columns, or as many as `x`.

        It may overwrite `x`. After `select_logit_rows`, this can only be the last op.
        """


class EagerOps(Attending, Protocol):
    """For a model that computes with torch, and is called at each step. Its Rows are tensors."""

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The step's tokens, their positions, and the indices of those whose logits are wanted."""


class Result(NamedTuple):
    samples: Samples
    device_s: float = 0.0  # if the pass ran beside the host

    def wait(self) -> "Result":
        return self


class Pending(Protocol):
    """A pass that has been launched to its end."""

    def wait(self) -> Result: ...


class Sampler(Protocol):
    """Call it before the next pass, to launch sampling.

    On a GPU, the forward pass runs while the host builds the masks.
    """

    def __call__(self, masks: Masks | None = None, /) -> Pending: ...


Forward = Callable[[Any], Rows]  # from Ops, or EagerOps, to the logits
Pass = Callable[[ForwardBatch], Sampler]


class Backend(Protocol):
    name: str
    gpu_uuid: str | None
    torch_device: torch.device
    depth: int  # the steps to keep in flight
    fallbacks: tuple[str, ...]  # the kernels that failed the check at start-up

    @property
    def numerics(self) -> str:
        """Differs between two back ends whose results may differ in a bit."""

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype to which it converts all dense weights, or None if it keeps each one's."""

    def state(
        self, num_rows: int, max_length: int, page_size: int, num_groups: int = 1
    ) -> State: ...

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Take a norm's weights or a RoPE table, in fp32."""

    def matrix(
        self,
        weights: Weights | list[Weights],
        gated: bool = False,
        gelu: bool = False,
        bias: torch.Tensor | None = None,
    ) -> Matrix:
        """Lay [outputs, inputs] weights out for `linear` and `embed`.

        A gated matrix has its gates, then its values, and gives `silu(gates) * values`.
        GELU, in its form with tanh, takes SiLU's place or, without gates, acts on each output.
        A list has the parts of an up projection with no gates, whose types differ.
        """

    def packed(self, pack: Callable[[], Matrix]) -> Matrix:
        """Call `pack`, which reads weights for `matrix`, unless an earlier start saved them."""

    def experts(self, shape: ExpertsShape, router: Router, each: Iterable[Expert]) -> Experts:
        """Lay one layer's experts out, one at a time."""

    def caches(self, shape: CacheShape) -> list[Cache]:
        """Each layer's keys and values."""

    def state_caches(self, shape: StateCacheShape) -> list[Cache]:
        """Each recurrent layer's pages."""

    def copy_page(self, cache: Cache, source: int, target: int) -> None: ...

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        """Turn a function that returns logits into a pass that runs it and samples."""


class HostBackend:
    """The base of back ends that compute in host memory, and return when the pass is done."""

    gpu_uuid: str | None = None
    torch_device = torch.device("cpu")
    dtype: torch.dtype | None = None
    depth = 1
    fallbacks: tuple[str, ...] = ()

    def state(self, num_rows: int, max_length: int, page_size: int, num_groups: int = 1) -> State:
        return State(num_rows, max_length, page_size, num_groups)

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        return values
