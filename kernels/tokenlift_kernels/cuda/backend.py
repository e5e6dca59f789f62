"""The CUDA back end: memory for weights and cache, and a pass for each model."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.matrix import Experts, Matrix, on_device, stack_experts
from tokenlift_kernels.cuda.passes import GRAPH_SIZES, DevicePass
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.int8_cache import KvCache, copy_kv_page, new_cache
from tokenlift_kernels.ops import CacheShape, Forward, Pass, Shape, StateCacheShape
from tokenlift_kernels.recurrent import StateCache
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.state import ForwardBatch, State
from tokenlift_kernels.weights import Weights, with_biases

_MARGIN_BYTES = 1 << 30  # for the graphs themselves, workspaces, and gaps between allocations


class Choice(NamedTuple):
    """How one shape of model is run."""

    kernels: Kernels
    uses_graphs: bool = True


class CudaBackend:
    depth = 2

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        choices: Mapping[Shape, Choice],
        fallbacks: tuple[str, ...] = (),
    ) -> None:
        self.name = f"cuda ({device.name}, {str(dtype).removeprefix('torch.')})"
        self.gpu_uuid = device.uuid
        self.torch_device = device.torch_device
        self.fallbacks = fallbacks
        self.dtype = dtype  # of weights, activations and cache alike
        self.device = device
        self._choices = choices

    @property
    def numerics(self) -> str:
        return f"{self.name}, torch {torch.__version__}, without {self.fallbacks}"

    def give_up_graphs(self, failed: str) -> None:
        self.fallbacks += (failed,)
        self._choices = {shape: Choice(one.kernels, False) for shape, one in self._choices.items()}

    def state(
        self, num_rows: int, max_length: int, page_size: int, num_groups: int = 1
    ) -> DeviceState:
        if page_size != PAGE_SIZE:
            raise ValueError(f"the CUDA back end's pages hold {PAGE_SIZE} tokens")
        return DeviceState(self.device, num_rows, max_length, page_size, num_groups)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device.torch_device)

    def matrix(
        self,
        weights: Weights | list[Weights],
        gated: bool = False,
        gelu: bool = False,
        bias: Tensor | None = None,
    ) -> Matrix | list[Matrix]:
        there = self.torch_device, self.dtype

        def one(part: Weights, own: Tensor | None) -> Matrix:
            own = None if own is None else own.to(*there)
            return Matrix(on_device(part, *there), gated, gelu, own, self.dtype)

        if isinstance(weights, list):
            return [one(*pair) for pair in with_biases(weights, bias)]
        return one(weights, bias)

    def packed(self, pack: Callable[[], Matrix]) -> Matrix:
        return pack()

    def experts(self, shape: ExpertsShape, router: Router, each: Iterable[Expert]) -> Experts:
        return stack_experts(shape, router, each, self.torch_device, self.dtype)

    def caches(self, shape: CacheShape) -> list[KvCache]:
        """Keys, then values, of [pages, slots, heads, size]. Page 0 takes what padding writes."""
        size = (2, 1 + shape.num_pages, shape.page_size, shape.num_heads, shape.head_size)
        dtype = torch.int8 if shape.dtype == torch.int8 else self.dtype
        return [new_cache(size, dtype, self.torch_device) for _ in range(shape.num_layers)]

    def state_caches(self, shape: StateCacheShape) -> list[StateCache]:
        sizes = shape.layer, 1 + shape.num_pages, shape.page_size, self.dtype, self.torch_device
        return [StateCache.zeros(*sizes) for _ in range(shape.num_layers)]

    def copy_page(self, cache: KvCache | StateCache, source: int, target: int) -> None:
        if isinstance(cache, StateCache):
            cache.copy_page(1 + source, 1 + target)
        else:
            copy_kv_page(cache, 1 + source, 1 + target)

    def record(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> Pass:
        run = self._eager(forward, state, max_tokens, shape)
        if self._choices[shape].uses_graphs:
            run.capture()
        return run

    def cache_room(self, trials: list[tuple[Forward, Shape]], state: State, max_tokens: int) -> int:
        """The bytes that are left for caches, after each model has run the largest step."""
        chunks = _largest_step(state, max_tokens)
        self.device.release_unused()
        before = self.device.free_bytes()
        for forward, shape in trials:
            self._eager(forward, state, max_tokens, shape)(chunks)().wait()
        after = self.device.free_bytes()
        self.device.release_unused()
        # Graphs keep their own memory, beside that of the steps that are too large for them.
        for_graphs = (before - after) * min(GRAPH_SIZES[-1], max_tokens) // max_tokens
        return after - for_graphs - _MARGIN_BYTES

    def _eager(self, forward: Forward, state: State, max_tokens: int, shape: Shape) -> DevicePass:
        assert isinstance(state, DeviceState)
        return DevicePass(
            self.device,
            self._choices[shape].kernels,
            forward,
            state,
            max_tokens,
            shape.recurrent is not None,
        )


def _largest_step(state: State, max_tokens: int) -> ForwardBatch:
    """At the end of the longest contexts, with logits for every token, all in the spare page."""
    num_rows, length = len(state.tokens), state.tokens.shape[1] - 1
    chunks = []
    for row in range(min(num_rows, -(-max_tokens // length))):
        count = min(length, max_tokens - row * length)
        state.write_sampling(row, key=0, prompt_length=length)
        chunks.append((row, length - count, count, count))
    return ForwardBatch(chunks)
