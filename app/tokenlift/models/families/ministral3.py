"""Ministral 3: Mistral whose queries grow past the context that it was first trained on."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec, QueryGrowth


def read(config: Any) -> ModelSpec:
    rope = options.rope(config)
    rate = rope.get("llama_4_scaling_beta")
    growth = QueryGrowth(rate, rope["original_max_position_embeddings"]) if rate else None
    layer = LayerSpec(
        llama.attention(config, rope=rope, window=config.sliding_window or 0, query_growth=growth),
        llama.feed_forward(config, config.hidden_act),
    )
    return llama.model(config, lambda _: layer)
