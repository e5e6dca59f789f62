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
    }


def foreign(window):
    return {
        "mixtral": {"num_local_experts": 4, "sliding_window": window},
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
