"""A layer's weights on the device."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.cuda.codes import Codes, lay_out
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.weights import Weights


class Matrix(NamedTuple):
    weights: Tensor | Codes
    gated: bool
    gelu: bool
    bias: Tensor | None
    dtype: torch.dtype  # of the activations

    def rows(self, indices: Tensor) -> Tensor:
        if isinstance(self.weights, Codes):
            return self.weights.rows(indices).to(self.dtype)
        return self.weights.index_select(0, indices)


class Stack(NamedTuple):
    """One matrix of every expert. Each of its tensors has them along a first dimension."""

    weights: Tensor | Codes
    bias: Tensor | None

    def matrix(self, expert: int, dtype: torch.dtype) -> Matrix:
        weights, bias = self.changed(lambda tensor: tensor[expert])
        return Matrix(weights, False, False, bias, dtype)

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Stack":
        weights, bias = self.weights, None if self.bias is None else change(self.bias)
        if isinstance(weights, Tensor):
            return Stack(change(weights), bias)
        return Stack(
            weights._replace(data=change(weights.data), factors=change(weights.factors)), bias
        )

    def tensors(self) -> list[Tensor]:
        weights = self.weights
        own = [weights] if isinstance(weights, Tensor) else [weights.data, weights.factors]
        return own if self.bias is None else [*own, self.bias]


class Experts(NamedTuple):
    shape: ExpertsShape
    router: Router  # all in fp32
    up: Stack
    down: Stack


def on_device(weights: Weights, device: torch.device, dtype: torch.dtype) -> Tensor | Codes:
    if isinstance(weights, Tensor):
        return weights.to(device, dtype).contiguous()
    return lay_out(weights.to(device), dtype)


def stack_experts(
    shape: ExpertsShape,
    router: Router,
    each: Iterable[Expert],
    device: torch.device,
    dtype: torch.dtype,
) -> Experts:
    """Copies each expert to its place as it comes, so that the device never holds them twice."""

    def room(like: Tensor) -> Tensor:
        return like.new_empty(shape.routing.num_experts, *like.shape)

    stacks: list[Stack] = []
    for index, expert in enumerate(each):
        matrices = [
            Stack(
                on_device(weights, device, dtype), None if bias is None else bias.to(device, dtype)
            )
            for weights, bias in [(expert.up, expert.up_bias), (expert.down, expert.down_bias)]
        ]
        stacks = stacks or [one.changed(room) for one in matrices]
        for stack, own in zip(stacks, matrices, strict=True):
            for target, source in zip(stack.tensors(), own.tensors(), strict=True):
                target[index].copy_(source)
    return Experts(shape, Router(*(one.to(device, torch.float32) for one in router)), *stacks)
