"""The native families. Each file turns one family's config into a ModelSpec.

To add one, write its file as it differs from `llama.py`, and list it here. See CONTRIBUTING.md.
"""

from collections.abc import Callable
from typing import Any

from tokenlift.models.families import (
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from tokenlift.models.spec import ModelSpec

# By a config's model_type. The argument is that config, as transformers has completed it.
FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma2.read,
    "gemma3_text": gemma3.read,
    "gemma4_text": gemma4.read,
    "gemma4_unified_text": gemma4.read,
    "glm4_moe": glm4_moe.read,
    "gpt2": gpt2.read,
    "gpt_oss": gpt_oss.read,
    "granite": granite.read,
    "granitemoe": granite.read_moe,
    "granitemoeshared": granite.read_moe,
    "llama": llama.read,
    "ministral": mistral.read,
    "ministral3": ministral3.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "olmo2": olmo.read_olmo2,
    "olmo3": olmo.read_olmo3,
    "phi3": phi3.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_5_moe_text": qwen3_5.read_moe,
    "qwen3_5_text": qwen3_5.read,
    "qwen3_moe": qwen3.read_moe,
    "qwen3_next": qwen3_5.read_next,
    "qwen3_vl_text": qwen3.read_vl_text,
    "smollm3": smollm3.read,
}
# Multimodal models whose `text_config` is of a family above. The text model alone is loaded.
MULTIMODAL = {
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
}
