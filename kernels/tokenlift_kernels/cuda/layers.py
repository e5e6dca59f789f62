"""The ops of one pass, as launches on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.step import Attend, Step


class Matrix(NamedTuple):
    weights: Tensor
    gated: bool


@dataclass
class _Hidden:
    """The residual stream, in fp32, and an addition to it that the next norm will make."""

    residual: Tensor
    delta: Tensor | None
    dtype: torch.dtype

    def take_delta(self) -> Tensor:
        delta, self.delta = self.delta, None
        return torch.zeros_like(self.residual, dtype=self.dtype) if delta is None else delta


class DeviceOps:
    def __init__(self, kernels: Kernels, step: Step, attend: Attend) -> None:
        self._kernels = kernels
        self._step = step
        self._attend = attend

    def embed(self, table: Matrix) -> _Hidden:
        tokens = self._step.state.words.index_select(0, self._step.token_words)
        rows = table.weights.index_select(0, tokens)
        return _Hidden(torch.zeros_like(rows, dtype=torch.float32), rows, rows.dtype)

    def rms_norm(self, x: _Hidden, weight: Tensor, epsilon: float) -> Tensor:
        return self._kernels.add_and_norm(x.residual, x.take_delta(), weight, epsilon)

    def linear(self, x: Tensor, weights: Matrix, add_to: _Hidden | None = None) -> Tensor | _Hidden:
        out = functional.linear(x, weights.weights)
        if weights.gated:
            out = self._kernels.activate(out)
        if add_to is None:
            return out
        add_to.delta = out if add_to.delta is None else add_to.delta + out
        return add_to

    def attention(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor) -> Tensor:
        num_kv_heads, head_size = cache.shape[3:]
        heads, step = qkv.unflatten(1, (-1, head_size)), self._step
        self._kernels.rotate_and_store(heads, cos_sin, step.positions, step.slots, cache)
        return self._attend(heads[:, : -2 * num_kv_heads], cache)

    def select_logit_rows(self, x: _Hidden) -> _Hidden:
        wanted = self._step.logit_tokens
        residual, delta = (one.index_select(0, wanted) for one in (x.residual, x.take_delta()))
        return _Hidden(residual, delta, x.dtype)
