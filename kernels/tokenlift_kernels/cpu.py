"""The native back end: a pass is recorded once, then replayed in one call without the GIL."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from tokenlift_kernels import _native
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.memory import Arena
from tokenlift_kernels.ops import (
    CacheShape,
    Forward,
    HostBackend,
    Pass,
    Result,
    Shape,
    StateCacheShape,
)
from tokenlift_kernels.recording import Eager, Floats, Recorder
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.state import SAMPLE, ForwardBatch, Masks, State
from tokenlift_kernels.weights import GROUP_INPUTS, Int8Weights, Weights, fp32_chunks, in_groups

_FORMATS = {
    torch.float32: _native.Format.float32,
    torch.float16: _native.Format.float16,
    torch.bfloat16: _native.Format.bfloat16,
}
# One cache line between rows, so that rows of a power-of-two width fall into different cache sets.
_ROW_GAP = 16


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _native.instruction_sets()


class CpuBackend(HostBackend):
    def __init__(
        self,
        num_threads: int,
        instruction_set: str | None = None,
        allocate: Callable[[int], NDArray[np.uint8]] | None = None,
        multiplies_in_bfloat16: bool = False,
        multiplies_in_int16: bool = False,
    ) -> None:
        """The last two are for 16-bit weights, and apply where the processor has such products."""
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu ({instruction_set}, {num_threads} thread{'s' * (num_threads > 1)})"
        self._processor = _native.Processor(instruction_set, num_threads)
        self._allocate = allocate or Arena()
        self._num_threads = num_threads
        self._uses_bf16_dot = multiplies_in_bfloat16 and self._processor.takes_pairs
        self._uses_int16 = multiplies_in_int16 and self._processor.takes_int16
        build = zlib.crc32(Path(_native.__file__).read_bytes())
        self.numerics = (
            f"cpu ({instruction_set}, bf16 {self._uses_bf16_dot}, int16 {self._uses_int16}), "
            f"build {build:08x}, torch {torch.__version__}"
        )

    def matrix(
        self,
        weights: Weights,
        gated: bool = False,
        gelu: bool = False,
        bias: torch.Tensor | None = None,
    ) -> _native.Matrix:
        if isinstance(weights, Int8Weights):
            kind, source = _native.Format.int8, _int8_columns(weights)
        elif self._uses_bf16_dot and weights.dtype == torch.bfloat16:
            kind, source = _native.Format.bfloat16_pairs, _in_whole_blocks(weights)
        elif self._uses_int16 and weights.dtype.itemsize == 2:
            kind, source = _native.Format.int16, _int16_columns(weights)
        else:
            kind, source = _FORMATS[weights.dtype], _as_bytes(weights)
        return self._pack(kind, source, weights.shape[1], gated, gelu, bias)

    def experts(
        self, shape: ExpertsShape, router: Router, each: Iterable[Expert]
    ) -> _native.Experts:
        ups, downs, weights = [], [], router.weights
        for one in each:
            ups.append(self.matrix(one.up, True, shape.gelu, one.up_bias))
            downs.append(self.matrix(one.down, bias=one.down_bias))
        kind, num_inputs = _FORMATS[weights.dtype], weights.shape[1]
        scorer = self._pack(kind, _as_bytes(weights), num_inputs, False, False, router.bias)
        vectors = router.choice_bias.numpy(), router.scales.numpy()
        return _native.Experts(scorer, ups, downs, shape.routing, shape.clamp or (0, 0), *vectors)

    def _pack(
        self,
        kind: _native.Format,
        source: NDArray[np.uint8],
        num_inputs: int,
        gated: bool,
        gelu: bool,
        bias: torch.Tensor | None,
    ) -> _native.Matrix:
        num_columns = self._processor.padded(len(source))
        into = self._allocate(num_columns * source.shape[1])
        padded = None if bias is None else np.pad(bias.numpy(), (0, num_columns - len(bias)))
        return _native.Matrix(self._processor, into, source, kind, num_inputs, gated, gelu, padded)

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

    def state_caches(self, shape: StateCacheShape) -> list[_native.States]:
        layer, size = shape.layer, shape.dtype.itemsize
        layer_bytes = layer.bytes_per_state(size) + shape.page_size * layer.bytes_per_token(size)
        pages = self._allocate(shape.num_pages * shape.num_layers * layer_bytes)
        pages = pages.reshape(shape.num_pages, shape.num_layers, layer_bytes)
        return [
            _native.States(pages[:, index], _FORMATS[shape.dtype], layer)
            for index in range(shape.num_layers)
        ]

    def copy_page(self, cache: _native.PagedMemory, source: int, target: int) -> None:
        cache.copy_page(source, target)

    def record(
        self, forward: Forward, state: State, max_tokens: int, shape: Shape | None = None
    ) -> Pass:
        def new_buffer(width: int, rows_per_token: int = 1) -> Floats:
            stride = self._processor.padded(width) + _ROW_GAP
            # The kernels check the padding by the stride, which numpy may drop from a single row.
            num_rows = max(max_tokens * rows_per_token, 2)
            memory = self._allocate(4 * num_rows * stride).view(np.float32)
            return memory.reshape(num_rows, stride)[:, :width]

        def new_program() -> _native.Program:
            return _native.Program(self._processor, state.tokens, _bytes_of(state.sampling))

        model: Eager | Recorder
        if shape and shape.is_eager:
            torch.set_num_threads(self._num_threads)
            model = Eager(forward, state, new_program, new_buffer, shape)
        else:
            model = Recorder(forward, state, new_program, new_buffer)
        samples = np.zeros(max_tokens, SAMPLE)
        model.last_program.sample(_bytes_of(samples), model.logits)

        def run(batch: ForwardBatch, masks: Masks | None = None) -> Result:
            model.run_to_last_program(batch)
            num_samples = model.last_program.run(batch.table, state.abandon, masks)
            state.check_not_abandoned()
            return Result(samples[:num_samples].copy())

        return lambda batch: partial(run, batch)  # nothing could overlap, so it stays one call


def _as_bytes(weights: torch.Tensor) -> NDArray[np.uint8]:
    return weights.contiguous().view(torch.uint8).numpy()


def _in_whole_blocks(weights: torch.Tensor) -> NDArray[np.uint8]:
    if num_missing := -weights.shape[1] % _native.BLOCK_INPUTS:
        weights = functional.pad(weights, (0, num_missing))
    return _as_bytes(weights)


def _int8_columns(weights: Int8Weights) -> NDArray[np.uint8]:
    """As kernels.h describes them."""
    values, scales = weights
    scale_bytes = scales.unsqueeze(2).view(torch.int8)
    columns = torch.cat([scale_bytes, in_groups(values).bitwise_xor(-128)], dim=2).flatten(1)
    num_spare = -weights.shape[1] % GROUP_INPUTS // _native.BLOCK_INPUTS * _native.BLOCK_INPUTS
    return _as_bytes(columns[:, : columns.shape[1] - num_spare])


def _int16_columns(weights: torch.Tensor) -> NDArray[np.uint8]:
    """As kernels.h describes them. Scales are powers of two, so most bf16 weights stay exact."""
    num_outputs, num_inputs = weights.shape
    width = num_inputs + -num_inputs % _native.BLOCK_INPUTS
    columns = torch.empty(num_outputs, 2 + width, dtype=torch.int16)
    for own, wide in fp32_chunks(weights):
        by_norm = torch.linalg.vector_norm(wide, dim=2).amax(1) / _native.MAX_WEIGHT_NORM
        by_peak = wide.abs().amax((1, 2)) / torch.iinfo(torch.int16).max
        scales = by_norm.maximum(by_peak).clamp_(min=1e-30).log2_().ceil_().exp2_().unsqueeze(1)
        columns[own, :2] = scales.view(torch.int16)
        columns[own, 2:] = wide.flatten(1).div_(scales).round_()[:, :width]
    return columns.view(torch.uint8).numpy()


def _bytes_of(records: NDArray[np.void]) -> NDArray[np.uint8]:
    return records.view(np.uint8).reshape(len(records), -1)
