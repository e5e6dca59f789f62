"""The ops that a model is written against, and what a back end must offer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from tokenlift_kernels.state import Chunks, Masks, Samples, State

# A back end chooses these types. A model only hands them back to it.
Rows = Any  # activations, one row a token
Matrix = Any
Cache = Any


class Shape(NamedTuple):
    """Of a model, as far as it decides which kernels run."""

    hidden_size: int
    mlp_size: int
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_pages: int
    page_size: int
    num_heads: int
    head_size: int
    dtype: torch.dtype


class Ops(Protocol):
    """The ops of one pass. Each works on the tokens of the current step."""

    def embed(self, table: Matrix) -> Rows: ...

    def rms_norm(self, x: Rows, weight: torch.Tensor, epsilon: float) -> Rows: ...

    def linear(self, x: Rows, weights: Matrix, add_to: Rows | None = None) -> Rows:
        """`x @ weights.T`, or `silu(gates) * values` of a gated matrix. `add_to` is used up."""

    def attention(self, qkv: Rows, cos_sin: torch.Tensor, cache: Cache) -> Rows:
        """Rotate queries and keys, store keys and values, and attend. `qkv` is used up."""

    def select_logit_rows(self, x: Rows) -> Rows:
        """Keep the rows whose logits are wanted. Only row-wise ops may follow."""


class Result(NamedTuple):
    samples: Samples
    device_s: float = 0.0  # if the pass ran beside the host

    def wait(self) -> "Result":
        return self


class Pending(Protocol):
    """A pass that has been launched to its end."""

    def wait(self) -> Result: ...


class Sampler(Protocol):
    """Ends a pass, before the next begins. A device computes the logits while masks are built."""

    def __call__(self, masks: Masks | None = None, /) -> Pending: ...


Forward = Callable[[Ops], Rows]
Pass = Callable[[Chunks], Sampler]


class Backend(Protocol):
    name: str
    gpu_uuid: str | None
    depth: int  # the steps to keep in flight
    fallbacks: tuple[str, ...]  # the kernels that failed the check at start-up

    def state(self, num_rows: int, max_length: int, page_size: int) -> State: ...

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        """Take a norm's weights or a table of rotations, in fp32."""

    def matrix(self, weights: torch.Tensor, gated: bool = False) -> Matrix:
        """Take [outputs, inputs] weights; a gated matrix has its gates, then its values."""

    def caches(self, shape: CacheShape) -> list[Cache]:
        """Each layer's keys and values."""

    def copy_page(self, cache: Cache, source: int, target: int) -> None: ...

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        """Turn a function that returns logits into a pass that runs it and samples."""


class HostBackend:
    """What the back ends share that compute in the host's memory, while their caller waits."""

    gpu_uuid: str | None = None
    depth = 1
    fallbacks: tuple[str, ...] = ()

    def state(self, num_rows: int, max_length: int, page_size: int) -> State:
        return State(num_rows, max_length, page_size)

    def constant(self, values: torch.Tensor) -> torch.Tensor:
        return values
