"""What the engine needs of any model: its pass, its shape and its caches."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from tokenlift.models.architecture import FALLBACK, Architecture
from tokenlift_kernels.ops import Backend, Cache, CacheShape, Rows, Shape


def shape_of(spec: Architecture, vocab_size: int) -> Shape:
    family, is_eager = spec.family, spec.family_name == FALLBACK
    return Shape(
        spec.hidden_size,
        spec.hidden_size if is_eager else spec.mlp_size,
        vocab_size,
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_size,
        is_gated=family.is_gated,
        has_gelu=family.has_gelu,
        has_layer_norm=family.has_layer_norm,
        has_part_norms=bool(family.head_norms or family.result_norms),
        has_window=any(spec.windows),
        has_softcap=bool(spec.softcap),
        is_int8=spec.is_int8,
        is_eager=is_eager,
    )


class Model(ABC):
    def __init__(self, spec: Architecture, backend: Backend, vocab_size: int) -> None:
        """`spec` is this shard's. `vocab_size` is the target's, which a draft model must match."""
        self.spec, self.shape, self._backend = spec, shape_of(spec, vocab_size), backend

    @abstractmethod
    def forward(self, ops: Any, caches: list[Cache]) -> Rows:
        """The logits."""

    def new_caches(self, num_pages: int, page_size: int) -> list[Cache]:
        spec = self.spec
        dtype = getattr(torch, spec.cache_dtype)
        return self._backend.caches(
            CacheShape(
                spec.num_layers, num_pages, page_size, spec.num_kv_heads, spec.head_size, dtype
            )
        )
