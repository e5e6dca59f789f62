"""Named shapes of model, for runs that need no weights."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tokenlift.models.families import FAMILIES, llama

_LLAMA_3_8B = llama.USUAL_KEYS | {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "sliding_window": None,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
_TINY_HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}

# Each has the keys of a config that its family reads, so that it needs no transformers.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _LLAMA_3_8B,
    "llama-3-70b": _LLAMA_3_8B | _70B,
    "llama-3-1b": _LLAMA_3_8B | _1B | {"tie_word_embeddings": True},
    "qwen3-30b-a3b": _LLAMA_3_8B | _QWEN3_30B,
    "gpt-oss-20b": _LLAMA_3_8B | _GPT_OSS_20B,
    "qwen3.5-9b": _LLAMA_3_8B | _QWEN3_5_9B,
    # For Triton's interpreter, which is slow, and gets bfloat16 wrong.
    "tiny": _LLAMA_3_8B | _TINY,
    "tiny-hybrid": _LLAMA_3_8B | _QWEN3_5_9B | _TINY | _TINY_HYBRID,
}
SHAPES = {
    name: replace(
        FAMILIES[keys["model_type"]](SimpleNamespace(**keys)),
        weight_dtype="float16" if name.startswith("tiny") else "bfloat16",
    )
    for name, keys in CONFIGS.items()
}
