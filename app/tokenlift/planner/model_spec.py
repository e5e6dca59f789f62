"""A model's specs, from its name or its config.json alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenlift.models.checkpoint import hub
from tokenlift.models.checkpoint.config_json import (
    UnknownModelType,
    Unservable,
    read_config,
    read_json,
    stored_dtype,
)
from tokenlift.models.families import llama
from tokenlift.models.shapes import SHAPES
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError

_LLAMA_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "tie_word_embeddings",
)


def find_shape(name: str) -> ModelSpec:
    """The specs that a server would read. An unknown model type is taken for a Llama."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    if Path(name).is_dir() or name.startswith(("/", ".")):
        folder = Path(name)
    elif "/" in name:
        folder = hub.config_folder(name)
    else:
        raise SetupError(f"{name} is no folder, no hub id, and none of {', '.join(SHAPES)}.")
    stored = read_json(folder / "config.json")
    text = stored | (stored.get("text_config") or {})
    if any("expert" in key and value for key, value in text.items()):
        raise SetupError(f"{name} is a mixture of experts, which the planner has no model of.")
    try:
        return read_config(folder).spec
    except UnknownModelType:
        return replace(_as_llama(name, text), weight_dtype=stored_dtype(stored))
    except Unservable as error:
        raise SetupError(f"The planner has no model of {name}: {error}.") from None


def _as_llama(name: str, config: dict[str, Any]) -> ModelSpec:
    try:
        return llama.of_sizes(**{key: config[key] for key in _LLAMA_KEYS if key in config})
    except AttributeError as error:
        raise SetupError(
            f"{name} is not built like Llama: its config has no {error.name!r}."
        ) from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise SetupError(f"{name} has a config.json that is not valid: {error}.") from None
