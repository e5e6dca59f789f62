"""What a model is, read from its config without loading torch or weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenlift.config import ModelSettings
from tokenlift.errors import SetupError
from tokenlift.models.architecture import Architecture
from tokenlift.models.files import ModelFiles, find_model, weight_files
from tokenlift.torchless import torch_hidden

# Dynamic scaling only acts past the model's own context, which is never served.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSpec(Architecture):
    files: ModelFiles
    files_identity: str
    eos_tokens: tuple[int, ...]
    chat_sampling: Mapping[str, float]  # what the model's makers recommend


def describe_model(settings: ModelSettings) -> ModelSpec:
    files = find_model(settings.id, settings.revision)
    folder = files.folder()
    config = _read_config(folder, settings.id)
    for file in weight_files(folder):
        if files.commit is None or file.exists():
            _check_weights(file)

    generation_file = folder / "generation_config.json"
    generation = _read_json(generation_file) if generation_file.exists() else {}
    eos = [*_as_list(config.eos_token_id), *_as_list(generation.get("eos_token_id"))]
    dtype = str(config.dtype or "float32") if settings.dtype == "auto" else settings.dtype
    return ModelSpec(
        files=files,
        files_identity=files.identity(),
        dtype=settings.dtype,
        weight_dtype=dtype.removeprefix("torch."),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        norm_epsilon=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        rope=dict(config.rope_parameters),
        tied_embeddings=config.tie_word_embeddings,
        eos_tokens=tuple(sorted({token for token in eos if 0 <= token < config.vocab_size})),
        chat_sampling={k: generation[k] for k in _SAMPLING_KEYS if generation.get(k) is not None},
    )


def _read_config(folder: Path, name: str) -> Any:
    def refuse(reason: str) -> SetupError:
        return SetupError(f"model.id: {name} can't be served: {reason}.")

    stored = _read_json(folder / "config.json")
    if (family := stored.get("model_type")) != "llama":
        raise refuse(f"its model_type is {family!r}, and only the Llama family is supported")
    with torch_hidden():
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(folder)
        except Exception as error:  # transformers raises several kinds for a bad field
            raise refuse(f"its config.json is not valid ({error})") from None

    if "quantization_config" in stored:
        raise refuse("its weights are quantized; use the original ones")
    if config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
        raise refuse("it has biases or an activation other than SiLU")
    if (scaling := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        raise refuse(f"its RoPE scaling is {scaling!r}, not one of {', '.join(_ROPE_TYPES)}")
    if config.hidden_size % 16 or config.head_dim % 16 or config.head_dim > 256:
        raise refuse("hidden and head sizes must be multiples of 16, and heads at most 256 wide")
    return config


def _check_weights(file: Path) -> None:
    if not file.is_file():
        raise SetupError(f"model.id: {file} is missing. Only safetensors weights are read.")
    try:
        with safe_open(file, framework="numpy"):
            pass
    except SafetensorError as error:
        raise SetupError(f"{file} is cut short or damaged ({error}): fetch it again.") from None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{file} is not a JSON object: {error}") from None


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []
