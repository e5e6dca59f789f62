"""Turns a GGUF file's metadata into the config that transformers would have for the model.

transformers' own conversion lacks half of the native families, and drops RoPE's scaling.
"""

from collections.abc import Callable
from typing import Any

from tokenlift.models.checkpoint.config_json import Unservable
from tokenlift.models.checkpoint.gguf_files.header import Header

_Keys = dict[str, Any]
_REQUIRED: Any = object()


class Metadata:
    """The keys of the file's architecture, without their prefix."""

    def __init__(self, header: Header) -> None:
        self.architecture = str(header.metadata.get("general.architecture"))
        self.tensors, self._all = header.tensors, header.metadata

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self._all.get(f"{self.architecture}.{key}", default)) is _REQUIRED:
            raise Unservable(f"its metadata has no {self.architecture}.{key}")
        return value

    @property
    def num_layers(self) -> int:
        """Without those that predict further tokens."""
        return int(self("block_count") - self("nextn_predict_layers", 0))

    @property
    def head_size(self) -> int:
        return int(
            self("attention.key_length", self("embedding_length") // self("attention.head_count"))
        )


def config_keys(header: Header) -> _Keys:
    get = Metadata(header)
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise Unservable(f"it holds no model of its own: its general.type is {kind}")
    if get.architecture not in _ARCHITECTURES:
        raise Unservable(
            f"its architecture is {get.architecture}, and GGUF files are read for "
            f"{', '.join(sorted(_ARCHITECTURES))}"
        )
    if "token_embd.weight" not in header.tensors:
        raise Unservable("it has no token_embd.weight, so it holds no model")
    if not get("attention.causal", True):
        raise Unservable("its attention is not causal")
    if any("hadamard" in key for key in header.metadata):
        raise Unservable("its weights are rotated by a Hadamard transform")
    return _ARCHITECTURES[get.architecture](get) | {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": get("embedding_length"),
        "num_hidden_layers": get.num_layers,
        "num_attention_heads": get("attention.head_count"),
        "max_position_embeddings": get("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _like_llama(get: Metadata, model_type: str, **keys: Any) -> _Keys:
    return {
        "model_type": model_type,
        "intermediate_size": _shared(get("feed_forward_length", 0)),
        "num_key_value_heads": _shared(get("attention.head_count_kv", get("attention.head_count"))),
        "head_dim": get.head_size,
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get),
    } | keys


def _shared(value: Any) -> Any:
    """A file may give a size for each layer, though all are equal."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _rope(get: Metadata) -> _Keys:
    """Llama 3's and Phi's factors are tensors, which `names.py` adds."""
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10_000.0)}
    if (size := get("rope.dimension_count", get.head_size)) != get.head_size:
        rope["partial_rotary_factor"] = (size + 0.5) / get.head_size  # it is rounded down
    kind = get("rope.scaling.type", "linear")
    factor = get("rope.scaling.factor", get("rope.scale_linear", 0))
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise Unservable(f"its RoPE scaling is {kind}")
    if get("rope.scaling.attn_factor", 1) != 1 and "rope_factors_long.weight" not in get.tensors:
        raise Unservable("its RoPE has an attn_factor")
    if kind in ("none", "longrope") or not factor:
        return rope
    if kind == "yarn":
        if get("rope.scaling.yarn_ext_factor", 1) != 1:
            raise Unservable("its YaRN has an extrapolation factor")
        rope |= {
            "original_max_position_embeddings": get("rope.scaling.original_context_length"),
            "beta_fast": get("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": get("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": get("rope.scaling.yarn_truncate", get.architecture != "gpt-oss"),
        }
        # Like llama.cpp, this leaves out `yarn_attn_factor`, which has had two meanings.
        if share := get("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": share}
    return rope | {"rope_type": kind, "factor": factor}


def _windows(get: Metadata, period: int) -> _Keys:
    """Without a list of the layers that have a window, the last of each period has none."""
    window = get("attention.sliding_window", 0)
    pattern = get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern for index in range(get.num_layers)]
    types = ["sliding_attention" if window and has else "full_attention" for has in pattern]
    return {"sliding_window": window or None, "layer_types": types}


def _two_ropes(get: Metadata, theta: float) -> _Keys:
    near = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", theta)}
    return {"rope_parameters": {"full_attention": _rope(get), "sliding_attention": near}}


def _experts(get: Metadata, count_key: str) -> _Keys:
    return {count_key: get("expert_count"), "num_experts_per_tok": get("expert_used_count")}


def _llama(get: Metadata) -> _Keys:
    if get("expert_count", 0):
        return _like_llama(get, "mixtral", **_experts(get, "num_local_experts"))
    if not (rate := get("attention.temperature_scale", 0)):
        return _like_llama(get, "llama")
    rope = _rope(get) | {"llama_4_scaling_beta": rate}
    return _like_llama(get, "ministral3", rope_parameters=rope)


def _smollm3(get: Metadata) -> _Keys:
    has_rope = get("attention.rope_pattern", [(i + 1) % 4 > 0 for i in range(get.num_layers)])
    return _like_llama(get, "smollm3", no_rope_layers=list(map(int, has_rope)))


def _granite(get: Metadata) -> _Keys:
    if not get("rope.scaling.finetuned", True):  # which is how its files turn RoPE off
        raise Unservable("it is a Granite without RoPE")
    keys = {
        "attention_multiplier": get("attention.scale", get.head_size**-0.5),
        "embedding_multiplier": get("embedding_scale", 1.0),
        "residual_multiplier": get("residual_scale", 1.0),
        "logits_scaling": get("logit_scale", 1.0),
    }
    if not get("expert_count", 0):
        return _like_llama(get, "granite", **keys)
    keys["shared_intermediate_size"] = get("expert_shared_feed_forward_length", 0)
    return _like_llama(get, "granitemoeshared", **keys, **_experts(get, "num_local_experts"))


def _phi3(get: Metadata) -> _Keys:
    return _like_llama(get, "phi3", sliding_window=get("attention.sliding_window", 0) or None)


def _olmo(get: Metadata) -> _Keys:
    if not get("attention.sliding_window", 0):
        return _like_llama(get, "olmo2")
    return _like_llama(get, "olmo3", **_windows(get, 4), **_two_ropes(get, get("rope.freq_base")))


def _gemma_scalar(get: Metadata, layers_of_27b: int) -> int:
    """The file doesn't say by what scores are divided. Only the 27B models differ."""
    is_27b = get.num_layers == layers_of_27b
    return int(get("embedding_length") // get("attention.head_count")) if is_27b else get.head_size


def _gemma2(get: Metadata) -> _Keys:
    return _like_llama(
        get,
        "gemma2",
        query_pre_attn_scalar=_gemma_scalar(get, 46),
        attn_logit_softcapping=get("attn_logit_softcapping", 50.0),
        final_logit_softcapping=get("final_logit_softcapping", 30.0),
        **_windows(get, 2),
    )


def _gemma3(get: Metadata) -> _Keys:
    return _like_llama(
        get,
        "gemma3_text",
        query_pre_attn_scalar=_gemma_scalar(get, 62),
        final_logit_softcapping=get("final_logit_softcapping", None),
        **_windows(get, 6),
        **_two_ropes(get, 10_000.0),
    )


def _gemma4(get: Metadata) -> _Keys:
    def each_layer(key: str) -> list[int]:
        return value if isinstance(value := get(key), list) else [value] * get.num_layers

    windows, sizes = _windows(get, 6), each_layer("feed_forward_length")
    kv_heads = each_layer("attention.head_count_kv")
    full = windows["layer_types"].index("full_attention")
    keys = {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "head_dim": get("attention.key_length_swa"),
        "global_head_dim": get.head_size,
        "num_key_value_heads": kv_heads[windows["layer_types"].index("sliding_attention")],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in get.tensors,
        "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": get.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": get("final_logit_softcapping", None),
    }
    if count := get("expert_count", 0):
        keys |= {
            "enable_moe_block": True,
            "num_experts": count,
            "top_k_experts": get("expert_used_count"),
            "moe_intermediate_size": get("expert_feed_forward_length"),
        }
    return _like_llama(get, "gemma4_text", **keys, **windows, **_two_ropes(get, 10_000.0))


def _qwen_experts(get: Metadata) -> _Keys:
    return _experts(get, "num_experts") | {
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": get("expert_shared_feed_forward_length", 0),
        "norm_topk_prob": True,
    }


def _qwen_hybrid(get: Metadata, model_type: str) -> _Keys:
    is_recurrent = (f"blk.{index}.ssm_a" in get.tensors for index in range(get.num_layers))
    return _like_llama(
        get,
        model_type,
        layer_types=["linear_attention" if own else "full_attention" for own in is_recurrent],
        partial_rotary_factor=_rope(get).get("partial_rotary_factor", 1.0),
        linear_conv_kernel_dim=get("ssm.conv_kernel"),
        linear_key_head_dim=get("ssm.state_size"),
        linear_num_key_heads=get("ssm.group_count"),
        linear_num_value_heads=get("ssm.time_step_rank"),
        linear_value_head_dim=get("ssm.inner_size") // get("ssm.time_step_rank"),
        **_qwen_experts(get) if get("expert_count", 0) else {},
    )


def _glm4_moe(get: Metadata) -> _Keys:
    return _like_llama(
        get,
        "glm4_moe",
        partial_rotary_factor=_rope(get).get("partial_rotary_factor", 1.0),
        use_qk_norm="blk.0.attn_q_norm.weight" in get.tensors,
        moe_intermediate_size=get("expert_feed_forward_length"),
        n_shared_experts=get("expert_shared_count", 0),
        n_group=get("expert_group_count", 1),
        topk_group=get("expert_group_used_count", 1),
        first_k_dense_replace=get("leading_dense_block_count", 0),
        routed_scaling_factor=get("expert_weights_scale", 1.0),
        norm_topk_prob=get("expert_weights_norm", False),
        **_experts(get, "n_routed_experts"),
    )


def _gpt_oss(get: Metadata) -> _Keys:
    keys = _experts(get, "num_local_experts") | _windows(get, 2)
    return _like_llama(get, "gpt_oss", intermediate_size=get("expert_feed_forward_length"), **keys)


def _gpt2(get: Metadata) -> _Keys:
    return {
        "model_type": "gpt2",
        "n_inner": get("feed_forward_length"),
        "layer_norm_epsilon": get("attention.layer_norm_epsilon"),
    }


# By llama.cpp's names, in which Mistral and Mixtral are `llama`.
_ARCHITECTURES: dict[str, Callable[[Metadata], _Keys]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "mistral3": _llama,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": lambda get: _like_llama(get, "qwen2"),
    "qwen3": lambda get: _like_llama(get, "qwen3"),
    "qwen35": lambda get: _qwen_hybrid(get, "qwen3_5_text"),
    "qwen35moe": lambda get: _qwen_hybrid(get, "qwen3_5_moe_text"),
    "qwen3moe": lambda get: _like_llama(get, "qwen3_moe", **_qwen_experts(get)),
    "qwen3next": lambda get: _qwen_hybrid(get, "qwen3_next"),
    "qwen3vl": lambda get: _like_llama(get, "qwen3"),
    "smollm3": _smollm3,
}
