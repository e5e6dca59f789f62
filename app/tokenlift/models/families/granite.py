"""Dense Granite: Llama with a factor on its embeddings, scores, blocks' outputs and logits."""

from typing import Any

from tokenlift.models.families import llama, options
from tokenlift.models.spec import LayerSpec, ModelSpec, NormSpec


def read(config: Any) -> ModelSpec:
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
    feed_forward = llama.feed_forward(
        config, config.hidden_act, config.mlp_bias, input_norm=norm("post_attention_layernorm")
    )
    return llama.model(
        config,
        lambda _: LayerSpec(attention, feed_forward),
        embedding_scale=config.embedding_multiplier / factor,
        final_norm=norm("norm", scale=1 / config.logits_scaling),
    )
