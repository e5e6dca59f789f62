"""What the engine needs of any model: its forward pass, its shape and its caches."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tokenlift.models.spec import ExpertsSpec, MatrixSpec, ModelSpec, RecurrentSpec
from tokenlift_kernels.ops import Backend, Cache, CacheShape, Rows, Shape, StateCacheShape
from tokenlift_kernels.row_ops import NormParts, Scale, ScaleByPosition, Softcap
from tokenlift_kernels.weight_types import WeightType


class LayerCache(NamedTuple):
    cache: Cache
    group: int  # the cache group, whose page table the layer reads


def shape_of(spec: ModelSpec, vocab_size: int) -> Shape:
    attentions, is_eager = spec.attentions, bool(spec.why_fallback)
    attention, feed_forward = attentions[0], spec.layers[0].feed_forward
    if isinstance(feed_forward, ExpertsSpec) and feed_forward.shared:
        feed_forward = feed_forward.shared
    has_output_norm = any(block.output_norm for block in spec.layers[0].blocks)
    row_ops = {
        NormParts.name: attention.query_norm or has_output_norm,
        ScaleByPosition.name: attention.query_growth,
        Softcap.name: spec.logit_softcap,
        Scale.name: spec.layers[0].scalar,
    }
    heads = [(one.num_kv_heads, one.head_size) for one in attentions if one.kv_layer is None]
    routed = [matrix for _, matrix in spec.named_matrices() if matrix.num_experts]
    others = [matrix for _, matrix in spec.named_matrices() if not matrix.num_experts]
    return Shape(
        spec.hidden_size,
        spec.hidden_size if is_eager else feed_forward.size,
        vocab_size,
        attention.num_heads,
        *heads[0],
        is_gated=feed_forward.is_gated,
        has_gelu=feed_forward.activation == "gelu",
        has_layer_norm=spec.final_norm.has_bias,
        row_ops=tuple(name for name, is_used in row_ops.items() if is_used),
        has_window=any(one.window for one in attentions),
        has_softcap=any(one.softcap for one in attentions),
        weight_types=tuple(kind for kind in _types_of(others) if kind),
        is_eager=is_eager,
        has_sinks=any(one.sinks for one in attentions),
        has_shared_kv=len(heads) < len(attentions),
        other_heads=tuple(dict.fromkeys(heads))[1:],
        experts=spec.mixtures[0].shape if spec.mixtures else None,
        recurrent=spec.recurrents[0].shape if spec.recurrents else None,
        has_int8_cache=spec.has_int8_cache,
        expert_types=_types_of(routed) or (None,),
    )


def _types_of(matrices: list[MatrixSpec]) -> tuple[WeightType | None, ...]:
    return tuple(dict.fromkeys(kind for matrix in matrices for kind in matrix.part_types))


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
        dtype, alike = getattr(torch, self.spec.cache_dtype), defaultdict(list)
        of_keys = torch.int8 if self.spec.has_int8_cache else dtype
        for index, (layer, group) in enumerate(zip(self.spec.layers, group_of_layer, strict=True)):
            mixer, pages = layer.mixer, (pool_sizes[group], page_size)
            shape: CacheShape | StateCacheShape
            if isinstance(mixer, RecurrentSpec):
                shape = StateCacheShape(1, *pages, mixer.shape, dtype)
            elif mixer.kv_layer is None:
                shape = CacheShape(1, *pages, mixer.num_kv_heads, mixer.head_size, of_keys)
            else:
                continue
            alike[group, shape].append(index)

        caches: dict[int, LayerCache] = {}
        for (group, shape), indices in sorted(alike.items(), key=lambda item: item[0][0]):
            made = self._allocate(replace(shape, num_layers=len(indices)))
            caches |= {i: LayerCache(one, group) for i, one in zip(indices, made, strict=True)}
        return [caches[self.spec.cache_owner(index)] for index in range(len(self.spec.layers))]

    def _allocate(self, shape: CacheShape | StateCacheShape) -> list[Cache]:
        if isinstance(shape, CacheShape):
            return self._backend.caches(shape)
        return self._backend.state_caches(shape)
