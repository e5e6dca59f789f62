"""Reads a native family's config, as transformers has completed it."""

from typing import Any

from tokenlift.models.families import FAMILIES

# Dynamic scaling only acts past the model's own context, which is never served.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")
_GELUS = ("gelu_new", "gelu_pytorch_tanh")
# What the shared decoder takes for granted.
_ASSUMED = {
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


class NotNative(Exception):
    """Says why the model is one for the fallback."""


def read_sizes(family_name: str, config: Any) -> dict[str, Any]:
    """The fields of Architecture that a config decides."""
    family = FAMILIES[family_name]

    def first(*keys: str) -> Any:
        return next((value for key in keys if (value := getattr(config, key, None))), None)

    def option(key: str) -> Any:
        return first(key) if key in family.reads else None

    hidden_size, num_heads = config.hidden_size, config.num_attention_heads
    if "n_inner" in family.reads:
        head_size, num_kv_heads = hidden_size // num_heads, num_heads
        mlp_size = config.n_inner or 4 * hidden_size
    else:
        head_size, mlp_size = (
            first("head_dim") or hidden_size // num_heads,
            config.intermediate_size,
        )
        num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
    activation = first("hidden_activation", "hidden_act", "activation_function")
    if activation not in (_GELUS if family.has_gelu else ("silu",)):
        raise NotNative(f"its activation is {activation}")
    for key, value in _ASSUMED.items():
        if bool(getattr(config, key, value)) != bool(value):
            raise NotNative(f"its {key} is {getattr(config, key)}")
    if option("mlp_bias"):
        raise NotNative("its gated layers have biases")
    if hidden_size % 16 or head_size % 16 or head_size > 256:
        raise NotNative("its hidden or head size is no multiple of 16, or its heads pass 256")

    ropes = {} if family.positions else config.rope_parameters
    rope, window_rope = ropes.get("full_attention", ropes), ropes.get("sliding_attention", {})
    for one in filter(None, [rope, window_rope]):
        if one["rope_type"] not in _ROPE_TYPES:
            raise NotNative(f"its RoPE scaling is {one['rope_type']}")
        if one.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in family.reads:
            raise NotNative("it rotates only a part of each head")
        num_pairs = int(head_size * one.get("partial_rotary_factor", 1)) // 2
        for key in ("short_factor", "long_factor") if one["rope_type"] == "longrope" else ():
            if len(one[key]) != num_pairs:
                raise ValueError(f"{key} must have {num_pairs} numbers")
    kinds = option("layer_types") or ["sliding_attention"] * config.num_hidden_layers
    window, max_positions = option("sliding_window") or 0, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's configs don't count it in
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        max_positions = max(max_positions, stretched)
    return {
        "family_name": family_name,
        "vocab_size": config.vocab_size,
        "hidden_size": hidden_size,
        "mlp_size": mlp_size,
        "num_layers": config.num_hidden_layers,
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "head_size": head_size,
        "norm_epsilon": first("rms_norm_eps", "layer_norm_epsilon") or 0.0,
        "max_positions": max_positions,
        "rope": dict(rope),
        "window_rope": dict(window_rope),
        "windows": tuple(window * (kind == "sliding_attention") for kind in kinds),
        "biased": ("qkv", "out") if option("attention_bias") else family.biased,
        "query_scale": (head_size / (option("query_pre_attn_scalar") or head_size)) ** 0.5,
    }
