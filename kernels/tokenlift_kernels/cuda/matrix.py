"""A layer's weights on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.weights import Int8Weights


class Matrix(NamedTuple):
    weights: Tensor
    gated: bool
    gelu: bool
    bias: Tensor | None
    dtype: torch.dtype  # of the activations
    scales: Tensor | None = None  # if the weights are int8

    def rows(self, indices: Tensor) -> Tensor:
        rows = self.weights.index_select(0, indices)
        if self.scales is None:
            return rows
        return Int8Weights(rows, self.scales.index_select(0, indices)).dequantize().to(self.dtype)
