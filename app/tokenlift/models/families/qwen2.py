"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import (
    LayerSpec,
    ModelSpec,
)


def read(config: Any) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        window = options.window(config, index)
        attention = llama.attention(config, rope=options.rope(config), window=window)
        return LayerSpec(
            replace(attention, qkv=replace(attention.qkv, has_bias=True)),
            llama.feed_forward(config, config.hidden_act),
        )

    return llama.model(config, layer)
