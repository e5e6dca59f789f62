"""Llama, and the blocks from which the other families start. `changes` are fields of a spec."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tokenlift.models.families import options
from tokenlift.models.spec import (
    AttentionSpec,
    FeedForwardSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    NormSpec,
)

# Of a config that gives only sizes.
USUAL_KEYS: dict[str, Any] = {
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}


def read(config: Any) -> ModelSpec:
    layer = LayerSpec(
        attention(config, config.attention_bias, rope=options.rope(config)),
        feed_forward(config, config.hidden_act, config.mlp_bias),
    )
    return model(config, lambda _: layer)


def norm(config: Any, name: str, size: int = 0, **changes: Any) -> NormSpec:
    return replace(NormSpec(name, size or config.hidden_size, config.rms_norm_eps), **changes)


def attention(config: Any, has_bias: bool = False, **changes: Any) -> AttentionSpec:
    num_heads, head_size = config.num_attention_heads, options.head_size(config)
    num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
    hidden, queries, keys = config.hidden_size, num_heads * head_size, num_kv_heads * head_size
    names = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    spec = AttentionSpec(
        input_norm=norm(config, "input_layernorm"),
        qkv=MatrixSpec(names, (queries, keys, keys), hidden, has_bias),
        output=MatrixSpec(("self_attn.o_proj",), (hidden,), queries, has_bias),
        head_size=head_size,
    )
    return replace(spec, **changes)


def feed_forward(
    config: Any, activation: str, has_bias: bool = False, **changes: Any
) -> FeedForwardSpec:
    if has_bias:
        raise options.NotNative("its gated layers have biases")
    spec = gated(config, "mlp", config.intermediate_size, activation)
    return replace(replace(spec, input_norm=norm(config, "post_attention_layernorm")), **changes)


def gated(config: Any, module: str, size: int, activation: str) -> FeedForwardSpec:
    """A feed-forward with Llama's names within that module, and with no norm."""
    hidden = config.hidden_size
    return FeedForwardSpec(
        input_norm=None,
        up=MatrixSpec(
            (f"{module}.gate_proj", f"{module}.up_proj"), (size, size), hidden, is_gated=True
        ),
        down=MatrixSpec((f"{module}.down_proj",), (hidden,), size),
        activation=options.activation(activation),
    )


def model(config: Any, layer: Callable[[int], LayerSpec], **changes: Any) -> ModelSpec:
    """`layer` gives the spec of the layer with that index."""
    options.require(config, is_causal=True)
    if getattr(config, "use_bidirectional_attention", None) != "vision":  # text is still causal
        options.require(config, use_bidirectional_attention=False)
    spec = ModelSpec(
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        embedding=MatrixSpec(("embed_tokens",), (config.vocab_size,), config.hidden_size),
        final_norm=norm(config, "norm"),
        head=MatrixSpec(("lm_head",), (config.vocab_size,), config.hidden_size),
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        max_positions=options.max_positions(config),
    )
    return replace(spec, **changes)


def of_sizes(**keys: Any) -> ModelSpec:
    """A Llama with these keys of a config, read without transformers."""
    return read(SimpleNamespace(**USUAL_KEYS | keys))
