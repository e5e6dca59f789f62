"""The native families, each as it differs from Llama. Sizes come from a model's config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Names are a checkpoint's, without `.weight`. One name for several parts is a fused tensor."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table, in place of rotations
    layer: str = "layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None  # of each query, and each key
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    result_norms: tuple[str, str] | None = None  # of what attention adds, and what the MLP adds
    final_norm: str = "norm"

    is_transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    is_gated: bool = True
    has_gelu: bool = False
    has_layer_norm: bool = False
    norm_offset: float = 0.0  # added to each norm's weights
    has_exact_tables: bool = False  # int8 leaves its embeddings and output layer as they are
    overflows_float16: bool = False  # its activations pass 65,504
    scales_embeddings: bool = False  # by the root of the hidden size
    biased: tuple[str, ...] = ()  # whatever the config says
    reads: tuple[str, ...] = ()  # the optional keys of a config that the family obeys


_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"

# By a config's model_type.
FAMILIES = {
    "llama": Family(reads=("attention_bias", "mlp_bias")),
    "mistral": Family(reads=("sliding_window", "layer_types")),
    "qwen2": Family(biased=("qkv",), reads=("sliding_window", "layer_types")),
    "qwen3": Family(
        head_norms=_HEAD_NORMS, reads=("attention_bias", "sliding_window", "layer_types")
    ),
    "phi3": Family(
        qkv=("self_attn.qkv_proj",),
        up=("mlp.gate_up_proj",),
        reads=("sliding_window", "partial_rotary_factor"),
    ),
    "gemma3_text": Family(
        head_norms=_HEAD_NORMS,
        mlp_norm="pre_feedforward_layernorm",
        result_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        has_gelu=True,
        norm_offset=1.0,
        overflows_float16=True,
        scales_embeddings=True,
        reads=("attention_bias", "sliding_window", "layer_types", "query_pre_attn_scalar"),
    ),
    "gpt2": Family(
        embedding="wte",
        positions="wpe",
        has_exact_tables=True,  # rounding its output layer raises perplexity by 5%
        layer="h.{}",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        final_norm="ln_f",
        is_transposed=True,
        is_gated=False,
        has_gelu=True,
        has_layer_norm=True,
        biased=("qkv", "out", "mlp"),
        reads=("n_inner",),
    ),
}
# Checkpoints that also see images, of which the text model alone is loaded.
TEXT_FAMILIES = {"gemma3": "gemma3_text"}
