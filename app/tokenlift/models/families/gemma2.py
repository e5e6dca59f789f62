"""Gemma 2: a norm on both sides of each block, alternating windows, and capped scores."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec, NormSpec


def read(config: Any) -> ModelSpec:
    return model(config, softcap=config.attn_logit_softcapping or 0.0)


def norm(config: Any, name: str, size: int = 0) -> NormSpec:
    return llama.norm(config, name, size, offset=1.0)


def model(config: Any, **attention_changes: Any) -> ModelSpec:
    """What Gemma 2 and Gemma 3 have in common."""
    feed_forward = llama.feed_forward(
        config,
        config.hidden_activation,
        input_norm=norm(config, "pre_feedforward_layernorm"),
        output_norm=norm(config, "post_feedforward_layernorm"),
    )

    def layer(index: int) -> LayerSpec:
        attention = llama.attention(
            config,
            config.attention_bias,
            input_norm=norm(config, "input_layernorm"),
            output_norm=norm(config, "post_attention_layernorm"),
            rope=options.rope(config, index),
            window=options.window(config, index),
            query_scale=(options.head_size(config) / config.query_pre_attn_scalar) ** 0.5,
            **attention_changes,
        )
        return LayerSpec(attention, feed_forward)

    return llama.model(
        config,
        layer,
        embedding_scale=config.hidden_size**0.5,
        final_norm=norm(config, "norm"),
        logit_softcap=config.final_logit_softcapping or 0.0,
    )
