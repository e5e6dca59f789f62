"""Qwen3.5 and Qwen3-Next: mostly recurrent layers, and attention with a gate on its output.

Qwen3.5's RoPE has three axes. A text token has one position on all three, which is plain RoPE.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, options, qwen3
from tokenlift.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    FloatsSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    NormSpec,
    Piece,
    RecurrentSpec,
    fused,
)
from tokenlift_kernels.shapes import RecurrentShape


def read(config: Any) -> ModelSpec:
    return _model(config, lambda _: llama.feed_forward(config, config.hidden_act))


def read_moe(config: Any) -> ModelSpec:
    return _model(config, lambda _: _experts(config, normalizes=True))


def read_next(config: Any) -> ModelSpec:
    def feed_forward(index: int) -> FeedForwardSpec:
        if qwen3.has_experts(config, index):
            return _experts(config, config.norm_topk_prob)
        return llama.feed_forward(config, config.hidden_act)

    return _model(config, feed_forward, is_stored_by_head=True)


def _model(
    config: Any, feed_forward: Callable[[int], FeedForwardSpec], is_stored_by_head: bool = False
) -> ModelSpec:
    if config.hidden_act != "silu":  # the convolution has it too
        raise options.NotNative(f"its activation is {config.hidden_act}")
    mixers: dict[str, AttentionSpec | RecurrentSpec] = {
        "full_attention": _attention(config),
        "linear_attention": _recurrent(config, is_stored_by_head),
    }

    def layer(index: int) -> LayerSpec:
        second = replace(feed_forward(index), input_norm=_norm(config, "post_attention_layernorm"))
        return LayerSpec(mixers[config.layer_types[index]], second)

    return llama.model(config, layer, final_norm=_norm(config, "norm"))


def _norm(config: Any, name: str, size: int = 0) -> NormSpec:
    return llama.norm(config, name, size, offset=1.0)


def _attention(config: Any) -> AttentionSpec:
    plain = llama.attention(config, config.attention_bias)
    width = plain.qkv.parts[0]
    queries, gates = fused("self_attn.q_proj", (width, width), num_runs=plain.num_heads)
    return replace(
        plain,
        input_norm=_norm(config, "input_layernorm"),
        qkv=replace(plain.qkv, names=(queries, *plain.qkv.names[1:])),
        gate=replace(plain.qkv, names=(gates,), parts=(width,)),
        rope=options.rope(config, may_be_partial=True),
        query_norm=_norm(config, "self_attn.q_norm", plain.head_size),
        key_norm=_norm(config, "self_attn.k_norm", plain.head_size),
    )


def _recurrent(config: Any, is_stored_by_head: bool) -> RecurrentSpec:
    shape = RecurrentShape(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    if shape.num_value_heads % shape.num_key_heads:
        raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")
    parts, hidden, stem = shape.parts, config.hidden_size, "linear_attn.in_proj_"
    names: tuple[str | Piece, ...]
    if is_stored_by_head:
        names = fused(f"{stem}qkvz", parts[:4], shape.num_key_heads)
        names += fused(f"{stem}ba", parts[4:], shape.num_key_heads)
    else:
        names = (*fused(f"{stem}qkv", parts[:3]), f"{stem}z", f"{stem}b", f"{stem}a")
    return RecurrentSpec(
        input_norm=_norm(config, "input_layernorm"),
        shape=shape,
        up=MatrixSpec(names, parts, hidden),
        taps=FloatsSpec("linear_attn.conv1d.weight", (shape.num_channels, 1, shape.conv_width)),
        log_decay_rates=FloatsSpec("linear_attn.A_log", (shape.num_value_heads,)),
        decay_biases=FloatsSpec("linear_attn.dt_bias", (shape.num_value_heads,)),
        head_norm=llama.norm(config, "linear_attn.norm", shape.value_size),
        output=MatrixSpec(("linear_attn.out_proj",), (hidden,), parts[2]),
    )


def _experts(config: Any, normalizes: bool) -> ExpertsSpec:
    size, hidden = config.shared_expert_intermediate_size, config.hidden_size
    return qwen3.experts(
        config,
        normalizes,
        shared=llama.gated(config, "mlp.shared_expert", size, config.hidden_act),
        shared_gate=MatrixSpec(("mlp.shared_expert_gate",), (1,), hidden, may_quantize=False),
    )
