"""The ops of one pass, as launches on the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.matrix import Experts, Matrix
from tokenlift_kernels.cuda.step import Attend, Attention, Step
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.recurrent import Recurrent, StateCache
from tokenlift_kernels.reference import ReferenceOps
from tokenlift_kernels.row_ops import RowOp


@dataclass
class _Hidden:
    """The residual stream, in fp32, and an addition to it that the next norm will make."""

    residual: Tensor
    delta: Tensor | None
    dtype: torch.dtype

    def take_delta(self) -> Tensor:
        delta, self.delta = self.delta, None
        return torch.zeros_like(self.residual, dtype=self.dtype) if delta is None else delta

    def summed(self) -> Tensor:
        """The residual stream itself, with the pending addition made."""
        return self.residual if self.delta is None else self.residual.add_(self.take_delta())


class DeviceOps:
    def __init__(self, kernels: Kernels, step: Step, attention: Attention) -> None:
        self._kernels = kernels
        self._step = step
        self._steps = [step.for_group(group) for group in range(len(step.slots_by_group))]
        self._attention, self._attends = attention, dict[int, Attend]()

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        step = self._step
        return (
            step.state.words.index_select(0, step.token_offsets),
            step.positions,
            step.logit_tokens,
        )

    def embed(self, table: Matrix, scale: float = 1.0, positions: Matrix | None = None) -> _Hidden:
        tokens, indices, _ = self.inputs()
        rows = table.rows(tokens)
        if scale == 1 and not positions:
            return _Hidden(torch.zeros_like(rows, dtype=torch.float32), rows, rows.dtype)
        delta = positions.rows(indices) if positions else None
        return _Hidden(scale * rows.float(), delta, rows.dtype)

    def rms_norm(self, x: _Hidden, weight: Tensor, epsilon: float) -> Tensor:
        return self._kernels.add_and_norm(x.residual, x.take_delta(), weight, epsilon, None)

    def layer_norm(self, x: _Hidden, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return self._kernels.add_and_norm(x.residual, x.take_delta(), weight, epsilon, bias)

    def apply(self, op: RowOp, x: Tensor | _Hidden) -> Tensor | _Hidden:
        rows = x.summed() if isinstance(x, _Hidden) else x
        self._kernels.row_ops[op.name](op, rows, self._step.positions)
        return x

    def linear(
        self, x: Tensor | _Hidden, weights: Matrix | list[Matrix], add_to: _Hidden | None = None
    ) -> Tensor | _Hidden:
        if isinstance(x, _Hidden):  # a block with no norm before it
            x = x.summed().to(x.dtype)
        if isinstance(weights, list):
            out = torch.cat([self._kernels.linear(x, part) for part in weights], dim=1)
        else:
            out = self._kernels.linear(x, weights)
        return out if add_to is None else self.add(out, add_to)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        return self._kernels.linear(x, head)

    def add(self, x: Tensor, add_to: Tensor | _Hidden) -> Tensor | _Hidden:
        if isinstance(add_to, Tensor):
            return add_to.add_(x)
        add_to.delta = x if add_to.delta is None else add_to.delta + x
        return add_to

    def multiply(
        self, x: Tensor, factors: Tensor | _Hidden, first_column: int = 0, is_logistic: bool = False
    ) -> Tensor:
        rows = factors.summed() if isinstance(factors, _Hidden) else factors
        return ReferenceOps.multiply(x, rows, first_column, is_logistic)

    def experts(self, x: Tensor, routed_by: Tensor, experts: Experts) -> Tensor:
        return self._kernels.experts(x, routed_by, experts)

    def recurrent(self, x: Tensor, layer: Recurrent, cache: StateCache, group: int) -> Tensor:
        return self._kernels.recurrent(x, layer, cache, self._steps[group])

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: KvCache,
        window: int = 0,
        softcap: float = 0.0,
        group: int = 0,
        sinks: Tensor | None = None,
        stores: bool = True,
    ) -> Tensor:
        num_kv_heads, head_size = cache.shape[3:]
        heads, step = qkv.unflatten(1, (-1, head_size)), self._steps[group]
        self._kernels.rotate_and_store(heads, cos_sin, step.positions, step.slots, cache, stores)
        queries = heads[:, : -2 * num_kv_heads] if stores else heads
        if group not in self._attends:  # a recurrent group needs none
            self._attends[group] = self._attention.prepare(step)
        return self._attends[group](queries, cache, window, softcap, sinks)

    def call(
        self, function: Callable[[Tensor], Tensor], x: Tensor | _Hidden, width: int | None = None
    ) -> Tensor | _Hidden:
        if isinstance(x, _Hidden):
            return _Hidden(function(x.residual + x.take_delta()), None, x.dtype)
        return function(x)

    def select_logit_rows(self, x: _Hidden) -> _Hidden:
        wanted = self._step.logit_tokens
        residual, delta = (one.index_select(0, wanted) for one in (x.residual, x.take_delta()))
        return _Hidden(residual, delta, x.dtype)
