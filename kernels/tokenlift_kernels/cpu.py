"""The native back end: a pass is recorded once, then replayed in one call without the GIL."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tokenlift_kernels import _native, numa, packing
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
from tokenlift_kernels.packed_file import Packed, PackedFile
from tokenlift_kernels.recording import Eager, Floats, Recorder
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.state import SAMPLE, ForwardBatch, Masks, State
from tokenlift_kernels.weights import Quantized, Weights, with_biases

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
        # Any thread reads any page of the cache, so those come from all NUMA nodes in turn. But a
        # thread packs the same share of each matrix that it will multiply. If it stays on its node,
        # it is the first to touch that share, and so finds it there.
        self._allocate = allocate or Arena(list(numa.cpus_by_node()))
        is_placed = not allocate and self._confine_threads(num_threads)
        self._allocate_panels = Arena() if is_placed else self._allocate
        self._packed_file: PackedFile | None = None
        self._num_threads = num_threads
        self._uses_bf16_dot = multiplies_in_bfloat16 and self._processor.takes_pairs
        self._uses_int16 = multiplies_in_int16 and self._processor.takes_int16
        build = zlib.crc32(Path(_native.__file__).read_bytes())
        self.numerics = (
            f"cpu ({instruction_set}, bf16 {self._uses_bf16_dot}, int16 {self._uses_int16}), "
            f"build {build:08x}, torch {torch.__version__}"
        )

    def _confine_threads(self, num_threads: int) -> bool:
        """The calling thread is left free, and the first node has a core to spare for it."""
        places = list(enumerate(numa.cpus_of_each_thread(num_threads)))[1:]
        return bool(places) and all(self._processor.confine(*place) for place in places)

    @contextlib.contextmanager
    def packed_in(self, path: Path, stamp: str) -> Iterator[None]:
        """The block's matrices come from that file if it has the stamp, and go there if not."""
        self._packed_file = file = PackedFile(path, f"{self.numerics}, {stamp}", self._processor)
        try:
            yield
        finally:
            self._packed_file = None
        file.save()

    def packed(self, pack: Callable[[], Packed]) -> Packed:
        return self._packed_file.next(pack) if self._packed_file else pack()

    def matrix(
        self,
        weights: Weights | list[Weights],
        gated: bool = False,
        gelu: bool = False,
        bias: torch.Tensor | None = None,
    ) -> Packed:
        if isinstance(weights, list):
            return [self._one(part, False, gelu, own) for part, own in with_biases(weights, bias)]
        return self._one(weights, gated, gelu, bias)

    def _one(
        self, weights: Weights, gated: bool, gelu: bool, bias: torch.Tensor | None
    ) -> _native.Matrix:
        if isinstance(weights, Quantized):
            columns = packing.as_quantized(weights)
        elif self._uses_bf16_dot and weights.dtype == torch.bfloat16:
            columns = packing.in_pairs(weights)
        elif self._uses_int16 and weights.dtype.itemsize == 2:
            columns = packing.in_int16(weights, self._processor.takes_compact_int16)
        else:
            columns = packing.as_stored(weights)
        return self._pack(columns, weights.shape[1], gated, gelu, bias)

    def experts(
        self, shape: ExpertsShape, router: Router, each: Iterable[Expert]
    ) -> _native.Experts:
        def pack() -> Iterator[_native.Matrix]:
            for one in each:
                yield self._one(one.up, True, shape.gelu, one.up_bias)
                yield self._one(one.down, False, False, one.down_bias)

        matrices, weights = self.packed(lambda: list(pack())), router.weights
        assert isinstance(matrices, list)
        ups, downs = matrices[::2], matrices[1::2]
        scorer = self._pack(packing.as_stored(weights), weights.shape[1], False, False, router.bias)
        vectors = router.choice_bias.numpy(), router.scales.numpy()
        return _native.Experts(scorer, ups, downs, shape.routing, shape.clamp or (0, 0), *vectors)

    def _pack(
        self,
        columns: packing.Columns,
        num_inputs: int,
        gated: bool,
        gelu: bool,
        bias: torch.Tensor | None,
    ) -> _native.Matrix:
        kind, source, coding, planes, given = columns
        num_columns = self._processor.padded(len(source))
        into = self._allocate_panels(num_columns * _native.column_bytes(kind, coding, num_inputs))
        padded = None if bias is None else np.pad(bias.numpy(), (0, num_columns - len(bias)))
        options = num_inputs, gated, gelu, padded, coding, planes
        return _native.Matrix(self._processor, into, source, given or kind, kind, *options)

    def caches(self, shape: CacheShape) -> list[_native.Cache]:
        # A page's layers lie together, so that a new page touches one huge page, not one a layer.
        scale_bytes = 4 * (shape.dtype == torch.int8)
        head_bytes = 2 * shape.page_size * (shape.head_size * shape.dtype.itemsize + scale_bytes)
        layer_bytes = shape.num_heads * head_bytes
        # An odd number of heads apart, a head's pages spread over all of a cache's sets.
        page_bytes = (shape.num_layers * shape.num_heads | 1) * head_bytes
        pages = self._allocate(shape.num_pages * page_bytes).reshape(shape.num_pages, page_bytes)
        layout = packing.FORMATS[shape.dtype], shape.num_heads, shape.head_size, shape.page_size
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
            _native.States(pages[:, index], packing.FORMATS[shape.dtype], layer)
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
        model.last_program.sample(_bytes_of(samples), model.output)

        def run(batch: ForwardBatch, masks: Masks | None = None) -> Result:
            model.run_to_last_program(batch)
            num_samples = model.last_program.run(batch.table, state.abandon, masks)
            state.check_not_abandoned()
            return Result(samples[:num_samples].copy())

        return lambda batch: partial(run, batch)  # nothing could overlap, so it stays one call


def _bytes_of(records: NDArray[np.void]) -> NDArray[np.uint8]:
    return records.view(np.uint8).reshape(len(records), -1)
