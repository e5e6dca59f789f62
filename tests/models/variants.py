"""Tiny models of each family, with what sets it apart turned on."""

from tests import tiny


def native(window, trained):
    """A scaling of rotations stretches `trained` positions."""
    stretched = {"rope_theta": 1e4, "original_max_position_embeddings": trained}
    some_layers = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    return {
        "llama": {"attention_bias": True},
        "mistral": {"sliding_window": window},
        "qwen2": {
            **some_layers,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **stretched},
        },
        "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
        "phi3": {
            "sliding_window": window,
            "pad_token_id": 0,
            "original_max_position_embeddings": trained,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
                **stretched,
            },
        },
        "gemma3_text": {
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "sliding_window": window,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        },
        "gemma2": {
            "head_dim": 32,
            "sliding_window": window,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 20,
        },
        "smollm3": {
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": window,
            "pad_token_id": 0,
            "bos_token_id": 0,
        },
        "granite": {
            "embedding_multiplier": 1.7,
            "attention_multiplier": 0.11,
            "residual_multiplier": 0.22,
            "logits_scaling": 1.5,
            "rms_norm_eps": 0.01,  # large enough to matter
        },
        "olmo2": {"attention_bias": True},
        "olmo3": {
            "sliding_window": window,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
                "full_attention": {"rope_type": "yarn", "factor": 4.0, **stretched},
            },
        },
        # These two are the text configs of multimodal models.
        "mistral3": {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
                **stretched,
            },
        },
        "qwen3_vl": {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 5, 5],
                "mrope_interleaved": True,
            },
        },
        "gpt2": {"bos_token_id": 0},  # it must ignore Llama's keys for sizes
        **with_experts(window, stretched),
        **hybrids(),
        **gemma4(window),
    }


def with_experts(window, stretched):
    # Where two experts carry a token, rounding that swaps one of them moves it far.
    gentle = {"num_experts_per_tok": 2, "initializer_range": 0.08}
    return {
        "qwen3_moe": {  # as Qwen3-30B-A3B, and with a dense layer
            "head_dim": 32,
            "num_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 48,
            "norm_topk_prob": True,
            "mlp_only_layers": [0],
        },
        "mixtral": {"num_local_experts": 8, "sliding_window": window, **gentle},
        "granitemoe": {  # as Granite 3.1 1B-A400M
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "embedding_multiplier": 1.7,
            "attention_multiplier": 0.11,
            "residual_multiplier": 0.22,
            "logits_scaling": 1.5,
            "tie_word_embeddings": True,
        },
        "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 40, **gentle},
        "glm4_moe": {  # as GLM-4.5, and with groups
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "partial_rotary_factor": 0.5,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 3,
            "topk_group": 2,
            "moe_intermediate_size": 48,
            "routed_scaling_factor": 2.5,
        },
        "gpt_oss": {  # as gpt-oss-20b, with a limit that these weights reach
            "head_dim": 16,
            "sliding_window": window,
            "num_local_experts": 8,
            "num_experts_per_tok": 4,
            "swiglu_limit": 1.5,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": False, **stretched},
        },
    }


def hybrids():
    layers = {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    with_axes = {**rope, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    experts = {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    }
    return {
        "qwen3_5": {**layers, "rope_parameters": with_axes},
        "qwen3_5_moe": {**layers, **experts, "rope_parameters": with_axes},
        "qwen3_next": {**layers, **experts, "rope_parameters": rope, "norm_topk_prob": False},
    }


def gemma4(window):
    kinds = ["sliding_attention", "full_attention"]
    common = {
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": window,
        "final_logit_softcapping": 3.0,
    }
    large = {
        **common,
        "layer_types": kinds,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    return {
        "gemma4": {  # as E2B
            **common,
            "num_hidden_layers": 4,
            "layer_types": kinds * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": 317,
        },
        "gemma4_text": {  # as 26B-A4B
            **large,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 48,
        },
        "gemma4_unified_text": large,
    }


def foreign(window):
    return {
        "phimoe": {"num_local_experts": 4, "sliding_window": window},
        "vaultgemma": {
            "head_dim": 24,
            "sliding_window": window,
            "attn_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 20,
        },
        "gpt_neox": {},
    }


NATIVE, FOREIGN = list(native(0, 0)), list(foreign(0))


def save(folder, family, window=100, trained=64, **overrides):
    settings = (native(window, trained) | foreign(window))[family]
    return tiny.save_model(folder, family=family, **settings | overrides)
