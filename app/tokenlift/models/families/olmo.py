"""OLMo 2 and 3: norms after each block and not before it, and Q and K norms across all heads."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import (
    LayerSpec,
    ModelSpec,
)


def read_olmo2(config: Any) -> ModelSpec:
    return llama.model(config, lambda index: _layer(config, index, window=0))


def read_olmo3(config: Any) -> ModelSpec:
    return llama.model(config, lambda index: _layer(config, index, options.window(config, index)))


def _layer(config: Any, index: int, window: int) -> LayerSpec:
    plain = llama.attention(config, config.attention_bias)
    queries, keys, _ = plain.qkv.parts
    attention = replace(
        plain,
        input_norm=None,
        output_norm=llama.norm(config, "post_attention_layernorm"),
        query_norm=llama.norm(config, "self_attn.q_norm", queries),
        key_norm=llama.norm(config, "self_attn.k_norm", keys),
        rope=options.rope(config, index),
        window=window,
    )
    after = llama.norm(config, "post_feedforward_layernorm")
    feed_forward = llama.feed_forward(config, config.hidden_act, input_norm=None, output_norm=after)
    return LayerSpec(attention, feed_forward)
