"""GPT-2: learned positions, layer norms, biases everywhere, and a feed-forward with no gate."""

from typing import Any

from tokenlift.models.families import options
from tokenlift.models.spec import (
    AttentionSpec,
    FeedForwardSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    NormSpec,
    fused,
)


def read(config: Any) -> ModelSpec:
    options.require(
        config,
        is_causal=True,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
    )
    if options.activation(config.activation_function) != "gelu":
        raise options.NotNative(f"its activation is {config.activation_function}")
    hidden, size = config.hidden_size, config.n_inner or 4 * config.hidden_size

    def norm(name: str) -> NormSpec:
        return NormSpec(name, hidden, config.layer_norm_epsilon, has_bias=True)

    def matrix(name: str, parts: tuple[int, ...], num_inputs: int) -> MatrixSpec:
        return MatrixSpec(fused(name, parts), parts, num_inputs, has_bias=True, is_transposed=True)

    def table(name: str, num_rows: int) -> MatrixSpec:
        """Rounding the head to int8 raises perplexity by 5%, so the tables stay as they are."""
        return MatrixSpec((name,), (num_rows,), hidden, may_quantize=False)

    attention = AttentionSpec(
        input_norm=norm("ln_1"),
        qkv=matrix("attn.c_attn", (hidden, hidden, hidden), hidden),
        output=matrix("attn.c_proj", (hidden,), hidden),
        head_size=hidden // config.num_attention_heads,
    )
    feed_forward = FeedForwardSpec(
        input_norm=norm("ln_2"),
        up=matrix("mlp.c_fc", (size,), hidden),
        down=matrix("mlp.c_proj", (hidden,), size),
        activation="gelu",
    )
    return ModelSpec(
        layers=(LayerSpec(attention, feed_forward),) * config.num_hidden_layers,
        layer_prefix="h.{}.",
        embedding=table("wte", config.vocab_size),
        position_embedding=table("wpe", config.max_position_embeddings),
        final_norm=norm("ln_f"),
        head=table("lm_head", config.vocab_size),
        tied_embeddings=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )
