"""The native back end: a pass is recorded once, then replayed in one call without the GIL."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from tokenlift_kernels import _native
from tokenlift_kernels.memory import Arena
from tokenlift_kernels.ops import CacheShape, Forward, HostBackend, Pass, Result, Shape
from tokenlift_kernels.state import SAMPLE, Chunks, Masks, State

_FORMATS = {
    torch.float32: _native.Format.float32,
    torch.float16: _native.Format.float16,
    torch.bfloat16: _native.Format.bfloat16,
}
# One cache line between rows, so that rows of a power-of-two width fall into different cache sets.
_ROW_GAP = 16

Floats = NDArray[np.float32]


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _native.instruction_sets()


class CpuBackend(HostBackend):
    def __init__(
        self,
        num_threads: int,
        instruction_set: str | None = None,
        allocate: Callable[[int], NDArray[np.uint8]] | None = None,
    ) -> None:
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu ({instruction_set}, {num_threads} thread{'s' * (num_threads > 1)})"
        self._processor = _native.Processor(instruction_set, num_threads)
        self._allocate = allocate or Arena()

    def matrix(self, weights: torch.Tensor, gated: bool = False) -> _native.Matrix:
        source = weights.contiguous().view(torch.uint8).numpy()
        into = self._allocate(self._processor.padded(source.shape[0]) * source.shape[1])
        return _native.Matrix(self._processor, into, source, _FORMATS[weights.dtype], gated)

    def caches(self, shape: CacheShape) -> list[_native.Cache]:
        # A page's layers lie together, so that a new page touches one huge page, not one a layer.
        head_bytes = 2 * shape.page_size * shape.head_size * shape.dtype.itemsize
        layer_bytes = shape.num_heads * head_bytes
        # An odd number of heads apart, a head's pages spread over all of a cache's sets.
        page_bytes = (shape.num_layers * shape.num_heads | 1) * head_bytes
        pages = self._allocate(shape.num_pages * page_bytes).reshape(shape.num_pages, page_bytes)
        layout = _FORMATS[shape.dtype], shape.num_heads, shape.head_size, shape.page_size
        return [
            _native.Cache(pages[:, layer * layer_bytes : (layer + 1) * layer_bytes], *layout)
            for layer in range(shape.num_layers)
        ]

    def copy_page(self, cache: _native.Cache, source: int, target: int) -> None:
        cache.copy_page(source, target)

    def record(
        self, forward: Forward, state: State, max_tokens: int, shape: Shape | None = None
    ) -> Pass:
        def new_buffer(width: int) -> Floats:
            stride = self._processor.padded(width) + _ROW_GAP
            memory = self._allocate(4 * max_tokens * stride).view(np.float32)
            return memory.reshape(max_tokens, stride)[:, :width]

        program = _native.Program(
            self._processor, state.tokens, state.page_table, _bytes_of(state.sampling)
        )
        logits = forward(_Recorder(program, new_buffer))
        samples = np.zeros(max_tokens, SAMPLE)
        program.sample(_bytes_of(samples), logits.array)

        def run(chunks: Chunks, masks: Masks | None = None) -> Result:
            num_samples = program.run(chunks, state.abandon, masks)
            state.check_not_abandoned()
            return Result(samples[:num_samples].copy())

        return lambda chunks: partial(run, chunks)  # nothing could overlap, so it stays one call


def _bytes_of(records: NDArray[np.void]) -> NDArray[np.uint8]:
    return records.view(np.uint8).reshape(len(records), -1)


class _Rows:
    """A buffer on loan. Once the model drops it, later ops reuse it, so few buffers stay hot."""

    def __init__(self, array: Floats, free: list[Floats]) -> None:
        self.array = array
        self.width: int = array.shape[1]
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.array)


class _Recorder:
    def __init__(self, program: _native.Program, new_buffer: Callable[[int], Floats]) -> None:
        self._program = program
        self._new_buffer = new_buffer
        self._free_by_width: dict[int, list[Floats]] = defaultdict(list)

    def _rows(self, width: int) -> _Rows:
        free = self._free_by_width[width]
        return _Rows(free.pop() if free else self._new_buffer(width), free)

    def embed(self, table: _native.Matrix) -> _Rows:
        out = self._rows(table.num_inputs)
        self._program.embed(out.array, table)
        return out

    def rms_norm(self, x: _Rows, weight: torch.Tensor, epsilon: float) -> _Rows:
        out = self._rows(x.width)
        self._program.rms_norm(out.array, x.array, weight.numpy(), epsilon)
        return out

    def linear(self, x: _Rows, weights: _native.Matrix, add_to: _Rows | None = None) -> _Rows:
        out = add_to or self._rows(weights.num_outputs)
        self._program.linear(out.array, x.array, weights, add_to is not None)
        return out

    def attention(self, qkv: _Rows, cos_sin: torch.Tensor, cache: _native.Cache) -> _Rows:
        out = self._rows(qkv.width - 2 * cache.width)
        self._program.attention(out.array, qkv.array, cos_sin.numpy(), cache)
        return out

    def select_logit_rows(self, x: _Rows) -> _Rows:
        out = self._rows(x.width)
        self._program.select_logit_rows(out.array, x.array)
        return out
