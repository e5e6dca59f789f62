"""Qwen3, and the text model of Qwen3-VL: Llama with a norm of each query and key head."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec


def read(config: Any) -> ModelSpec:
    return llama.model(config, lambda index: _layer(config, options.window(config, index)))


def read_vl_text(config: Any) -> ModelSpec:
    """Its RoPE has three axes. A text token has one position on all three, which is plain RoPE."""
    return llama.model(config, lambda _: _layer(config, window=0))


def _layer(config: Any, window: int) -> LayerSpec:
    head_size = options.head_size(config)
    attention = llama.attention(
        config,
        config.attention_bias,
        rope=options.rope(config),
        window=window,
        query_norm=llama.norm(config, "self_attn.q_norm", head_size),
        key_norm=llama.norm(config, "self_attn.k_norm", head_size),
    )
    return LayerSpec(attention, llama.feed_forward(config, config.hidden_act))
