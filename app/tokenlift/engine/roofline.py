"""The limits that a device sets to a step, measured on random weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from tokenlift.models.spec import ModelSpec
from tokenlift_kernels.cuda.device import Device


class Roofline(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, device: Device, spec: ModelSpec) -> "Roofline":
        """From a copy that is far larger than any cache, and a matmul of a prompt's size."""
        dtype, side = getattr(torch, spec.weight_dtype), 2 * spec.hidden_size
        source, square = (
            torch.empty(rows, side, dtype=dtype, device=device.torch_device).normal_(std=0.02)
            for rows in (4 * side, side)
        )
        target = torch.empty_like(source)
        return cls(
            2 * source.nbytes / best_s(device, lambda: target.copy_(source)),
            2 * side**3 / best_s(device, lambda: square @ square.T),
        )

    def step_s(self, spec: ModelSpec, num_requests: int, length: int) -> float:
        """The matmuls at the lower of their two limits, then the reading of the cache."""
        spec = replace(spec, tied_embeddings=True, dtype=spec.weight_dtype)
        num_products = spec.num_layer_products + spec.head.num_weights
        read_s = spec.one_row_bytes * spec.weight_reads.factor(num_requests) / self.bytes_per_s
        matmul_s = max(read_s, 2 * num_products * num_requests / self.flops_per_s)
        cache_bytes = num_requests * (length * spec.cache_bytes_per_token + spec.state_bytes)
        return matmul_s + cache_bytes / self.bytes_per_s


def best_s(device: Device, work: Callable[[], object]) -> float:
    def once_s() -> float:
        started = device.mark()
        for _ in range(4):
            work()
        return device.wait_s(started, device.mark()) / 4

    return min(once_s() for _ in range(5))
