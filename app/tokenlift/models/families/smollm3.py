"""SmolLM3: Llama in which some layers have no RoPE."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec


def read(config: Any) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        has_rope = config.no_rope_layers[index]  # despite its name, 1 means that it has RoPE
        rope, window = options.rope(config) if has_rope else {}, options.window(config, index)
        return LayerSpec(
            llama.attention(config, config.attention_bias, rope=rope, window=window),
            llama.feed_forward(config, config.hidden_act, config.mlp_bias),
        )

    return llama.model(config, layer)
