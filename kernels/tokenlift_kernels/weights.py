"""A matrix's weights, dense or quantized, which mean the same to every back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.weight_types import Code, group_within

_WEIGHTS_AT_ONCE = 1 << 17  # their copy in fp32 stays in a processor's cache
_WEIGHTS_AT_ONCE_ON_A_GPU = 1 << 24


class Plane(NamedTuple):
    """A number for each group of each output's inputs."""

    values: Tensor  # [outputs, groups]
    group: int

    def at(self, inputs: Tensor) -> Tensor:
        return self.values.index_select(1, inputs // self.group)


@dataclass(frozen=True)
class Quantized:
    """A weight is `scale * step * (level - zero) - minimum * minimum_step`.

    Its level is what its code stands for. That one formula holds every format that we read, with
    no rounding. Steps are int8, and count as 1 where there are none.
    """

    code: Code
    codes: Tensor  # [outputs, inputs], a byte each
    zero: int
    scales: Plane
    steps: Plane | None = None
    minimums: Plane | None = None
    minimum_steps: Plane | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def planes(self) -> dict[str, Plane | None]:
        names = "scales", "steps", "minimums", "minimum_steps"
        return {name: getattr(self, name) for name in names}

    @property
    def group(self) -> int:
        """The longest run of inputs in which no plane changes."""
        return min(plane.group for plane in self.planes.values() if plane)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> "Quantized":
        return self.changed(self.codes[outputs], lambda one: Plane(one.values[outputs], one.group))

    def to(self, device: torch.device) -> "Quantized":
        moved = self.codes.to(device)
        return self.changed(moved, lambda one: Plane(one.values.to(device), one.group))

    def factors(self, group: int) -> tuple[Tensor, Tensor | None]:
        """For groups of that size, in fp32: a weight is `first * (level - zero) - second`."""
        inputs = torch.arange(0, self.shape[1], group, device=self.codes.device)

        def product(plane: Plane, steps: Plane | None) -> Tensor:
            return plane.at(inputs).float() * (steps.at(inputs) if steps else 1)

        minimums = product(self.minimums, self.minimum_steps) if self.minimums else None
        return product(self.scales, self.steps), minimums

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        out, group = self.codes.new_empty(self.shape, dtype=dtype), min(self.group, self.shape[1])
        for own in some_outputs(self.codes):
            scales, minimums = (part := self[own]).factors(group)
            wide = in_groups(levels(self.code, part.codes) - self.zero, group) * scales[:, :, None]
            wide = wide if minimums is None else wide - minimums[:, :, None]
            out[own] = wide.flatten(1)[:, : self.shape[1]]
        return out

    def changed(self, codes: Tensor, change: Callable[[Plane], Plane]) -> "Quantized":
        others = (one and change(one) for one in (self.steps, self.minimums, self.minimum_steps))
        return Quantized(self.code, codes, self.zero, change(self.scales), *others)


Weights = Tensor | Quantized  # [outputs, inputs]; a plain tensor is dense


def levels(code: Code, codes: Tensor) -> Tensor:
    """What each code stands for, in fp32."""
    if code == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if code == "fp4":  # its bits, moved into a half's fields, are its value times 2^-14
        bits = codes.to(torch.int16)
        return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 2**14
    return codes.float()


def dense(weights: Weights, dtype: torch.dtype = torch.float32) -> Tensor:
    """Dense weights stay as they are."""
    return weights if isinstance(weights, Tensor) else weights.dequantize(dtype)


def input_runs(weights: Weights, starts: Sequence[int], size: int) -> Weights:
    """The runs of `size` inputs from each of `starts`, which are multiples of that size."""
    if isinstance(weights, Tensor):
        runs = [weights[:, start : start + size] for start in starts]
        return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)

    def cut(plane: Plane) -> Plane:
        if (group := group_within(plane.group, size)) > size:  # one number serves a whole output
            return plane
        firsts = torch.tensor(starts)[:, None] + torch.arange(0, size, group)
        return Plane(plane.at(firsts.flatten()), group)

    return weights.changed(dense(input_runs(weights.codes, starts, size)), cut)


def input_slice(weights: Weights, inputs: slice) -> Weights:
    """All inputs, or one of equal shares."""
    own = range(weights.shape[1])[inputs]
    return weights if len(own) == weights.shape[1] else input_runs(weights, [own.start], len(own))


def assemble(parts: Iterable[Weights], num_outputs: int) -> Weights:
    """The outputs of weights of one type, one after another. It holds one part at a time."""
    whole, end = None, 0
    for part in parts:
        if whole is None and len(part) == num_outputs:
            return part
        if whole is None:
            whole = _room(part, num_outputs)
        for target, source in zip(_tensors(whole), _tensors(part), strict=True):
            target[end : end + len(part)] = source
        end += len(part)
    assert whole is not None and end == num_outputs
    return whole


def _room(like: Weights, num_outputs: int) -> Weights:
    def room(tensor: Tensor) -> Tensor:
        return tensor.new_empty(num_outputs, tensor.shape[1])

    if isinstance(like, Tensor):
        return room(like)
    return like.changed(room(like.codes), lambda plane: Plane(room(plane.values), plane.group))


def _tensors(weights: Weights) -> list[Tensor]:
    if isinstance(weights, Tensor):
        return [weights]
    return [weights.codes, *(plane.values for plane in weights.planes.values() if plane)]


def with_biases(parts: list[Weights], bias: Tensor | None) -> list[tuple[Weights, Tensor | None]]:
    """Each part of a matrix, with its own share of the bias."""
    if bias is None:
        return [(part, None) for part in parts]
    return list(zip(parts, bias.split([len(part) for part in parts]), strict=True))


def zeros_like(weights: Weights, num_outputs: int) -> Weights:
    zeros = _room(weights, num_outputs)
    for tensor in _tensors(zeros):
        tensor.view(torch.uint8).zero_()
    return zeros


def in_groups(weights: Tensor, group: int) -> Tensor:
    """[outputs, groups, inputs of the group], padded with zeros."""
    if num_missing := -weights.shape[1] % group:
        weights = functional.pad(weights, (0, num_missing))
    return weights.reshape(len(weights), weights.shape[1] // group, group)


def some_outputs(weights: Tensor) -> Iterator[slice]:
    """Few enough at a time that their copies in fp32 don't matter."""
    at_once = _WEIGHTS_AT_ONCE if weights.is_cpu else _WEIGHTS_AT_ONCE_ON_A_GPU
    count = max(1, at_once // weights.shape[1])
    return (slice(first, first + count) for first in range(0, len(weights), count))


def fp32_chunks(weights: Tensor, group: int) -> Iterator[tuple[slice, Tensor]]:
    """Some outputs at a time, and a copy of their groups in fp32."""
    for own in some_outputs(weights):
        yield own, in_groups(weights[own], group).to(torch.float32, copy=True)
