"""The forward pass of every native family, written once against the back ends' ops."""

import logging
import time

import torch

from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.layers.layer import Layer
from tokenlift.models.layers.layer_inputs import LayerEmbedding
from tokenlift.models.layers.loader import FOLLOWER_VOCAB_SIZE, Loader
from tokenlift.models.model import LayerCache, Model
from tokenlift.models.shards import Shards
from tokenlift_kernels.ops import Backend, Ops, Rows
from tokenlift_kernels.row_ops import Softcap

log = logging.getLogger(__name__)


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
        tensors = checkpoint.open_tensors(backend.torch_device)
        spec = checkpoint.spec.as_stored(tensors.has)
        loader = Loader(spec, tensors, backend, max_context, shards)
        rank, count = loader.rank, loader.num_shards
        super().__init__(spec.shard(count), backend, vocab_size)
        self._shards, self._position_embedding = shards, None
        self._num_logits = FOLLOWER_VOCAB_SIZE if rank else vocab_size

        self._embedding = loader.embedding(spec.embedding, vocab_size)
        if spec.position_embedding and not rank:
            self._position_embedding = loader.table(spec.position_embedding, 0, max_context)
        self._layer_embedding = None
        if spec.layer_embedding:  # the largest matrix, so it is loaded while there is room
            self._layer_embedding = LayerEmbedding(spec.layer_embedding, loader, vocab_size)
        self._head, share = self._embedding, -(-vocab_size // count)
        if shards or tensors.has_own_head():
            self._head = loader.table(spec.head, rank * share, share)
        self._final_norm = loader.norm(spec.final_norm)

        self._layers: list[Layer] = []
        logged_at, num_layers = time.monotonic(), len(spec.layers)
        for index, layer in enumerate(spec.layers):
            self._layers.append(Layer(layer, index, loader.for_layer(index)))
            if index + 1 == num_layers or time.monotonic() - logged_at > 2:
                logged_at = time.monotonic()
                log.info("Loaded %d of %d layers", index + 1, num_layers)

    def forward(self, ops: Ops, caches: list[LayerCache]) -> Rows:
        hidden = ops.embed(self._embedding, self.spec.embedding_scale, self._position_embedding)
        if self._shards:
            hidden = ops.call(self._shards.broadcast, hidden)
        layer_inputs = self._layer_embedding(ops, hidden) if self._layer_embedding else None
        # Past the last mixer only the rows with logits matter. A sum over shards and the layers'
        # embeddings still need them all.
        selects_early = not (self._shards or self._layer_embedding)
        for layer, cache in zip(self._layers, caches, strict=True):
            hidden = layer.mix(ops, hidden, cache)
            if selects_early and layer is self._layers[-1]:
                hidden = ops.select_logit_rows(hidden)
            hidden = layer.finish(ops, hidden, layer_inputs)
        hidden = hidden if selects_early else ops.select_logit_rows(hidden)
        logits = ops.logits(self._final_norm(ops, hidden), self._head)
        if self.spec.logit_softcap:
            logits = ops.apply(Softcap(self.spec.logit_softcap), logits)
        return ops.call(self._whole_logits, logits, self._num_logits) if self._shards else logits

    def _whole_logits(self, own: torch.Tensor) -> torch.Tensor:
        assert self._shards
        return self._shards.concatenate(own)[:, : self._num_logits].contiguous()
