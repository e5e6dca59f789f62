"""Gemma 4's text model: wider heads in the layers with no window, and a scalar after each layer.

The small models also have layers that reuse earlier keys and values, and an embedding for each
layer. One has experts beside each feed-forward.
"""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import (
    AttentionSpec,
    FeedForwardSpec,
    FloatsSpec,
    LayerEmbeddingSpec,
    LayerInputSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
)
from tokenlift_kernels.shapes import Routing


def read(config: Any) -> ModelSpec:
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    size = getattr(config, "hidden_size_per_layer_input", 0)

    def layer(index: int) -> LayerSpec:
        is_shared = index >= first_shared
        return LayerSpec(
            _attention(config, index, first_shared),
            _feed_forward(config, is_wide=is_shared and config.use_double_wide_mlp),
            _layer_input(config, size) if size else None,
            FloatsSpec("layer_scalar", (1,)),
        )

    return llama.model(
        config,
        layer,
        embedding_scale=config.hidden_size**0.5,
        layer_embedding=_layer_embedding(config, size) if size else None,
        logit_softcap=config.final_logit_softcapping or 0.0,
        unused_prefixes=tuple(
            f"layers.{index}.self_attn.{part}_"
            for index in range(first_shared, config.num_hidden_layers)
            for part in "kv"
        ),
    )


def _attention(config: Any, index: int, first_shared: int) -> AttentionSpec:
    own, kind = config.per_layer_config[index], config.layer_types[index]
    spec = llama.attention(
        own,
        config.attention_bias,
        output_norm=llama.norm(config, "post_attention_layernorm"),
        rope=options.rope(own, index),
        window=options.window(config, index),
        query_scale=own.head_dim**0.5,
        query_norm=llama.norm(config, "self_attn.q_norm", own.head_dim),
    )
    queries, keys, values = spec.qkv.names
    if index >= first_shared:
        sources = [i for i in range(first_shared) if config.layer_types[i] == kind]
        if not sources:
            raise ValueError(f"no layer computes the keys that its {kind} layers share")
        qkv = replace(spec.qkv, names=(queries,), parts=spec.qkv.parts[:1])
        return replace(spec, qkv=qkv, kv_layer=sources[-1])
    if config.attention_k_eq_v and kind == "full_attention":
        values = keys
    return replace(
        spec,
        qkv=replace(spec.qkv, names=(queries, keys, values)),
        key_norm=llama.norm(config, "self_attn.k_norm", own.head_dim),
        normalizes_values=True,
    )


def _feed_forward(config: Any, is_wide: bool) -> FeedForwardSpec:
    activation, after = config.hidden_activation, "post_feedforward_layernorm"
    dense = replace(
        llama.gated(config, "mlp", config.intermediate_size * (1 + is_wide), activation),
        input_norm=llama.norm(config, "pre_feedforward_layernorm"),
        output_norm=llama.norm(config, after),
    )
    if not getattr(config, "enable_moe_block", False):
        return dense
    return mixture.experts(
        config,
        Routing(config.num_experts, config.top_k_experts),
        config.moe_intermediate_size,
        activation,
        input_norm=llama.norm(config, "pre_feedforward_layernorm_2"),
        output_norm=dense.output_norm,
        router_norm=llama.norm(config, "router.scale", scale=config.hidden_size**-0.5, suffix=""),
        scales=FloatsSpec("router.per_expert_scale", (config.num_experts,)),
        routed_norm=llama.norm(config, f"{after}_2"),
        shared=replace(dense, output_norm=llama.norm(config, f"{after}_1")),
        module_names=("router.proj", "experts"),
    ).as_in_transformers()


def _layer_input(config: Any, size: int) -> LayerInputSpec:
    if options.activation(config.hidden_activation) != "gelu":
        raise options.NotNative(f"its activation is {config.hidden_activation}")
    return LayerInputSpec(
        input_norm=None,
        gate=MatrixSpec(("per_layer_input_gate",), (size,), config.hidden_size),
        down=MatrixSpec(("per_layer_projection",), (config.hidden_size,), size),
        output_norm=llama.norm(config, "post_per_layer_input_norm"),
    )


def _layer_embedding(config: Any, size: int) -> LayerEmbeddingSpec:
    """The table and the projection each count by the root of a half."""
    if size % 16 or config.vocab_size_per_layer_input < config.vocab_size:
        raise options.NotNative("its layers' embeddings lack tokens, or are no multiple of 16")
    hidden, width = config.hidden_size, config.num_hidden_layers * size
    # The projection is divided by the root of the hidden size. To its norm, that is the same as an
    # epsilon which is larger by that size.
    epsilon = config.rms_norm_eps * hidden
    return LayerEmbeddingSpec(
        table=MatrixSpec(("embed_tokens_per_layer",), (config.vocab_size_per_layer_input,), width),
        scale=(size / 2) ** 0.5,
        projection=MatrixSpec(("per_layer_model_projection",), (width,), hidden),
        norm=llama.norm(config, "per_layer_projection_norm", size, epsilon=epsilon, scale=0.5**0.5),
    )
