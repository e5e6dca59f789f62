"""Qwen3, dense or with experts, and Qwen3-VL's text: Llama with a norm of each Q and K head."""

from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import ExpertsSpec, FeedForwardSpec, LayerSpec, ModelSpec
from tokenlift_kernels.shapes import Routing


def read(config: Any) -> ModelSpec:
    dense = llama.feed_forward(config, config.hidden_act)
    return llama.model(config, lambda index: _layer(config, options.window(config, index), dense))


def read_vl_text(config: Any) -> ModelSpec:
    """Its RoPE has three axes. A text token has one position on all three, which is plain RoPE."""
    dense = llama.feed_forward(config, config.hidden_act)
    return llama.model(config, lambda _: _layer(config, 0, dense))


def read_moe(config: Any) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        if has_experts(config, index):
            return _layer(config, window, experts(config, config.norm_topk_prob))
        return _layer(config, window, llama.feed_forward(config, config.hidden_act))

    window = config.sliding_window or 0
    return llama.model(config, layer)


def has_experts(config: Any, index: int) -> bool:
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    return is_sparse and index not in config.mlp_only_layers


def experts(config: Any, normalizes: bool, **changes: Any) -> ExpertsSpec:
    routing = Routing(config.num_experts, config.num_experts_per_tok, normalizes=normalizes)
    size = config.moe_intermediate_size
    return mixture.experts(config, routing, size, config.hidden_act, **changes)


def _layer(config: Any, window: int, feed_forward: FeedForwardSpec) -> LayerSpec:
    head_size = options.head_size(config)
    attention = llama.attention(
        config,
        config.attention_bias,
        rope=options.rope(config),
        window=window,
        query_norm=llama.norm(config, "self_attn.q_norm", head_size),
        key_norm=llama.norm(config, "self_attn.k_norm", head_size),
    )
    return LayerSpec(attention, feed_forward)
