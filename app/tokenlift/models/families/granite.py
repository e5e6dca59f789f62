"""Granite: Llama with a factor on its embeddings, scores, blocks' outputs and logits."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import FeedForwardSpec, LayerSpec, ModelSpec, NormSpec, fused
from tokenlift_kernels.shapes import Routing


def read(config: Any) -> ModelSpec:
    return _model(config, llama.feed_forward(config, config.hidden_act, config.mlp_bias))


def read_moe(config: Any) -> ModelSpec:
    def named(spec: FeedForwardSpec, module: str) -> Any:
        up = replace(spec.up, names=fused(f"{module}.input_linear", spec.up.parts))
        return replace(spec, up=up, down=replace(spec.down, names=(f"{module}.output_linear",)))

    shared, module = None, "block_sparse_moe"
    if config.model_type == "granitemoeshared" and (size := config.shared_intermediate_size):
        shared = named(llama.gated(config, "", size, config.hidden_act), "shared_mlp")
    experts = mixture.experts(
        config,
        Routing(config.num_local_experts, config.num_experts_per_tok),
        config.intermediate_size,
        config.hidden_act,
        router=f"{module}.router.layer",
        shared=shared,
        module_names=(f"{module}.router", f"{module}.experts"),
    )
    return _model(config, named(experts, module))


def _model(config: Any, feed_forward: FeedForwardSpec) -> ModelSpec:
    # Multiplying each block's output by a factor would take an op. Dividing the whole residual
    # stream by that factor takes none: only RMS norms read the stream, and they give the same
    # result if their epsilon is divided by the factor's square.
    factor = config.residual_multiplier

    def norm(name: str, scale: float = 1.0) -> NormSpec:
        return llama.norm(config, name, epsilon=config.rms_norm_eps / factor**2, scale=scale)

    attention = llama.attention(
        config,
        config.attention_bias,
        input_norm=norm("input_layernorm"),
        rope=options.rope(config),
        query_scale=config.attention_multiplier * options.head_size(config) ** 0.5,
    )
    feed_forward = replace(feed_forward, input_norm=norm("post_attention_layernorm"))
    return llama.model(
        config,
        lambda _: LayerSpec(attention, feed_forward),
        embedding_scale=config.embedding_multiplier / factor,
        final_norm=norm("norm", scale=1 / config.logits_scaling),
    )
