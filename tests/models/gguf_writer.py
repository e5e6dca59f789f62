"""Writes a tiny model as llama.cpp's converter and quantizer would, with the `gguf` package."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from tests.models import variants

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3_moe": "qwen3moe",
    "granitemoe": "granitemoe",
    "phi3": "phi3",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "qwen3_5_text": "qwen35",
}
# The package can't make these. Each gets random bytes, and scales in fp16 at these offsets.
_SCALES = {
    Type.Q4_K: {0: 5e-4, 2: 3.7e-3},
    Type.Q5_K: {0: 2.5e-4, 2: 3.8e-3},
    Type.Q6_K: {208: 5e-5},
    Type.IQ4_NL: {0: 1e-3},
}
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}


def random_blocks(kind, shape):
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // block_weights
    blocks = np.random.default_rng(count).integers(256, size=(count, block_bytes), dtype=np.uint8)
    for offset, scale in _SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def like_q4_k_m(name):
    return Type.Q6_K if re.search("attn_v|ffn_down|token_embd|ssm_beta", name) else Type.Q4_K


def save(folder, family, type_of=like_q4_k_m, file="model.gguf", metadata=None, parts=0, **changes):
    """Returns the file. The folder also gets the same weights, dequantized, for transformers."""
    changes = {**_SIZES, "initializer_range": 0.06, **changes}
    if family == "qwen3_5_text":
        keys = variants.hybrids()["qwen3_5"] | {"linear_value_head_dim": 64}
        variants.tiny.save_model(folder, family=family, **keys | changes)
    else:
        variants.save(folder, family, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    architecture, config = ARCHITECTURES[family], model.config
    writer = gguf.GGUFWriter(folder / file, architecture, split_max_tensors=parts)
    for key, value in (_metadata(config, architecture, folder) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in model.named_parameters():
        places = torch.arange(weight.numel()).view(weight.shape)
        for stored, own in _arranged(name, places, config, architecture):
            values = _converted(stored, weight.flatten()[own], architecture).numpy()
            is_matrix = stored.endswith("weight") and values.ndim > 1
            kind = type_of(stored) if is_matrix and not re.search("inp|conv", stored) else Type.F32
            if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = Type.Q5_0 if values.shape[-1] % 32 == 0 else Type.F16
            data = (
                random_blocks(kind, values.shape)
                if kind in _SCALES
                else gguf.quantize(values, kind)
            )
            if kind != Type.F32:
                weight.view(-1)[own] = torch.from_numpy(gguf.dequantize(data, kind))
            writer.add_tensor(stored, data, raw_dtype=kind)
    for name, values in _rope_tensors(model).items():
        writer.add_tensor(f"{name}.weight", np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model.save_pretrained(folder)
    return min(folder.glob(f"{file.removesuffix('.gguf')}*.gguf"))


def _arranged(name, places, config, architecture):
    """The file's tensors for one of transformers', each as the places of its numbers."""
    arch = next(key for key, one in gguf.MODEL_ARCH_NAMES.items() if one == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    if match := re.search(r"layers\.(\d+)\..*experts\.(gate_up|down)_proj(_bias)?", name):
        stem, suffix = f"blk.{match[1]}.ffn_", "_exps.bias" if match[3] else "_exps.weight"
        places = places.mT if architecture == "gpt-oss" and not match[3] else places
        if match[2] == "down":
            return [(f"{stem}down{suffix}", places)]
        is_in_turn = architecture == "gpt-oss"
        gates, values = (places[:, 0::2], places[:, 1::2]) if is_in_turn else places.chunk(2, 1)
        return [(f"{stem}gate{suffix}", gates), (f"{stem}up{suffix}", values)]
    if architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
        size = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        places = places.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name and "norm" not in name:
        dim = int("out_proj" in name)
        num_keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        first = num_keys if re.search("qkv|conv1d", name) else 0
        keys, values = places.split([first, places.shape[dim] - first], dim)
        groups = (
            config.linear_num_key_heads,
            config.linear_num_value_heads // config.linear_num_key_heads,
        )
        tiled = values.unflatten(dim, (*groups, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)
        places = torch.cat([keys, tiled], dim).squeeze()
    name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
    name = name.replace("moe.router", "moe.router.layer")
    return [(names.get_name(name, try_suffixes=(".weight", ".bias")), places)]


def _converted(name, values, architecture):
    if name.endswith("ssm_a"):
        return -values.exp()
    adds_one = architecture in ("gemma3", "qwen35") and re.search("(?<!ssm_)norm", name)
    return values + 1 if adds_one else values


def _rope_tensors(model):
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short")}
    if rope.get("rope_type") != "llama3":
        return {}
    scaled = model.model.rotary_emb.inv_freq
    return {
        "rope_freqs": (
            rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
        ).tolist()
    }


def _metadata(config, architecture, folder):
    given, ropes = config.to_dict(), config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    head_size = given.get("head_dim") or config.hidden_size // config.num_attention_heads
    keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "expert_used_count": "num_experts_per_tok",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    own = {key: given.get(theirs) for key, theirs in keys.items()} | {
        "expert_count": given.get("num_local_experts") or given.get("num_experts"),
        "expert_feed_forward_length": given.get("moe_intermediate_size", config.intermediate_size),
        "ssm.inner_size": given.get("linear_value_head_dim", 0)
        * given.get("linear_num_value_heads", 0),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    spellings = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    spare = range(len(spellings), config.vocab_size)
    kinds = [
        gguf.TokenType.CONTROL if one.startswith("<|") else gguf.TokenType.NORMAL
        for one in spellings
    ]
    return {f"{architecture}.{key}": value for key, value in own.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*spellings, *(f"[PAD{token}]" for token in spare)],
        "tokenizer.ggml.token_type": [*map(int, kinds), *[int(gguf.TokenType.UNUSED)] * len(spare)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }
