"""Times the engine's steps on random weights, and the limits that the device sets to them."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from tokenlift.engine.engine import Engine
from tokenlift.models.architecture import Architecture
from tokenlift.protocol import Request, Sampling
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
            2 * source.nbytes / _best_s(device, lambda: target.copy_(source)),
            2 * side**3 / _best_s(device, lambda: square @ square.T),
        )

    def step_s(self, spec: Architecture, num_requests: int, length: int) -> float:
        """The matmuls at the lower of their two limits, then the reading of the cache."""
        num_weights = spec.num_layer_weights + spec.num_output_weights
        read_s = spec.bytes_per_weight / self.bytes_per_s
        matmul_s = num_weights * max(read_s, 2 * num_requests / self.flops_per_s)
        cache_bytes = num_requests * length * spec.num_cached_values * spec.bytes_per_float
        return matmul_s + cache_bytes / self.bytes_per_s


class Timing(NamedTuple):
    prompt_tokens_per_s: float
    step_s: float


def time_steps(
    engine: Engine, vocab_size: int, num_requests: int, length: int, num_steps: int
) -> Timing:
    """By the host's clock, for steps whose contexts are `length` on average.

    The engine must batch statically, so that all the requests decode in each step.
    """
    dice, num_untimed = random.Random(0), 2
    prompt_length = length - num_untimed - num_steps // 2
    for seed in range(num_requests):
        sampling = Sampling(num_steps + 2 * num_untimed, seed=seed, temperature=0.8, top_p=0.95)
        engine.add(Request(str(seed), dice.choices(range(vocab_size), k=prompt_length), sampling))

    def step() -> int:
        progress = engine.step()
        if errors := [one.error for one in progress if one.finish == "error"]:
            raise ArithmeticError(errors[0])
        return len(progress)

    started, num_begun = time.perf_counter(), 0
    while num_begun < num_requests:
        num_begun += step()
    prompts_s = time.perf_counter() - started
    step()
    started = time.perf_counter()
    num_tokens = sum(step() for _ in range(num_steps))
    step_s = (time.perf_counter() - started) * num_requests / num_tokens
    while engine.has_work:
        step()
    return Timing(num_requests * prompt_length / prompts_s, step_s)


def _best_s(device: Device, work: Callable[[], object]) -> float:
    def once_s() -> float:
        started = device.mark()
        for _ in range(4):
            work()
        return device.wait_s(started, device.mark()) / 4

    return min(once_s() for _ in range(5))
