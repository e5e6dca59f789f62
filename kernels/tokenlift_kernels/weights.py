"""The types that a matrix's weights can have, which mean the same to every back end."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Inputs that share a scale, as in kernels.h. One scale for a whole output doubles the error.
GROUP_INPUTS = 128
_WEIGHTS_AT_ONCE = 1 << 17  # their copy in fp32 stays in a processor's cache
_WEIGHTS_AT_ONCE_ON_A_GPU = 1 << 24


class Int8Weights(NamedTuple):
    values: Tensor  # [outputs, inputs], from -127 to 127
    scales: Tensor  # [outputs, groups of inputs], in fp32

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> Tensor:
        wide = in_groups(self.values) * self.scales.unsqueeze(2)
        return wide.flatten(1)[:, : self.values.shape[1]]


Weights = Tensor | Int8Weights  # [outputs, inputs]; a plain tensor is dense


def in_groups(weights: Tensor) -> Tensor:
    """[outputs, groups, inputs of the group], padded with zeros."""
    if num_missing := -weights.shape[1] % GROUP_INPUTS:
        weights = functional.pad(weights, (0, num_missing))
    return weights.reshape(len(weights), -1, GROUP_INPUTS)


def fp32_chunks(weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some outputs at a time, and a copy of their groups in fp32."""
    at_once = _WEIGHTS_AT_ONCE_ON_A_GPU if weights.is_cuda else _WEIGHTS_AT_ONCE
    count = max(1, at_once // weights.shape[1])
    for first in range(0, len(weights), count):
        own = slice(first, first + count)
        yield own, in_groups(weights[own]).to(torch.float32, copy=True)


def quantize(weights: Tensor) -> Int8Weights:
    """A group with a weight that isn't finite gets a scale that isn't either."""
    num_outputs, num_inputs = weights.shape
    values = weights.new_empty(weights.shape, dtype=torch.int8)
    scales = weights.new_empty(num_outputs, -(-num_inputs // GROUP_INPUTS), dtype=torch.float32)
    for own, wide in fp32_chunks(weights):
        scales[own] = wide.abs().amax(2).clamp_(min=1e-30) / 127
        values[own] = wide.div_(scales[own].unsqueeze(2)).round_().flatten(1)[:, :num_inputs]
    return Int8Weights(values, scales)
