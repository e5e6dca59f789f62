"""Gemma 4's embeddings for each layer, and the block that takes them in."""

import torch

from tokenlift.models.layers.block import Block
from tokenlift.models.layers.loader import Loader
from tokenlift.models.spec import LayerEmbeddingSpec, LayerInputSpec
from tokenlift_kernels.ops import Ops, Rows
from tokenlift_kernels.row_ops import NormParts


class LayerEmbedding:
    def __init__(self, spec: LayerEmbeddingSpec, loader: Loader, vocab_size: int) -> None:
        self._table, self._scale = loader.embedding(spec.table, vocab_size), spec.scale
        self._projection = loader.matrix(spec.projection)
        gains = torch.stack([loader.gains(spec.norm)] * (spec.table.num_inputs // spec.norm.size))
        self._norm = NormParts(loader.backend.constant(gains), spec.norm.epsilon)
        self._shards = loader.shards

    def __call__(self, ops: Ops, embedded: Rows) -> Rows:
        """A row for each token, with the layers' parts side by side."""
        rows = ops.embed(self._table, self._scale)
        if self._shards:
            rows = ops.call(self._shards.broadcast, rows)
        return ops.add(ops.apply(self._norm, ops.linear(embedded, self._projection)), rows)


class LayerInput(Block):
    def __init__(self, spec: LayerInputSpec, index: int, loader: Loader) -> None:
        super().__init__(spec, loader)
        self._gate = loader.matrix(spec.gate, gelu=True)
        self._down = loader.matrix(spec.down)
        self._first_column = index * spec.down.num_inputs
        self._shards = None  # each has the whole block, so there is nothing to sum

    def __call__(self, ops: Ops, hidden: Rows, layer_inputs: Rows) -> Rows:
        gates = ops.linear(self._input(ops, hidden), self._gate)
        x = ops.multiply(gates, layer_inputs, self._first_column)
        return self._add_down(ops, hidden, x, self._down)
