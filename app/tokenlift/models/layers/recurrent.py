"""The recurrent block: a gated delta rule between two projections."""

import torch

from tokenlift.models.layers.block import Block
from tokenlift.models.layers.loader import Loader
from tokenlift.models.model import LayerCache
from tokenlift.models.spec import RecurrentSpec
from tokenlift_kernels.ops import Ops, Rows
from tokenlift_kernels.recurrent import Recurrent


class DeltaRule(Block):
    def __init__(self, spec: RecurrentSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        own, constant = spec.shard(loader.num_shards), loader.backend.constant
        self._up = loader.up(spec.up, own.up)
        self._output = loader.down(spec.output, own.output)
        taps = loader.floats(spec.taps)[:, 0].split(list(spec.shape.parts[:3]))
        self._weights = Recurrent(
            own.shape,
            constant(torch.cat([loader.own_share(part) for part in taps]).T.contiguous()),
            constant(loader.own_share(loader.floats(spec.log_decay_rates)).exp()),
            constant(loader.own_share(loader.floats(spec.decay_biases))),
            constant(loader.gains(spec.head_norm)),
            spec.head_norm.epsilon,
        )

    def __call__(self, ops: Ops, hidden: Rows, cache: LayerCache) -> Rows:
        x = ops.recurrent(ops.linear(self._input(ops, hidden), self._up), self._weights, *cache)
        return self._add_down(ops, hidden, x, self._output)
