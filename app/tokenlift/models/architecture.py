"""A model's sizes, apart from where its weights come from."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from tokenlift.models.families import FAMILIES, Family

FALLBACK = "transformers"  # in place of a native family

_BYTES_PER_INT8 = 1 + 4 / 128  # with its share of a scale


@dataclass(frozen=True)
class Architecture:
    dtype: str  # as the settings have it; on a CPU, auto keeps each tensor as stored
    weight_dtype: str  # that, with auto read from the model's config
    vocab_size: int
    hidden_size: int
    mlp_size: int  # in the fallback, that of a gated layer with as many weights
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    rope: Mapping[str, Any]  # empty for none
    tied_embeddings: bool
    _: KW_ONLY
    quantization: str = "none"
    family_name: str = "llama"
    windows: tuple[int, ...] = ()  # the keys that each layer sees; 0, or none given, for all
    window_rope: Mapping[str, Any] = field(default_factory=dict)  # if those layers have their own
    biased: tuple[str, ...] = ()  # of qkv, out and mlp
    query_scale: float = 1.0  # beyond one over the root of the head size
    softcap: float = 0.0

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.family_name, Family())

    def window_of(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    @property
    def auto_context(self) -> int:
        """With a longer context, `longrope` would give even short requests its long factors."""
        if self.rope.get("rope_type") != "longrope":
            return self.max_positions
        original = self.rope.get("original_max_position_embeddings", self.max_positions)
        return min(self.max_positions, int(original))

    def takes_long_factors(self, max_context: int) -> bool:
        """Whether `longrope` rotates every key by its second set of factors."""
        return self.rope.get("rope_type") == "longrope" and max_context > self.auto_context

    def shard(self, count: int) -> Self:
        """One shard's heads and MLP. With more shards than heads of keys, those are repeated."""
        return replace(
            self,
            num_heads=self.num_heads // count,
            num_kv_heads=max(1, self.num_kv_heads // count),
            mlp_size=self.mlp_size // count,
        )

    def splits_into(self, count: int) -> bool:
        has_whole_groups = self.num_kv_heads % count == 0 or count % self.num_kv_heads == 0
        return has_whole_groups and self.num_heads % count == self.mlp_size % count == 0

    @property
    def is_int8(self) -> bool:
        return self.quantization == "int8"

    @property
    def has_int8_tables(self) -> bool:
        return self.is_int8 and not self.family.has_exact_tables

    @property
    def bytes_per_weight(self) -> float:
        return _BYTES_PER_INT8 if self.is_int8 else self.bytes_per_float

    @property
    def bytes_per_float(self) -> int:
        return 4 if self.weight_dtype == "float32" else 2

    @property
    def num_layer_weights(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        mlp = (3 if self.family.is_gated else 2) * self.mlp_size
        return self.num_layers * self.hidden_size * (attention + mlp)

    @property
    def num_output_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weight_bytes(self) -> int:
        tables = self.num_output_weights * (1 if self.tied_embeddings else 2)
        size = self.bytes_per_weight if self.has_int8_tables else self.bytes_per_float
        return round(self.num_layer_weights * self.bytes_per_weight + tables * size)

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def num_cached_values(self) -> int:
        """For each token."""
        return 2 * self.num_layers * self.num_kv_heads * self.head_size

    @property
    def cache_bytes_per_token(self) -> int:
        return self.num_cached_values * (4 if self.cache_dtype == "float32" else 2)
