"""Mistral: Llama with a sliding window in all layers or none. Ministral lists the layers."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec


def read(config: Any) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        lists_layers = config.model_type == "ministral"
        window = options.window(config, index) if lists_layers else config.sliding_window or 0
        return LayerSpec(
            llama.attention(config, rope=options.rope(config), window=window),
            llama.feed_forward(config, config.hidden_act),
        )

    return llama.model(config, layer)
