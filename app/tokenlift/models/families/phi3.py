"""Phi-3 and Phi-4: Llama with fused tensors, whose RoPE may rotate only a part of each head."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec, fused


def read(config: Any) -> ModelSpec:
    rope = options.rope(config, may_be_partial=True)
    attention = llama.attention(config, rope=rope, window=config.sliding_window or 0)
    feed_forward = llama.feed_forward(config, config.hidden_act)
    qkv = fused("self_attn.qkv_proj", attention.qkv.parts)
    up = fused("mlp.gate_up_proj", feed_forward.up.parts)
    layer = LayerSpec(
        replace(attention, qkv=replace(attention.qkv, names=qkv)),
        replace(feed_forward, up=replace(feed_forward.up, names=up)),
    )
    return llama.model(config, lambda _: layer)
