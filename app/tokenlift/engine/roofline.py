"""The limits that a device sets to a step, measured on random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tokenlift.models.architecture import Architecture
from tokenlift_kernels.cuda.device import Device


class RandomWeights:
    def __init__(self, spec: Architecture, device: Device) -> None:
        self._dtype, self._device = getattr(torch, spec.weight_dtype), device.torch_device
        self._are_tied = spec.tied_embeddings

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> torch.Tensor:
        size = [len(range(length)[own]) for length, own in zip(shape, index, strict=True)]
        return self.matrix(*size) if len(size) == 2 else torch.ones(size)

    def has_own_head(self) -> bool:
        return not self._are_tied

    def matrix(self, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=self._dtype, device=self._device).normal_(std=0.02)

    def module(self, dtype: torch.dtype) -> torch.nn.Module:
        raise ValueError("random weights are for the native families")


class Roofline(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, device: Device, spec: Architecture) -> "Roofline":
        """From a copy that is far larger than any cache, and a matmul of a prompt's size."""
        weights, side = RandomWeights(spec, device), 2 * spec.hidden_size
        source, square = (weights.matrix(rows, side) for rows in (4 * side, side))
        target = torch.empty_like(source)
        return cls(
            2 * source.nbytes / best_s(device, lambda: target.copy_(source)),
            2 * side**3 / best_s(device, lambda: square @ square.T),
        )

    def step_s(self, spec: Architecture, num_requests: int, length: int) -> float:
        """The matmuls at the lower of their two limits, then the reading of the cache."""
        num_weights = spec.num_layer_weights + spec.num_output_weights
        read_s = spec.bytes_per_weight / self.bytes_per_s
        matmul_s = num_weights * max(read_s, 2 * num_requests / self.flops_per_s)
        cache_bytes = num_requests * length * spec.num_cached_values * spec.bytes_per_float
        return matmul_s + cache_bytes / self.bytes_per_s


def best_s(device: Device, work: Callable[[], object]) -> float:
    def once_s() -> float:
        started = device.mark()
        for _ in range(4):
            work()
        return device.wait_s(started, device.mark()) / 4

    return min(once_s() for _ in range(5))
