"""Reads a GGUF file's tensors, and undoes what llama.cpp's converter did to them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenlift.models.checkpoint.base import Index
from tokenlift.models.checkpoint.gguf_files.blocks import unpack
from tokenlift.models.checkpoint.gguf_files.header import TensorInfo
from tokenlift.models.spec import AttentionSpec, ModelSpec, RecurrentSpec
from tokenlift_kernels.weights import Weights, assemble, dense, input_runs, input_slice

# RoPE turns neighbouring dimensions in these, so the converter interleaves each head's halves.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
# Here it stores the first value head of every key head, then the second of each, and so on.
_TILED = ("qwen35", "qwen35moe")
_WEIGHTS_AT_ONCE = 1 << 20


class GgufTensors:
    def __init__(
        self,
        spec: ModelSpec,
        architecture: str,
        tensors: Mapping[str, TensorInfo],
        paths: Mapping[str, Path],
    ) -> None:
        self._spec, self._tensors, self._paths = spec, tensors, paths
        # The stored index of each output. For inputs, the stored start and size of each run.
        self._output_orders: dict[str, Tensor] = {}
        self._input_runs: dict[str, tuple[list[int], int]] = {}
        for index, layer in enumerate(spec.layers):
            prefix, mixer = spec.layer_prefix.format(index), layer.mixer
            if isinstance(mixer, AttentionSpec) and architecture in _INTERLEAVED:
                self._note_interleaved(prefix, mixer)
            elif isinstance(mixer, RecurrentSpec) and architecture in _TILED:
                self._note_tiled(prefix, mixer)

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> Weights:
        if name.endswith(".weight") and len(shape) > 1 and "conv1d" not in name:
            return self._matrix(name, shape, index)
        (stored,) = self._stored(name, 0, int(np.prod(self._tensors[name].shape[:-1])), whole=True)
        values = dense(stored).float().view(shape)
        if name in self._output_orders:
            values = values[self._output_orders[name]]
        return (values.neg().log() if name.endswith(".ssm_a") else values)[index]

    def has(self, name: str) -> bool:
        return name in self._tensors

    def has_own_head(self) -> bool:
        return not self._spec.tied_embeddings

    def _matrix(self, name: str, shape: tuple[int, ...], index: Index) -> Weights:
        expert, rows, columns = (0, *index)[-3:]
        assert isinstance(expert, int) and isinstance(rows, slice) and isinstance(columns, slice)
        order = self._output_orders.get(name)
        wanted = range(shape[-2])[rows if order is None else slice(None)]
        chunks = self._stored(name, expert * shape[-2] + wanted.start, len(wanted))
        if name in self._input_runs:
            chunks = (input_runs(chunk, *self._input_runs[name]) for chunk in chunks)
        weights = assemble((input_slice(chunk, columns) for chunk in chunks), len(wanted))
        if isinstance(weights, Tensor):
            weights = weights.to(getattr(torch, self._spec.dtype, weights.dtype))
        return weights if order is None else weights[order[rows]]

    def _stored(self, name: str, first: int, count: int, whole: bool = False) -> Iterator[Weights]:
        """Some rows, a few at a time. They are read and not mapped, so nothing stays in memory."""
        info = self._tensors[name]
        step = max(1, count if whole else _WEIGHTS_AT_ONCE // info.shape[-1])
        wide_dtype = getattr(torch, self._spec.dtype, torch.float16)
        with self._paths[info.file].open("rb") as stream:
            stream.seek(info.start + first * info.row_bytes)
            for done in range(0, max(1, count), step):
                rows = np.fromfile(stream, np.uint8, min(step, count - done) * info.row_bytes)
                yield unpack(info.type, torch.from_numpy(rows).view(-1, info.row_bytes), wide_dtype)

    def _note_interleaved(self, prefix: str, spec: AttentionSpec) -> None:
        for piece, size in zip(spec.qkv.pieces[:2], spec.qkv.parts, strict=False):
            halves = torch.arange(size).view(-1, spec.head_size // 2, 2).mT
            self._reorder(prefix, piece.name, piece.num_stored, piece.first, halves.flatten())

    def _note_tiled(self, prefix: str, spec: RecurrentSpec) -> None:
        num_key_heads, num_heads, _, size, _ = spec.shape
        heads = torch.arange(num_heads).view(-1, num_key_heads).T.flatten()
        values = (heads[:, None] * size + torch.arange(size)).flatten()
        for piece, order in zip(spec.up.pieces[2:], (values, values, heads, heads), strict=True):
            self._reorder(prefix, piece.name, piece.num_stored, piece.first, order)
        count = spec.shape.num_channels
        self._reorder(prefix, "ssm_conv1d", count, count - len(values), values)
        for vector in (spec.log_decay_rates, spec.decay_biases):
            self._output_orders[prefix + vector.name] = heads
        self._input_runs[prefix + spec.output.weight_name] = (heads * size).tolist(), size

    def _reorder(self, prefix: str, name: str, num_stored: int, first: int, order: Tensor) -> None:
        """Of the outputs from `first` on, in a matrix and in its bias."""
        whole = self._output_orders.setdefault(f"{prefix}{name}.weight", torch.arange(num_stored))
        whole[first : first + len(order)] = first + order
        self._output_orders[f"{prefix}{name}.bias"] = whole
