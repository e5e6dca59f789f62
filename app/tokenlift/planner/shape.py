"""A model's sizes, from its name or its config.json alone."""

import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenlift.config.files import read_text
from tokenlift.models.architecture import Architecture
from tokenlift.models.hub import hub_errors
from tokenlift.models.shapes import SHAPES
from tokenlift.protocol.errors import SetupError


def find_shape(name: str) -> Architecture:
    """Any dense decoder that is built like Llama, whether or not the server can run it."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    if Path(name).is_dir() or name.startswith(("/", ".")):
        file = Path(name, "config.json")
    elif "/" in name:
        with hub_errors(name), disable_progress_bars():
            cached = hub.try_to_load_from_cache(name, "config.json")
            file = Path(
                cached if isinstance(cached, str) else hub.hf_hub_download(name, "config.json")
            )
    else:
        raise SetupError(f"{name} is no folder, no hub id, and none of {', '.join(SHAPES)}.")
    try:
        config = json.loads(read_text(file))
        config = {**config, **config.get("text_config", {})}
        if any("expert" in key and value for key, value in config.items()):
            raise SetupError(f"{name} is a mixture of experts, which the planner has no model of.")
        hidden_size, num_heads = int(config["hidden_size"]), int(config["num_attention_heads"])
        return replace(
            SHAPES["llama-3-8b"],
            weight_dtype=str(config.get("dtype") or config.get("torch_dtype") or "float32"),
            vocab_size=int(config["vocab_size"]),
            hidden_size=hidden_size,
            mlp_size=int(config["intermediate_size"]),
            num_layers=int(config["num_hidden_layers"]),
            num_heads=num_heads,
            num_kv_heads=int(config.get("num_key_value_heads") or num_heads),
            head_size=int(config.get("head_dim") or hidden_size // num_heads),
            max_positions=int(config["max_position_embeddings"]),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
        )
    except KeyError as error:
        raise SetupError(f"{name} is not built like Llama: its config has no {error}.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise SetupError(f"{file} is not a model's config: {error}.") from None
