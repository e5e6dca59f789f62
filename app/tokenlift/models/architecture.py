"""A model's sizes, apart from where its weights come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    dtype: str  # as the settings have it; on a CPU, auto keeps each tensor as stored
    weight_dtype: str  # that, with auto read from the model's config
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    rope: Mapping[str, Any]
    tied_embeddings: bool

    @property
    def bytes_per_weight(self) -> int:
        return 4 if self.weight_dtype == "float32" else 2

    @property
    def num_layer_weights(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        return self.num_layers * self.hidden_size * (attention + 3 * self.mlp_size)

    @property
    def num_output_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weight_bytes(self) -> int:
        tables = self.num_output_weights * (1 if self.tied_embeddings else 2)
        return (self.num_layer_weights + tables) * self.bytes_per_weight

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
