"""GLM-4.5: partial RoPE, some dense layers, then experts that a biased sigmoid chooses."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import FloatsSpec, LayerSpec, ModelSpec
from tokenlift_kernels.shapes import Routing


def read(config: Any) -> ModelSpec:
    attention = llama.attention(config, rope=options.rope(config, may_be_partial=True))
    attention = replace(attention, qkv=replace(attention.qkv, has_bias=config.attention_bias))
    if config.use_qk_norm:
        attention = replace(
            attention,
            query_norm=llama.norm(config, "self_attn.q_norm", attention.head_size),
            key_norm=llama.norm(config, "self_attn.k_norm", attention.head_size),
        )
    routing = Routing(
        config.n_routed_experts,
        config.num_experts_per_tok,
        is_logistic=True,
        normalizes=config.norm_topk_prob,
        num_groups=config.n_group,
        num_kept_groups=config.topk_group,
    )
    size, activation = config.moe_intermediate_size, config.hidden_act
    shared = llama.gated(config, "mlp.shared_experts", size * config.n_shared_experts, activation)
    experts = mixture.experts(
        config,
        routing,
        size,
        activation,
        choice_bias=FloatsSpec("mlp.gate.e_score_correction_bias", (routing.num_experts,)),
        scale=config.routed_scaling_factor,
        shared=shared if shared.size else None,
    )
    dense, num_layers = llama.feed_forward(config, activation), config.num_hidden_layers
    # The layers that predict further tokens are stored after the model's own.
    predictors = range(num_layers, num_layers + config.num_mtp_layers)
    return llama.model(
        config,
        lambda i: LayerSpec(attention, dense if i < config.first_k_dense_replace else experts),
        unused_prefixes=tuple(f"layers.{index}." for index in predictors),
    )
