"""What the engine needs of any model: its forward pass, its shape and its caches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tokenlift.models.spec import ModelSpec
from tokenlift_kernels.ops import Backend, Cache, CacheShape, Rows, Shape
from tokenlift_kernels.row_ops import NormParts, ScaleByPosition, Softcap


class LayerCache(NamedTuple):
    cache: Cache
    group: int  # the cache group, whose page table the layer reads


def shape_of(spec: ModelSpec, vocab_size: int) -> Shape:
    (attention, feed_forward), is_eager = spec.layers[0], bool(spec.why_fallback)
    attentions = [layer.attention for layer in spec.layers]
    row_ops = {
        NormParts.name: attention.query_norm or attention.output_norm or feed_forward.output_norm,
        ScaleByPosition.name: attention.query_growth,
        Softcap.name: spec.logit_softcap,
    }
    return Shape(
        spec.hidden_size,
        spec.hidden_size if is_eager else feed_forward.size,
        vocab_size,
        attention.num_heads,
        attention.num_kv_heads,
        attention.head_size,
        is_gated=feed_forward.is_gated,
        has_gelu=feed_forward.activation == "gelu",
        has_layer_norm=spec.final_norm.has_bias,
        row_ops=tuple(name for name, is_used in row_ops.items() if is_used),
        has_window=any(one.window for one in attentions),
        has_softcap=any(one.softcap for one in attentions),
        is_int8=spec.is_int8,
        is_eager=is_eager,
    )


class Model(ABC):
    def __init__(self, spec: ModelSpec, backend: Backend, vocab_size: int) -> None:
        """`spec` is this shard's. `vocab_size` is the target's, which a draft model must match."""
        self.spec, self.shape, self._backend = spec, shape_of(spec, vocab_size), backend

    @abstractmethod
    def forward(self, ops: Any, caches: list[LayerCache]) -> Rows:
        """Returns the logits."""

    def new_caches(
        self, group_of_layer: Sequence[int], pool_sizes: Sequence[int], page_size: int
    ) -> list[LayerCache]:
        """A cache for each layer, with as many pages as the pool of that layer's group."""
        heads = self.shape.num_kv_heads, self.shape.head_size, getattr(torch, self.spec.cache_dtype)
        by_group = {
            group: self._backend.caches(
                CacheShape(group_of_layer.count(group), pool_sizes[group], page_size, *heads)
            )
            for group in sorted(set(group_of_layer))
        }
        return [LayerCache(by_group[group].pop(0), group) for group in group_of_layer]
