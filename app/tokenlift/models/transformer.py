"""The decoder of every native family, written once against the ops that each back end offers."""

import logging
import time

import torch

from tokenlift.models.architecture import Architecture
from tokenlift.models.model import Model
from tokenlift.models.parts import Block, Layer, Norm, Parts, WeightSource
from tokenlift.models.rope import rotations
from tokenlift.models.shards import Shards
from tokenlift_kernels.ops import Backend, Cache, Ops, Rows

log = logging.getLogger(__name__)

# A shard that doesn't lead never learns a token. It embeds and samples these, to no effect.
_FOLLOWERS_TOKENS = 16


class Transformer(Model):
    """Shards split the heads, the MLP and the output layer. The leader alone has the embeddings."""

    def __init__(
        self,
        spec: Architecture,
        weights: WeightSource,
        backend: Backend,
        max_context: int,
        vocab_size: int,
        shards: Shards | None = None,
    ) -> None:
        rank, count = (shards.rank, shards.count) if shards else (0, 1)
        super().__init__(spec.shard(count), backend, vocab_size)
        family, parts = spec.family, Parts(spec, weights, backend, rank, count)
        self._shards, self._positions = shards, None
        self._scale = spec.hidden_size**0.5 if family.scales_embeddings else 1.0
        self._num_logits = _FOLLOWERS_TOKENS if rank else vocab_size
        if rank:
            self._embedding = backend.matrix(torch.zeros(_FOLLOWERS_TOKENS, spec.hidden_size))
        else:
            self._embedding = parts.table(family.embedding, spec.vocab_size, 0, vocab_size)
            if family.positions:
                self._positions = parts.table(family.positions, spec.max_positions, 0, max_context)
        self._output, share = self._embedding, -(-vocab_size // count)
        if shards or weights.has_own_head():
            self._output = parts.table("lm_head", spec.vocab_size, rank * share, share)
        self._final_norm = parts.norm(family.final_norm)
        tables = [
            backend.constant(rotations(rope, spec.head_size, max_context, spec.max_positions))
            for rope in [spec.rope, *filter(None, [spec.window_rope])]
        ]
        self._rotations, self._window_rotations = tables[0], tables[-1]
        self._layers: list[Layer] = []
        logged_at = time.monotonic()
        for index in range(spec.num_layers):
            self._layers.append(parts.layer(index))
            if index + 1 == spec.num_layers or time.monotonic() - logged_at > 2:
                logged_at = time.monotonic()
                log.info("Loaded %d of %d layers", index + 1, spec.num_layers)

    def forward(self, ops: Ops, caches: list[Cache]) -> Rows:
        hidden = ops.embed(self._embedding, self._scale, self._positions)
        if self._shards:
            hidden = ops.call(self._shards.leaders, hidden)
        for index, (attention, mlp, head_norms) in enumerate(self._layers):
            x = ops.linear(self._norm(ops, hidden, attention.norm), attention.inward)
            if head_norms is not None:
                x = ops.norm_parts(x, head_norms, self.spec.norm_epsilon)
            window = self.spec.window_of(index)
            turns = self._window_rotations if window else self._rotations
            x = ops.attention(x, turns, caches[index], window)
            hidden = self._add_result(ops, hidden, x, attention)
            x = ops.linear(self._norm(ops, hidden, mlp.norm), mlp.inward)
            hidden = self._add_result(ops, hidden, x, mlp)
        x = self._norm(ops, ops.select_logit_rows(hidden), self._final_norm)
        logits = ops.linear(x, self._output)
        return ops.call(self._whole_logits, logits, self._num_logits) if self._shards else logits

    def _norm(self, ops: Ops, hidden: Rows, norm: Norm) -> Rows:
        if norm.bias is None:
            return ops.rms_norm(hidden, norm.weight, self.spec.norm_epsilon)
        return ops.layer_norm(hidden, norm.weight, norm.bias, self.spec.norm_epsilon)

    def _add_result(self, ops: Ops, hidden: Rows, x: Rows, block: Block) -> Rows:
        if not self._shards and block.result_norm is None:
            return ops.linear(x, block.outward, add_to=hidden)
        x = ops.linear(x, block.outward)
        if self._shards:
            x = ops.call(self._shards.sum, x)
        if block.result_norm is not None:
            x = ops.norm_parts(x, block.result_norm, self.spec.norm_epsilon)
        return ops.add(x, hidden)

    def _whole_logits(self, own: torch.Tensor) -> torch.Tensor:
        assert self._shards
        return self._shards.side_by_side(own)[:, : self._num_logits].contiguous()
