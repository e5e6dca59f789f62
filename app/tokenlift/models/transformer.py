"""The forward pass of every native family, written once against the back ends' ops."""

import logging
import time

import torch

from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.layer_loader import Block, Layer, LayerLoader, Norm
from tokenlift.models.model import LayerCache, Model
from tokenlift.models.shards import Shards
from tokenlift_kernels.ops import Backend, Ops, Rows
from tokenlift_kernels.row_ops import Softcap

log = logging.getLogger(__name__)

# A shard that doesn't lead never learns a token. It runs the same ops over a vocabulary of this
# size, and its results are dropped.
_FOLLOWER_VOCAB_SIZE = 16


class Transformer(Model):
    """Shards split the heads, the feed-forward and the head. Only the leader has the embedding."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        max_context: int,
        vocab_size: int,
        shards: Shards | None = None,
    ) -> None:
        spec, tensors = checkpoint.spec, checkpoint.open_tensors(backend.torch_device)
        rank, count = (shards.rank, shards.count) if shards else (0, 1)
        super().__init__(spec.shard(count), backend, vocab_size)
        loader = LayerLoader(spec, tensors, backend, max_context, rank, count)
        self._shards, self._position_embedding = shards, None
        self._num_logits = _FOLLOWER_VOCAB_SIZE if rank else vocab_size

        if rank:
            self._embedding = backend.matrix(torch.zeros(_FOLLOWER_VOCAB_SIZE, spec.hidden_size))
        else:
            self._embedding = loader.table(spec.embedding, 0, vocab_size)
            if spec.position_embedding:
                self._position_embedding = loader.table(spec.position_embedding, 0, max_context)
        self._head, share = self._embedding, -(-vocab_size // count)
        if shards or tensors.has_own_head():
            self._head = loader.table(spec.head, rank * share, share)
        self._final_norm = loader.norm(spec.final_norm)

        self._layers: list[Layer] = []
        logged_at, num_layers = time.monotonic(), len(spec.layers)
        for index in range(num_layers):
            self._layers.append(loader.layer(index))
            if index + 1 == num_layers or time.monotonic() - logged_at > 2:
                logged_at = time.monotonic()
                log.info("Loaded %d of %d layers", index + 1, num_layers)

    def forward(self, ops: Ops, caches: list[LayerCache]) -> Rows:
        hidden = ops.embed(self._embedding, self.spec.embedding_scale, self._position_embedding)
        if self._shards:
            hidden = ops.call(self._shards.broadcast, hidden)
        for layer, (spec, _), (cache, group) in zip(
            self._layers, self.spec.layers, caches, strict=True
        ):
            x = _project_up(ops, hidden, layer.attention)
            for op in layer.qkv_ops:
                x = ops.apply(op, x)
            x = ops.attention(x, layer.rope_table, cache, spec.window, spec.softcap, group)
            hidden = self._add_down(ops, hidden, x, layer.attention)
            x = _project_up(ops, hidden, layer.feed_forward)
            hidden = self._add_down(ops, hidden, x, layer.feed_forward)
        logits = ops.linear(_norm(ops, ops.select_logit_rows(hidden), self._final_norm), self._head)
        if self.spec.logit_softcap:
            logits = ops.apply(Softcap(self.spec.logit_softcap), logits)
        return ops.call(self._whole_logits, logits, self._num_logits) if self._shards else logits

    def _add_down(self, ops: Ops, hidden: Rows, x: Rows, block: Block) -> Rows:
        """Projects `x` down, and adds it to the residual stream."""
        if not self._shards and block.output_norm is None:
            return ops.linear(x, block.down, add_to=hidden)
        x = ops.linear(x, block.down)
        if self._shards:
            x = ops.call(self._shards.sum, x)
        if block.output_norm is not None:
            x = ops.apply(block.output_norm, x)
        return ops.add(x, hidden)

    def _whole_logits(self, own: torch.Tensor) -> torch.Tensor:
        assert self._shards
        return self._shards.concatenate(own)[:, : self._num_logits].contiguous()


def _project_up(ops: Ops, hidden: Rows, block: Block) -> Rows:
    return ops.linear(
        _norm(ops, hidden, block.input_norm) if block.input_norm else hidden, block.up
    )


def _norm(ops: Ops, hidden: Rows, norm: Norm) -> Rows:
    if norm.bias is None:
        return ops.rms_norm(hidden, norm.weight, norm.epsilon)
    return ops.layer_norm(hidden, norm.weight, norm.bias, norm.epsilon)
