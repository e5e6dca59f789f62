"""A layer's weights on the device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.weights import Int8Weights, Weights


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


class Stack(NamedTuple):
    """One matrix of every expert, along a first dimension."""

    weights: Tensor
    scales: Tensor | None  # if the weights are int8
    bias: Tensor | None

    def matrix(self, expert: int, dtype: torch.dtype) -> Matrix:
        scales, bias = (None if one is None else one[expert] for one in self[1:])
        return Matrix(self.weights[expert], False, False, bias, dtype, scales)


class Experts(NamedTuple):
    shape: ExpertsShape
    router: Router  # all in fp32
    up: Stack
    down: Stack


def stack_experts(
    shape: ExpertsShape,
    router: Router,
    each: Iterable[Expert],
    device: torch.device,
    dtype: torch.dtype,
) -> Experts:
    """Copies each expert to its place as it comes, so that the device never holds them twice."""

    def new_stack(weights: Weights, bias: Tensor | None) -> Stack:
        def room(like: Tensor, own_dtype: torch.dtype) -> Tensor:
            count = shape.routing.num_experts
            return torch.empty(count, *like.shape, dtype=own_dtype, device=device)

        biases = None if bias is None else room(bias, dtype)
        if isinstance(weights, Int8Weights):
            return Stack(
                room(weights.values, torch.int8), room(weights.scales, torch.float32), biases
            )
        return Stack(room(weights, dtype), None, biases)

    stacks: list[Stack] = []
    for index, expert in enumerate(each):
        matrices = (expert.up, expert.up_bias), (expert.down, expert.down_bias)
        stacks = stacks or [new_stack(*one) for one in matrices]
        for stack, (weights, bias) in zip(stacks, matrices, strict=True):
            values, scales = weights if isinstance(weights, Int8Weights) else (weights, None)
            for target, source in zip(stack, (values, scales, bias), strict=True):
                if target is not None and source is not None:
                    target[index].copy_(source)
    return Experts(shape, Router(*(one.to(device, torch.float32) for one in router)), *stacks)
