"""Mistral: Llama with a sliding window in all layers, in some, or in none."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec


def read(config: Any) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        window = options.window(config, index)
        return LayerSpec(
            llama.attention(config, rope=options.rope(config), window=window),
            llama.feed_forward(config, config.hidden_act),
        )

    return llama.model(config, layer)
