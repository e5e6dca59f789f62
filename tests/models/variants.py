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
        "gpt2": {"bos_token_id": 0},  # it must ignore Llama's keys for sizes
    }


def foreign(window):
    return {
        "mixtral": {"num_local_experts": 4, "sliding_window": window},
        "gemma2": {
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
